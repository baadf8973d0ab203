"""A job that drives a user's named residuals to zero, as a physics-informed network does."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from .. import backend
from ..callbacks.history import History
from ..objective import ResidualObjective
from ..recipe import components, network, task
from ..recipe.loading import Recipe
from ..recipe.phases import Phase
from ..solving.function_task import FunctionTask
from ..solving.minimize import resamplers
from ..support import precision, seeds
from ..support.errors import InputError
from ..training.session import TrainingOptions, train_task
from ..training.sources import NoData
from .job import Job

_FUNCTION, _POINTS, _REPORT = (("residuals", name) for name in ("python", "points", "report"))


def _sums(array: Any) -> list[float]:
    """Returns two numbers that any change in the array alters by more than rounding does."""
    values = np.ravel(np.asarray(array, float))
    weights = np.linspace(1, 2, len(values))
    return [float(np.maximum(sign * values, 0) @ weights) for sign in (1, -1)]


class ResidualJob(Job):
    def __init__(self, recipe: Recipe) -> None:
        assert recipe.settings.residuals is not None
        self._section = section = recipe.settings.residuals
        inputs = keras.Input((section.inputs,), dtype=precision.floatx(), name="input")
        super().__init__(
            recipe, network.build(recipe, inputs, lambda: task.output_layer(section.outputs))
        )
        drawn = self._draw(seeds.derive(recipe.settings.seed, "points"))
        self._points = {
            name: keras.Variable(array, dtype=precision.floatx(), trainable=False)
            for name, array in drawn.items()
        }
        # Resampling replaces the points, so a checkpoint knows the first ones by these sums.
        self._first_points = {name: _sums(array) for name, array in drawn.items()}
        with components.blaming(("residuals", "weights"), "residuals"):
            self._terms = self._objective().measure()[1]

    def _draw(self, seed: int) -> Mapping[str, Any]:
        if _POINTS not in self.recipe.code:
            return {}
        points = self.recipe.code[_POINTS](np.random.default_rng(seed), self.model)
        if not isinstance(points, Mapping):
            raise InputError("the function must return a dict of arrays.", _POINTS)
        return points

    def _objective(self) -> ResidualObjective:
        def residuals() -> Any:
            points = {
                name: backend.tensors.read(variable) for name, variable in self._points.items()
            }
            return self.recipe.code[_FUNCTION](self.model, **points)

        return ResidualObjective(residuals, self.model.trainable_weights, self._section.weights)

    def describe(self) -> list[str]:
        terms = (f"{name} (weight {self._section.weights.get(name, 1):g})" for name in self._terms)
        points = ", ".join(f"{name} {tuple(v.shape)}" for name, v in self._points.items())
        return [f"Residuals: {', '.join(terms)}. Points: {points or 'none'}."]

    def log_names(self) -> list[str]:
        return ["loss"]

    def compile(self, phase: Phase) -> None:
        self.freeze(phase)
        with backend.devices.scope(self.strategy):
            optimizer = phase.optimizer.build()
        self._task = FunctionTask(
            self._objective,
            self.model.trainable_weights,
            optimizer,
            owner=self.model,
            settings={"the arrays that `points` returns": self._first_points},
        )

    def train(self, phase: Phase, seed: int, callbacks: list[Any], **options: Any) -> History:
        def resample(step: int) -> None:
            with components.blaming(_POINTS, "points"):
                for name, array in self._draw(seeds.derive(seed, "points", step)).items():
                    self._points[name].assign(array)

        every = phase.settings.resample_every
        callbacks = [*callbacks, *resamplers(resample if every else None, every)]
        chosen = TrainingOptions(phase.settings.epochs, callbacks=callbacks, seed=seed, **options)
        return train_task(self._task, NoData(), None, chosen)

    def metrics(self, splits: list[str] | None = None) -> dict[str, float]:
        loss, terms = self._objective().measure()
        metrics = {"loss": loss} | {f"loss_{name}": value for name, value in terms.items()}
        if _REPORT in self.recipe.code:
            with components.blaming(_REPORT, "report"):
                metrics |= {k: float(v) for k, v in self.recipe.code[_REPORT](self.model).items()}
        return metrics
