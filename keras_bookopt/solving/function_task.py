"""A user's function as a task for the epoch loop."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import backend
from ..backend.types import Batch, Logs, Step
from ..compat.layers import all_layers
from ..objective import Objective
from ..training.sources import Source
from ..training.task import Task


class Unknowns:
    """What the callbacks of `minimize` get as `self.model`: the variables and their optimizer."""

    name = "unknowns"
    metrics: Sequence[keras.Metric] = ()
    layers: Sequence[keras.Layer] = ()
    built = True
    train_function = None  # Keras's `TensorBoard` looks here for a graph to draw.
    _initial_epoch: int | None = None  # Keras's `BackupAndRestore` sets this.

    def __init__(
        self,
        trainable: Sequence[keras.Variable],
        others: Sequence[keras.Variable],
        optimizer: keras.Optimizer,
        run_eagerly: bool,
    ) -> None:
        self.trainable_weights = self.trainable_variables = list(trainable)
        self.variables = self.weights = list({id(v): v for v in (*others, *trainable)}.values())
        self.optimizer, self.run_eagerly, self.stop_training = optimizer, run_eagerly, False

    def get_weights(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.weights]

    def set_weights(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self.weights, values, strict=True):
            variable.assign(value)

    def save(self, filepath: str | Path, overwrite: bool = True) -> None:
        raise ValueError(
            "A function has no model to save. Give `ModelCheckpoint` `save_weights_only=True`, or "
            "use `checkpoint_dir`."
        )

    def save_weights(self, filepath: str | Path, overwrite: bool = True) -> None:
        self._as_model().save_weights(filepath, overwrite)

    def load_weights(self, filepath: str | Path) -> None:
        self._as_model().load_weights(filepath)

    def _as_model(self) -> keras.Model:
        """Only a model can write Keras's weights file."""
        model = keras.Model()
        model.unknowns, model.optimizer, model.built = self.weights, self.optimizer, True
        return model


class FunctionTask(Task):
    """Minimises an objective that holds its own data. An epoch is one step.

    Args:
        objective: Returns the objective. It is called anew for each trace.
        owner: The model that the variables belong to, whose other state is then kept with them.
        settings: Anything else that must be the same for a checkpoint to be resumed.
    """

    def __init__(
        self,
        objective: Callable[[], Objective],
        variables: Sequence[keras.Variable],
        optimizer: keras.Optimizer,
        run_eagerly: bool = False,
        owner: keras.Model | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self._objective, self._settings = objective, settings or {}
        self._layers = [] if owner is None else all_layers(owner)
        others = [] if owner is None else owner.variables
        self.subject = Unknowns(variables, others, optimizer, run_eagerly)
        self.strategy = backend.devices.strategy_holding(variables)
        self._loops: dict[Any, Any] = {}

    def layers(self) -> list[keras.Layer]:
        return self._layers

    def build(self, training: Source) -> None:
        if not self.optimizer.built:
            with backend.devices.scope(self.strategy):
                self.optimizer.build(self.subject.trainable_weights)

    def train_step(self, training: Source) -> Step:
        return self._step

    def _step(self, batch: Batch) -> Logs:
        objective, optimizer = self._objective(), self.optimizer
        if self.second_order:
            return {"loss": optimizer.step(objective)}
        loss, _, gradients = backend.calculus.variable_gradients(
            lambda: (objective.loss(()), None), objective.weights, optimizer.scale_loss
        )
        objective.check(loss, gradients)
        backend.compiler.apply_gradients(optimizer, gradients, objective.weights)
        return {"loss": ops.reshape(loss, ())}

    def compiled_loops(self) -> dict[Any, Any]:
        """Each call traces the function anew, so a change in what it refers to is never missed."""
        return self._loops

    def variables(self) -> list[keras.Variable]:
        return [*self.subject.variables, *self.optimizer.variables]

    def objective(self, batch: Batch) -> Objective:
        return self._objective()

    def settings(self) -> dict[str, Any]:
        return self._settings
