"""A recipe that is ready to train."""

from typing import Any

import keras
import numpy as np

from .. import backend
from ..callbacks.history import History
from ..compat.layers import all_layers
from ..recipe.components import Component
from ..recipe.loading import Recipe
from ..recipe.phases import Phase
from ..support import seeds
from ..support.errors import InputError
from ..support.hashes import digest


class Job:
    """What jobs on data and on residuals have in common."""

    loss_component: Component | None = None
    classes: list[Any] | None = None
    logs: list[str]
    """What `log_names` gave. Trying the model may move its seeds, so that is done once."""

    def __init__(self, recipe: Recipe, model: keras.Model) -> None:
        self.recipe, self.model = recipe, model
        self.strategy = backend.devices.strategy_of(model)
        self._trainable = [x for x in all_layers(model)[1:] if x.trainable]

    def describe(self) -> list[str]:
        raise NotImplementedError

    def log_names(self) -> list[str]:
        """The names in each epoch's logs."""
        raise NotImplementedError

    def details(self) -> list[str]:
        """How the data were read."""
        return []

    def contents(self) -> list[np.ndarray]:
        """The data that the result depends on."""
        return []

    def inputs(self) -> dict[str, Any]:
        """What `predict` must know of the inputs."""
        return {}

    def baselines(self) -> dict[str, dict[str, float]]:
        """The metrics of simpler models, by their name."""
        return {}

    def initialize(self) -> None:
        """Sets the initial weights that depend on data."""

    def steps_per_epoch(self, phase: Phase) -> int:
        return 1

    def compile(self, phase: Phase) -> None:
        raise NotImplementedError

    def train(self, phase: Phase, seed: int, callbacks: list[Any], **options: Any) -> History:
        raise NotImplementedError

    def run(self, number: int, listeners: list[Any], **options: Any) -> History:
        """Runs a compiled phase, counted from 1. The options are `fit`'s."""
        phase = self.recipe.phases[number - 1]
        callbacks = [*(component.build() for component in phase.callbacks.values()), *listeners]
        seed = seeds.derive(self.recipe.settings.seed, "phase", number)
        try:
            return self.train(phase, seed, callbacks, **options)
        except InputError:
            raise
        except ValueError as error:
            # What `fit` refuses is a combination that the recipe asked for.
            raise InputError(str(error), phase.optimizer.key) from error

    def finish(self) -> None:
        """Readies a model that has trained without diverging for saving."""

    def metrics(self, splits: list[str] | None = None) -> dict[str, float]:
        raise NotImplementedError

    def written(self) -> dict[str, Any]:
        return self.recipe.written(self.loss_component)

    def data_sha256(self) -> str:
        """Of the data, and of any Python files that the recipe names."""
        sources = [np.frombuffer(code.source(), np.uint8) for code in self.recipe.code.values()]
        return digest([*self.contents(), *sources])

    def freeze(self, phase: Phase) -> None:
        layers = all_layers(self.model)[1:]
        named = (layer for layer in layers if layer.name in phase.settings.freeze)
        frozen = {id(inner) for layer in named for inner in all_layers(layer)}
        learning = {id(layer) for layer in self._trainable} - frozen
        # Outer layers come first, and setting one sets all that are in it.
        for layer in layers:
            if layer.trainable != (id(layer) in learning):
                layer.trainable = id(layer) in learning
