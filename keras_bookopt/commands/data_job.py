"""A job that fits a model to data."""

import math
from typing import Any, Self

import keras
import numpy as np

from ..callbacks.curvature import Curvature
from ..callbacks.history import History
from ..compat.models import set_loss_dtype
from ..data import dataset, sources, streams
from ..data.dataset import Dataset, Feed
from ..losses import InStandardUnits
from ..model_tools.batch_norm_statistics import recompute_batch_norm
from ..model_tools.initialize import initialize_output_bias, initialize_unit_variance
from ..recipe import components, network
from ..recipe.loading import MODEL_CODE, Recipe
from ..recipe.phases import Phase
from ..recipe.schema import SOURCES, Data
from ..recipe.task import PredictionTask
from ..support import precision, seeds
from ..support.errors import InputError
from ..training.evaluation import evaluate
from ..training.fit import fit
from ..training.model_task import ModelTask
from ..training.opening import open_source
from ..training.session import TrainingOptions
from ..training.sources import Source
from . import baselines
from .job import Job

_EVALUATION_ROWS = 1024
_PROBE_ROWS = 32


class DataJob(Job):
    """Its model takes the data as they were read, and predicts in the targets' units.

    Args:
        data: The recipe's data, if they have been read already.
    """

    def __init__(self, recipe: Recipe, data: Dataset | None = None) -> None:
        self.data = data = data or _read(recipe)
        self.task = task = PredictionTask(recipe, data)
        self.loss_component, self.classes = task.loss_component, data.classes
        assert recipe.settings.data is not None
        first_of = {component.entry.cls: component for component in reversed(list(recipe.layers))}
        embedding = first_of.get(keras.layers.Embedding)
        if embedding is not None:
            _check_ids(data, embedding)
        self._takes_ids = embedding is not None
        # Scaling would spoil ids, and the padding value that a mask looks for.
        may_scale = not self._takes_ids and keras.layers.Masking not in first_of
        self._input_layers = data.input_layers(recipe.settings.data.scale and may_scale)
        dtype = "int32" if self._takes_ids else precision.floatx()
        inputs = keras.Input(data.train.x.shape[1:], dtype=dtype, name="input")
        model = network.build(
            recipe, inputs, task.output_layer, self._input_layers, task.back_to_units()
        )
        super().__init__(recipe, model)

    def feed(self, split: str, size: int = _EVALUATION_ROWS, seed: int | None = None) -> Feed:
        """Returns a split as the `x` and `y` of `fit`. `Dataset.feed` explains the arguments."""
        return self.data.feed(split, self.task.targets, size, seed)

    def contents(self) -> list[np.ndarray]:
        return self.data.contents()

    def stream_checksum(self) -> str | None:
        return self.data.stream_checksum()

    def inputs(self) -> dict[str, Any]:
        return self.data.inputs()

    def details(self) -> list[str]:
        return self.data.details()

    def describe(self) -> list[str]:
        data, words = self.data, {"train": "training", "val": "validation", "test": "test"}
        rows = ", ".join(f"{size:,} {words[name]}" for name, size in data.sizes.items())
        section: Any = self.recipe.settings.data
        shares = {"val": section.validation, "test": section.test}
        if any(
            isinstance(share, float) and share and split not in data.given_splits()
            for split, share in shares.items()
        ):
            method = "by order" if section.split == "ordered" else data.random_split_method()
            rows += f" (split {method})"
        if data.train.y.ndim == 1:
            targets = f"{len(data.classes or ())} classes"
        else:
            targets = f"{self.task.units} {'yes or no' if data.classes else 'numeric'}"
        return [
            f"Rows: {rows}. Inputs: shape {data.train.x.shape[1:]}. Targets: {targets}. "
            f"Loss: {self.task.loss_component.entry.name}."
        ]

    def check_phases(self) -> None:
        for phase in self.recipe.phases:
            if phase.uses_all_data and phase is not self.recipe.phases[-1]:
                raise InputError(
                    "only the last phase may train on the validation rows.",
                    (*phase.key, "early_stopping", "then"),
                )
            needs_all_rows = phase.settings.batch_size == "full" or phase.uses_all_data
            self.data.check_training(needs_all_rows, phase.settings.shuffle, phase.key)
        super().check_phases()

    def find_log_names(self) -> list[str]:
        """Tries the loss and the metrics on two rows, which also finds those that do not fit."""
        x, y = self.data.train
        with components.blaming(("model",), "model"):
            prediction, target = self.model(x[:2]), self.task.targets(y[:2])
        if self.classes and MODEL_CODE in self.recipe.code and not _are_probabilities(prediction):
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
        if self.data.validation is None:
            return names
        return names + [f"val_{name}" for name in names]

    def initialize(self) -> None:
        settings, (x, y) = self.recipe.settings, self.data.train
        with components.blaming(("initialize",), "initialize"):
            if "unit_variance" in settings.initialize:
                rng = np.random.default_rng(seeds.derive(settings.seed, "initialize"))
                initialize_unit_variance(self.model, x[rng.permutation(len(x))[:_EVALUATION_ROWS]])
            if "output_bias" in settings.initialize:
                output = self.model.get_layer("output")
                initialize_output_bias(output, self.task.output_layer_targets(y))

    def rebuilt(self) -> Self:
        return type(self)(self.recipe, self.data)

    def compile_with(self, optimizer: keras.Optimizer) -> None:
        # Keras would wrap the optimizer by itself, but then not save the wrapper with the model.
        if self.recipe.dtype == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        self.model.compile(optimizer, self.task.loss(), metrics=self.task.metrics())
        set_loss_dtype(self.model, precision.floatx())

    def probe(self) -> tuple[ModelTask, Source]:
        x, y = (array[:_PROBE_ROWS] for array in self.data.train)
        source = open_source(x, self.task.targets(y), None, batch_size=_PROBE_ROWS)
        return ModelTask(self.model), source

    def steps_per_epoch(self, phase: Phase) -> int:
        return math.ceil(self.data.sizes["train"] / self.batch_size(phase))

    def batch_size(self, phase: Phase) -> int:
        size = phase.settings.batch_size
        return size if isinstance(size, int) else len(self.data.train.x)

    def train(self, phase: Phase, options: TrainingOptions) -> History:
        batch_size, callbacks = self.batch_size(phase), list(options.callbacks)
        if phase.settings.log_curvature:
            callbacks.insert(0, Curvature(*self.feed("train", seed=0)))
        order_seed = options.seed if options.shuffle else None
        (x, y), data_callbacks = self.data.training_feed(self.task.targets, batch_size, order_seed)
        return fit(
            self.model,
            x,
            y,
            batch_size=batch_size,
            epochs=options.epochs,
            verbose=0,
            callbacks=[*callbacks, *data_callbacks],
            validation_data=self.feed("val") if self.data.validation else None,
            validation_batch_size=max(batch_size, _EVALUATION_ROWS),
            shuffle=options.shuffle,
            seed=options.seed,
            checkpoint_dir=options.checkpoint_dir,
            checkpoint_every=options.checkpoint_every,
        )

    def finish(self) -> None:
        """Gives batch norm the exact statistics of all the rows that were trained on."""
        # Flat rows are small, and one batch that holds them all takes a single pass.
        size = _EVALUATION_ROWS * (4 if self.data.train.x.ndim == 2 else 1)
        # The seed mixes a stream, whose batches would otherwise depend on its own order.
        x = self.feed("train", seed=0)[0]
        if self._trains_on_validation_rows:
            x = np.concatenate([x, self.data.splits["val"].x])
        recompute_batch_norm(self.model, x, size)

    @property
    def _trains_on_validation_rows(self) -> bool:
        return any(phase.uses_all_data for phase in self.recipe.phases)

    @property
    def validates(self) -> bool:
        """Whether there are validation rows that stay held out to the end."""
        return self.data.validation is not None and not self._trains_on_validation_rows

    def _reported_splits(self) -> list[str]:
        return [split for split in self.data.splits if split != "val" or self.validates]

    def metrics(self, splits: list[str] | None = None) -> dict[str, float]:
        return {
            f"{split}_{name}": float(value)
            for split in splits or self._reported_splits()
            for name, value in evaluate(self.model, self.feed(split), _EVALUATION_ROWS).items()
        }

    def baselines(self) -> dict[str, dict[str, float]]:
        if self._takes_ids or not self.data.suits_linear_model():
            return {}
        held_out = self._reported_splits()[1:]
        return baselines.measure(self.data, self._input_layers, held_out or ["train"])

    def shapes(self) -> Any:
        """Returns what a compiled step depends on besides the recipe."""
        categories = [list(map(len, getattr(x, "shares", ()))) for x in self._input_layers]
        return [self.data.train.x.shape[1:], self.task.units, categories]

    def adopt_recipe_and_data(self, other: "DataJob") -> None:
        """Keeps the compiled model. The other job must have the same `shapes`."""
        self.recipe, self.data, self.task = other.recipe, other.data, other.task
        if isinstance(self.model.loss, InStandardUnits):
            self.model.loss.divisor.assign(other.data.target_scaling.spread)


