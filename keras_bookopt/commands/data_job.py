"""A job that fits a model to data."""

import math
from typing import Any

import keras
import numpy as np

from .. import backend
from ..callbacks.curvature import Curvature
from ..callbacks.history import History
from ..compat.models import set_loss_dtype
from ..data import dataset, sources, streams
from ..data.dataset import Dataset
from ..losses import InStandardUnits
from ..model_tools.batch_norm_statistics import recompute_batch_norm
from ..model_tools.initialize import initialize_output_bias, initialize_unit_variance
from ..recipe import components, network
from ..recipe.loading import MODEL_CODE, Recipe
from ..recipe.phases import Phase
from ..recipe.schema import SOURCES
from ..recipe.task import Task
from ..support import precision, seeds
from ..support.errors import InputError
from ..training.evaluation import evaluate
from ..training.fit import fit
from . import baselines
from .job import Job

_EVALUATION_ROWS = 1024


class DataJob(Job):
    """Its model takes the data as they were read, and predicts in the targets' units."""

    def __init__(self, recipe: Recipe, data: Dataset | None = None) -> None:
        self.data = data = data or _read(recipe)
        self.task = task = Task(recipe, data)
        self.loss_component, self.classes = task.loss_component, data.classes
        assert recipe.settings.data is not None
        kinds = {component.entry.cls: component for component in reversed(list(recipe.layers))}
        embedding = kinds.get(keras.layers.Embedding)
        if embedding is not None:
            _check_ids(data, embedding)
        # Scaling would spoil ids, and the padding value that a mask looks for.
        scales = recipe.settings.data.scale and not embedding and keras.layers.Masking not in kinds
        self._before = before = data.input_layers(scales)
        self._has_columns = data.feature_axis == -1 and data.train.x.ndim == 2 and not embedding
        self._streams = isinstance(data, streams.Streams)
        inputs = keras.Input(
            data.train.x.shape[1:], dtype="int32" if embedding else precision.floatx(), name="input"
        )
        super().__init__(
            recipe, network.build(recipe, inputs, task.output_layer, before, task.back_to_units())
        )
        self._validates = not any(phase.uses_all_data for phase in recipe.phases)
        for phase in recipe.phases:
            if self._streams and phase.settings.batch_size == "full":
                raise InputError("a stream needs a number as `batch_size`.", phase.key)
            if phase.uses_all_data and phase is not recipe.phases[-1]:
                raise InputError(
                    "only the last phase may train on the validation rows.",
                    (*phase.key, "early_stopping", "then"),
                )

    def feed(self, split: str, size: int = _EVALUATION_ROWS, seed: int | None = None) -> Any:
        return self.data.feed(split, self.task.targets, size, seed)

    def contents(self) -> list[np.ndarray]:
        return self.data.contents()

    def inputs(self) -> dict[str, Any]:
        return self.data.inputs()

    def details(self) -> list[str]:
        return self.data.details()

    def describe(self) -> list[str]:
        data, words = self.data, {"train": "training", "val": "validation", "test": "test"}
        sizes = ", ".join(f"{size:,} {words[name]}" for name, size in data.sizes.items())
        how = (
            "at random, stratified" if data.train.y.ndim == 1 and not self._streams else "at random"
        )
        section: Any = self.recipe.settings.data
        divided = any(isinstance(x, float) and x for x in (section.validation, section.test))
        split = f" (split {'by order' if section.split == 'ordered' else how})" * divided
        targets = f"{self.task.units} {'yes or no' if data.classes else 'numeric'}"
        targets = f"{len(data.classes or ())} classes" if data.train.y.ndim == 1 else targets
        return [
            f"Rows: {sizes}{split}. Inputs: shape {data.train.x.shape[1:]}. Targets: {targets}. "
            f"Loss: {self.task.loss_component.entry.name}."
        ]

    def log_names(self) -> list[str]:
        """Trying the loss and the metrics on two rows finds those that do not fit."""
        x, y = self.data.train
        with components.blaming(("model",), "model"):
            prediction, target = self.model(x[:2]), self.task.targets(y[:2])
        if self.classes and MODEL_CODE in self.recipe.code:
            p = np.asarray(prediction, float)
            if (
                p.min() < 0
                or p.max() > 1
                or (p.shape[1] > 1 and not np.allclose(p.sum(1), 1, atol=0.02))
            ):
                raise InputError(
                    "the model must end in a softmax, or for one output a sigmoid.", MODEL_CODE
                )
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

    def initialize(self) -> None:
        settings, (x, y) = self.recipe.settings, self.data.train
        with components.blaming(("initialize",), "initialize"):
            if "unit_variance" in settings.initialize:
                rng = np.random.default_rng(seeds.derive(settings.seed, "initialize"))
                initialize_unit_variance(self.model, x[rng.permutation(len(x))[:_EVALUATION_ROWS]])
            if "output_bias" in settings.initialize:
                output = self.model.get_layer("output")
                initialize_output_bias(output, self.task.output_layer_targets(y))

    def compile(self, phase: Phase) -> None:
        self.freeze(phase)
        with backend.devices.scope(self.strategy):
            optimizer = phase.optimizer.build()
            # Keras's own wrapping is not saved with the model.
            if self.recipe.dtype == "mixed_float16":
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            self.model.compile(optimizer, self.task.loss(), metrics=self.task.metrics())
            set_loss_dtype(self.model, precision.floatx())

    def steps_per_epoch(self, phase: Phase) -> int:
        return math.ceil(self.data.sizes["train"] / self.batch_size(phase))

    def batch_size(self, phase: Phase) -> int:
        size = phase.settings.batch_size
        return size if isinstance(size, int) else len(self.data.train.x)

    def train(self, phase: Phase, seed: int, callbacks: list[Any], **options: Any) -> History:
        batch_size = self.batch_size(phase)
        if phase.settings.log_curvature:
            callbacks = [Curvature(*self.feed("train", seed=0)), *callbacks]
        x, y = self.feed("train", batch_size, seed if phase.settings.shuffle else None)
        return fit(
            self.model,
            x,
            y,
            batch_size=batch_size,
            epochs=phase.settings.epochs,
            validation_data=self.feed("val") if self.data.validation else None,
            validation_batch_size=max(batch_size, _EVALUATION_ROWS),
            shuffle=phase.settings.shuffle,
            callbacks=callbacks,
            seed=seed,
            verbose=0,
            **options,
        )

    def finish(self) -> None:
        x = self.feed("train")[0]
        if not self._validates:
            x = np.concatenate([x, self.data.splits["val"].x])
        # Flat rows are small, and one batch that holds them all takes a single pass.
        size = _EVALUATION_ROWS * (4 if self.data.train.x.ndim == 2 else 1)
        recompute_batch_norm(self.model, x, size)

    def _reported(self) -> list[str]:
        """Validation rows that were trained on in the end are no longer reported."""
        return [split for split in self.data.splits if split != "val" or self._validates]

    @property
    def validates(self) -> bool:
        return "val" in self._reported()

    def metrics(self, splits: list[str] | None = None) -> dict[str, float]:
        return {
            f"{split}_{name}": float(value)
            for split in splits or self._reported()
            for name, value in evaluate(self.model, self.feed(split), _EVALUATION_ROWS).items()
        }

    def structure(self) -> Any:
        """What, besides the recipe, a compiled step depends on."""
        counts = [list(map(len, getattr(layer, "shares", ()))) for layer in self._before]
        return [self.data.train.x.shape[1:], self.task.units, counts]

    def twin(self) -> "DataJob":
        """With a model of its own, on the same data."""
        with backend.devices.scope(self.strategy):
            return DataJob(self.recipe, self.data)

    def take_over(self, other: "DataJob") -> None:
        """Goes on with another's recipe and data. It must have the same `structure`."""
        self.recipe, self.data, self.task = other.recipe, other.data, other.task
        if isinstance(self.model.loss, InStandardUnits):
            self.model.loss.divisor.assign(other.data.target_scaling.spread)

    def baselines(self) -> dict[str, dict[str, float]]:
        if not self._has_columns or self._streams:
            return {}
        return baselines.measure(self.data, self._before, self._reported()[1:] or ["train"])


