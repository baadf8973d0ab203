"""The base of the jobs. A job is a recipe with its model and data, ready to train."""

import abc
import hashlib
import json
from typing import Any, Self

import keras
import numpy as np

from .. import backend
from ..callbacks.history import History
from ..compat.layers import all_layers
from ..optimizers import SGD
from ..recipe import components
from ..recipe.components import Component
from ..recipe.loading import Recipe
from ..recipe.phases import Phase
from ..support.hashes import digest
from ..training.checkpoints.behaviour import Behaviour
from ..training.session import TrainingOptions
from ..training.sources import Source
from ..training.task import Task


class Job(abc.ABC):
    """What jobs on data and on residuals have in common.

    Attributes:
        classes: The labels, if the job is a classification.
    """

    loss_component: Component | None = None
    classes: list[Any] | None = None

    def __init__(self, recipe: Recipe, model: keras.Model) -> None:
        self.recipe, self.model = recipe, model
        self.strategy = backend.devices.strategy_of(model)
        self._trainable_layers = [layer for layer in all_layers(model)[1:] if layer.trainable]
        self._log_names: list[str] | None = None

    @abc.abstractmethod
    def describe(self) -> list[str]:
        """Returns lines about the data and the loss, which are printed before training."""

    @abc.abstractmethod
    def find_log_names(self) -> list[str]:
        """Returns the names in each epoch's logs."""

    @abc.abstractmethod
    def rebuilt(self) -> Self:
        """Returns a job with the same recipe and data, and a new model of its own."""

    @abc.abstractmethod
    def compile_with(self, optimizer: keras.Optimizer) -> None:
        """Sets the optimizer, with the loss and the metrics."""

    @abc.abstractmethod
    def probe(self) -> tuple[Task, Source]:
        """Returns the compiled job as a task, with a small batch that is always the same."""

    @abc.abstractmethod
    def train(self, phase: Phase, options: TrainingOptions) -> History:
        """Trains a phase that has been compiled."""

    @abc.abstractmethod
    def metrics(self, splits: list[str] | None = None) -> dict[str, float]:
        """Evaluates the model on those splits, or on all that a run reports."""

    def details(self) -> list[str]:
        """Returns lines about how the data were read."""
        return []

    def contents(self) -> list[np.ndarray]:
        """Returns the data that the result depends on."""
        return []

    def stream_checksum(self) -> str | None:
        """Returns a checksum of the rows that are not in memory, if there are any."""
        return None

    def inputs(self) -> dict[str, Any]:
        """Returns what `predict` must know of the inputs."""
        return {}

    def baselines(self) -> dict[str, dict[str, float]]:
        """Returns the metrics of simpler models, by their name."""
        return {}

    def untrained_report(self) -> list[dict[str, float]]:
        """Returns what each of the recipe's own metric functions gives near the initial weights."""
        return []

    def steps_per_epoch(self, phase: Phase) -> int:
        return 1

    def initialize(self) -> None:  # noqa: B027
        """Sets the initial weights that depend on data."""

    def finish(self) -> None:  # noqa: B027
        """Readies a model that has trained without diverging for saving."""

    def check_phases(self) -> None:
        """Raises InputError now for what would otherwise fail when a phase begins."""
        # Finding the names calls the model, which may move its seeds, so that is done only once.
        if self._log_names is None:
            self._log_names = self.find_log_names()
        for phase in self.recipe.phases:
            phase.check(self.model, self._log_names)

    def compile(self, phase: Phase) -> None:
        """Freezes the layers that the phase names, and gives the model a new optimizer."""
        layers = all_layers(self.model)[1:]
        named = (layer for layer in layers if layer.name in phase.settings.freeze)
        frozen = {id(inner) for layer in named for inner in all_layers(layer)}
        learning = {id(layer) for layer in self._trainable_layers} - frozen
        # Outer layers come first, and setting one sets all that are in it.
        for layer in layers:
            if layer.trainable != (id(layer) in learning):
                layer.trainable = id(layer) in learning
        with backend.devices.scope(self.strategy):
            self.compile_with(phase.optimizer.build())

    def written(self) -> dict[str, Any]:
        """Returns the recipe with nothing left to defaults."""
        return self.recipe.written(self.loss_component)

    def data_sha256(self) -> str:
        """Hashes the data, and the text of any Python files that the recipe names."""
        sources = [np.frombuffer(code.source(), np.uint8) for code in self.recipe.code.values()]
        return digest([*self.contents(), *sources])

    def behaviour_sha256(self) -> str | None:
        """Hashes what a model or residuals from Python code compute at the initial weights.

        The text of a file says nothing of the modules that it imports or the files that it reads.
        The loss and its gradient depend on all of them.
        """
        code_keys = [key for key in self.recipe.code if key[0] != "data"]
        if not code_keys:
            return None
        with components.blaming(code_keys[0], "a trial of the loss and its gradient"):
            job = self.rebuilt()
            job.compile_with(SGD())
            task, source = job.probe()
            task.build(source)
            # This model is a copy, so none of its variables has to be put back.
            measures = Behaviour(task, source, variables=list).record()["measures"]
        described = json.dumps([measures, digest(job.model.get_weights())])
        return hashlib.sha256(described.encode()).hexdigest()
