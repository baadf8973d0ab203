"""A job that drives a user's named residuals to zero, as a physics-informed network does."""

import dataclasses
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Self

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
from ..training.sources import NoData, Source
from ..training.task import Task
from .job import Job

_FUNCTION, _POINTS, _REPORT = (("residuals", name) for name in ("python", "points", "report"))


def _sums(array: Any) -> list[float]:
    """Returns two numbers that any change in the array alters by more than rounding does."""
    values = np.ravel(np.asarray(array, float))
    weights = np.linspace(1, 2, len(values))
    return [float(np.maximum(sign * values, 0) @ weights) for sign in (1, -1)]


class ResidualJob(Job):
    """Its data are the arrays that the recipe's `points` function returns, held in variables."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.settings.residuals is not None
        self._section = section = recipe.settings.residuals
        inputs = keras.Input((section.inputs,), dtype=precision.floatx(), name="input")
        super().__init__(
            recipe, network.build(recipe, inputs, lambda: task.output_layer(section.outputs))
        )
        drawn = self._draw_points(seeds.derive(recipe.settings.seed, "points"))
        with components.blaming(_POINTS, "points"):
            self._points = {
                name: keras.Variable(array, dtype=precision.floatx(), trainable=False)
                for name, array in drawn.items()
            }
        # Resampling replaces the points, so a checkpoint knows the first ones by these sums.
        self._first_points = {name: _sums(array) for name, array in drawn.items()}
        try:
            with components.blaming(("residuals", "weights"), "residuals"):
                self._terms = self._objective().measure()[1]
        except InputError:
            self._blame_another_backend()
            raise

    def _blame_another_backend(self) -> None:
        """Raises a clearer error if the code that has failed imports only the other framework."""
        code, in_use = self.recipe.code[_FUNCTION], keras.config.backend()
        imported = {v.__name__ for v in code.names().values() if isinstance(v, ModuleType)}
        frameworks = {name.partition(".")[0] for name in imported} & {"tensorflow", "jax"}
        if frameworks and in_use not in frameworks:
            needed = max(frameworks)
            raise InputError(
                f"{code.path.name} is written for {needed}, but Keras is running on {in_use}. Run "
                f"the same command with KERAS_BACKEND={needed}.",
                _FUNCTION,
            )

    def _draw_points(self, seed: int) -> Mapping[str, Any]:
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

    def find_log_names(self) -> list[str]:
        return ["loss"]

    def rebuilt(self) -> Self:
        return type(self)(self.recipe)

    def compile_with(self, optimizer: keras.Optimizer) -> None:
        self._task = FunctionTask(
            self._objective,
            self.model.trainable_weights,
            optimizer,
            owner=self.model,
            settings={"the arrays that `points` returns": self._first_points},
        )

    def probe(self) -> tuple[Task, Source]:
        return self._task, NoData()

    def train(self, phase: Phase, options: TrainingOptions) -> History:
        def resample(step: int) -> None:
            seed = seeds.derive(options.seed or 0, "points", step)
            with components.blaming(_POINTS, "points"):
                for name, array in self._draw_points(seed).items():
                    self._points[name].assign(array)

        every = phase.settings.resample_every
        callbacks = [*options.callbacks, *resamplers(resample if every else None, every)]
        # There are no rows to shuffle, so the recipe's `shuffle` is no part of a checkpoint.
        options = dataclasses.replace(options, callbacks=callbacks, shuffle=True)
        return train_task(self._task, NoData(), None, options)

    def metrics(self, splits: list[str] | None = None) -> dict[str, float]:
        loss, terms = self._objective().measure()
        metrics = {"loss": loss} | {f"loss_{name}": value for name, value in terms.items()}
        return metrics | self._report() if _REPORT in self.recipe.code else metrics

    def untrained_report(self) -> list[dict[str, float]]:
        if _REPORT not in self.recipe.code:
            return []
        job = self.rebuilt()
        # With biases of zero, a report at the origin would be zero whatever its code.
        for weight in job.model.trainable_weights:
            weight.assign(weight.numpy() + 0.01)
        return [job._report()]

    def _report(self) -> dict[str, float]:
        with components.blaming(_REPORT, "report"):
            return {name: float(x) for name, x in self.recipe.code[_REPORT](self.model).items()}
