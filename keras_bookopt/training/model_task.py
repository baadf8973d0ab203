"""A compiled Keras model as a task for the epoch loop."""

from dataclasses import dataclass, field
from typing import Any

import keras

from .. import backend
from ..backend import tensors
from ..backend.types import Batch, Logs, Step, Tensor
from ..compat.layers import all_layers
from ..compat.models import (
    all_metrics,
    all_variables,
    build_for_training,
    compiled_loss_weights,
    requested_metrics,
    uses_keras_method,
)
from ..compat.optimizers import rate_setting, updating_optimizers
from ..objective import ModelObjective, Objective
from . import model_steps
from .checkpoints.settings import essential, settings_of
from .sources import Source
from .task import Task


@dataclass
class _LoopCache:
    """A model's traced loops, which are valid for as long as it has the same `owners`."""

    owners: list[Any]
    loops: dict[Any, Any] = field(default_factory=dict)


class ModelTask(Task):
    """Trains a model with its own `train_step`, or with a second-order optimizer's step."""

    def __init__(self, model: keras.Model) -> None:
        if not getattr(model, "compiled", False):
            raise ValueError("Call `model.compile(optimizer=..., loss=...)` before `fit`.")
        self.subject = self._model = model
        self.strategy = backend.devices.strategy_of(model)
        self._chunk_size: int | None = None
        self._train_function: Any = None
        self._metric_starts: list[tuple[keras.Variable, Tensor]] = []

    @property
    def has_custom_steps(self) -> bool:
        model = self._model
        return model_steps.has_custom_train_step(model) or model_steps.has_custom_test_step(model)

    @property
    def steps_per_execution(self) -> int:
        return self._model.steps_per_execution

    def layers(self) -> list[keras.Layer]:
        return all_layers(self._model)

    def build(self, training: Source) -> None:
        if self.second_order:
            model_steps.refuse_custom_train_step(self._model)
        # A model with its own step, such as a GAN, may not be callable on a batch at all.
        if not model_steps.has_custom_train_step(self._model):
            with backend.devices.scope(self.strategy):
                build_for_training(self._model, training.spec)

    def train_step(self, training: Source) -> Step:
        step = model_steps.train_step_of(self._model, training.example)
        self._chunk_size = getattr(step, "chunk_size", None)
        return step

    def test_step(self) -> Step:
        return model_steps.GradientStep(self._model, trains=False)

    def compiled_loops(self) -> dict[Any, Any]:
        """They last as long as Keras's own would, or until a layer is frozen or unfrozen."""
        model = self._model
        # These trace nothing. `compile` and `force=True` replace the objects that they make.
        model.make_train_function()
        model.make_test_function()
        self._train_function = model.train_function
        owners = [model.train_function, model.test_function, model.optimizer]
        owners += map(rate_setting, updating_optimizers(model.optimizer))
        owners += [*model.trainable_variables, *(x for x in all_layers(model) if x.trainable)]
        cache = vars(model).get("_bookopt_loops")
        if cache is None or list(map(id, cache.owners)) != list(map(id, owners)):
            # Through `vars`, so that Keras does not track what the cache refers to.
            cache = vars(model)["_bookopt_loops"] = _LoopCache(owners)
        return cache.loops

    def is_stale(self) -> bool:
        return self._model.train_function is not self._train_function

    def variables(self) -> list[keras.Variable]:
        return all_variables(self._model)

    def metric_variables(self) -> list[keras.Variable]:
        return self._model.metrics_variables

    def reset_metrics(self) -> None:
        """Keras's method can take as long as a small model's epoch, so its result is kept."""
        model, variables = self._model, self._model.metrics_variables
        if self._metric_starts and list(map(id, variables)) == [
            id(variable) for variable, _ in self._metric_starts
        ]:
            for variable, value in self._metric_starts:
                tensors.handle(variable).assign(value)
            return
        model.reset_metrics()
        resets = (type(metric).reset_state for metric in all_metrics(model))
        always_alike = all(reset.__module__.startswith("keras.") for reset in resets)
        if always_alike and self.strategy is None and uses_keras_method(model, "reset_metrics"):
            self._metric_starts = [(v, tensors.read(v)) for v in variables]

    def whole_epoch_step(self, train_step: Step) -> Step:
        return model_steps.WholeEpochStep(self._model, train_step)

    def epoch_logs(self, last_step: Logs) -> Logs:
        """As in Keras, the metrics replace a custom step's logs if their names are the same."""
        metrics = self._model.get_metrics_result() if self.has_custom_steps else last_step
        return metrics if metrics.keys() == last_step.keys() else last_step

    def objective(self, batch: Batch) -> Objective | None:
        if model_steps.has_custom_train_step(self._model) or not self._model.trainable_weights:
            return None
        return ModelObjective(self._model, batch, self._chunk_size)

    def settings(self) -> dict[str, Any]:
        model = self._model
        return {
            "the model": [settings_of(layer) for layer in all_layers(model)],
            "the loss": [settings_of(loss) for loss in keras.tree.flatten(model.loss)],
            "the metrics": [settings_of(metric)["class"] for metric in requested_metrics(model)],
            "the loss weights": essential(compiled_loss_weights(model)),
        }
