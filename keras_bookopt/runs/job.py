"""A recipe with its data read and its model built."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from .. import backend, seeds
from ..data import dataset, sources
from ..data.dataset import Dataset
from ..errors import InputError
from ..precision import precision
from ..recipe import components, network
from ..recipe.loading import Recipe
from ..recipe.phases import Phase
from ..recipe.schema import SOURCES
from ..recipe.task import Task
from ..training.from_data import initialize_output_bias, initialize_unit_variance

EVALUATION_ROWS = 1024


@dataclass
class Job:
    recipe: Recipe
    data: Dataset
    task: Task
    model: keras.Model

    def __post_init__(self) -> None:
        self._always_frozen = {layer.name for layer in self.model.layers if not layer.trainable}

    def written(self) -> dict[str, Any]:
        return self.recipe.written(self.task.loss_component)

    def arrays(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        rows = self.data.splits[split]
        return rows.x, self.task.targets(rows.y)

    def compile(self, phase: Phase) -> None:
        frozen = self._always_frozen | set(phase.settings.freeze)
        for layer in self.model.layers:
            if layer.trainable == (layer.name in frozen):
                layer.trainable = layer.name not in frozen
        self.model.compile(phase.optimizer.build(), self.task.loss(), metrics=self.task.metrics())

    def initialize(self) -> None:
        """Applies the recipe's `initialize` key."""
        settings, (x, y) = self.recipe.settings, self.data.train
        if "unit_variance" in settings.initialize:
            rng = np.random.default_rng(seeds.derive(settings.seed, "initialize"))
            initialize_unit_variance(self.model, x[rng.permutation(len(x))[:EVALUATION_ROWS]])
        if "output_bias" in settings.initialize:
            initialize_output_bias(
                self.model.get_layer("output"), self.task.output_layer_targets(y)
            )

    def log_names(self) -> list[str]:
        """The names in each epoch's logs. Trying the loss and metrics finds those that misfit."""
        x, y = self.data.train
        with components.blaming(("model",), "model"):
            prediction, target = self.model(x[:2]), self.task.targets(y[:2])
        with components.blaming(self.task.loss_component.key, "loss"):
            if np.ndim(self.task.loss()(target, prediction)):
                raise ValueError("its `reduction` must give one number.")
        names = ["loss"]
        for metric in self.task.metrics():
            with components.blaming(("metrics",), metric.name):
                if np.ndim(metric(target, prediction)):
                    raise ValueError("it must give one number. Try `average: macro`.")
            names.append(metric.name)
        return names + [f"val_{name}" for name in names if self.data.validation is not None]


@contextlib.contextmanager
def prepared(recipe: Recipe) -> Iterator[Job]:
    """Checks everything, and holds the recipe's precision for as long as the job is in use."""
    with recipe.locating_errors(), precision(recipe.settings.dtype):
        _use_threads(recipe.settings.threads)
        data = _read(recipe)
        task = Task(recipe, data)
        job = Job(recipe, data, task, network.build(recipe, data, task))
        logs = job.log_names()
        for phase in recipe.phases:
            phase.check(job.model, logs)
        yield job


def _use_threads(count: int | None) -> None:
    if count is not None and count != backend.compiler().threads():
        try:
            backend.compiler().use_threads(count)
        except RuntimeError:
            raise InputError(
                f"TensorFlow has already started with {backend.compiler().threads()} threads. "
                f"To use {count}, run this in a new process.",
                ("threads",),
            ) from None


def _read(recipe: Recipe) -> Dataset:
    settings: Any = recipe.settings
    source = next(name for name in SOURCES if getattr(settings.data, name) is not None)
    try:
        return dataset.prepare(
            sources.READERS[source](getattr(settings.data, source)),
            classify=settings.task == "classification",
            validation=settings.data.validation,
            test=settings.data.test,
            seed=settings.seed,
        )
    except InputError as error:
        error.key = error.key or ("data", source)
        raise