def _check_ids(data: Dataset, embedding: components.Component) -> None:
    limit, scaling = embedding.arguments["input_dim"], data.input_scaling
    for x in (*(rows.x for rows in data.splits.values()), np.append(scaling.low, scaling.high)):
        if isinstance(limit, int) and (x.min() < 0 or x.max() >= limit or (x % 1).any()):
            raise InputError(
                f"embedding takes whole numbers from 0 to {limit - 1}, but the inputs run from "
                f"{x.min():g} to {x.max():g}{', with fractions' * bool((x % 1).any())}.",
                embedding.key,
            )


def _read(recipe: Recipe) -> Dataset:
    settings: Any = recipe.settings
    source = next(name for name in SOURCES if getattr(settings.data, name) is not None)
    data, classify, seed = settings.data, settings.task == "classification", settings.seed
    try:
        if source == "table":
            from ..data.tables import source as table

            return table.read(data, classify, seed)
        if source == "python":
            returned = recipe.code["data", "python"]()
            if found := streams.named(returned):
                return streams.prepare(found, classify, data, seed)
            contents = sources.from_returned(returned)
        else:
            contents = sources.READERS[source](getattr(data, source))
        ordered = data.split == "ordered"
        return dataset.prepare(contents, classify, data.validation, data.test, seed, ordered)
    except InputError as error:
        error.key = error.key or ("data", source)
        raise