def _are_probabilities(prediction: Any) -> bool:
    values = np.asarray(prediction, float)
    sums_to_one = values.shape[1] == 1 or np.allclose(values.sum(axis=1), 1, atol=0.02)
    return not (values.min() < 0 or values.max() > 1) and sums_to_one


def _check_ids(data: Dataset, embedding: components.Component) -> None:
    limit, scaling = embedding.arguments["input_dim"], data.input_scaling
    for x in (*(rows.x for rows in data.splits.values()), np.append(scaling.low, scaling.high)):
        has_fractions = (x % 1).any()
        if isinstance(limit, int) and (x.min() < 0 or x.max() >= limit or has_fractions):
            raise InputError(
                f"embedding takes whole numbers from 0 to {limit - 1}, but the inputs run from "
                f"{x.min():g} to {x.max():g}{', with fractions' if has_fractions else ''}.",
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
            if found := streams.by_split(returned):
                _refuse_unused_share(data, has_own_validation="val" in found)
                return streams.prepare(found, classify, data, seed)
            given = sources.from_returned(returned)
        else:
            given = sources.READERS[source](getattr(data, source))
        _refuse_unused_share(data, has_own_validation=given.validation is not None)
        ordered = data.split == "ordered"
        return dataset.prepare(given, classify, data.validation, data.test, seed, ordered)
    except InputError as error:
        error.key = error.key or ("data", source)
        raise


def _refuse_unused_share(data: Data, has_own_validation: bool) -> None:
    """A stored recipe spells out the default share, so that one can't count as a request."""
    if has_own_validation and data.validation not in (0, Data.model_fields["validation"].default):
        raise InputError(
            "this source has its own validation rows. Remove `validation`.", ("data", "validation")
        )
