"""Builds a recipe's model: scaling, the hidden layers and the output."""

import collections
from collections.abc import Iterator
from typing import Any

import keras

from .. import keras_internals, seeds
from ..data.dataset import Dataset
from ..data.scaling import Scaling
from ..errors import InputError, KeyPath
from . import components
from .components import Component
from .loading import Recipe
from .task import Task

MAX_WEIGHTS = 500_000_000


def build(recipe: Recipe, data: Dataset, task: Task) -> keras.Model:
    """A model that takes the data as they were read, and predicts in the targets' units."""
    hidden = list(recipe.layers)
    takes_ids = any(c.entry.cls is keras.layers.Embedding for c in hidden)
    chain = _Chain(data.train.x.shape[1:], "int32" if takes_ids else None)
    if recipe.settings.data.scale and not takes_ids:
        chain.add(Scaling.of(data.train.x, data.feature_axis).layer("scaling"), ("data",))
    # A layer's seed follows from how many layers with random weights precede it, so that adding
    # dropout, a normalisation or an activation leaves the other layers' weights as they were.
    drawn = 0
    names = _names(hidden)
    for position, component in enumerate(hidden):
        has_random_weights = (
            any(
                name.endswith("_initializer")
                and parameter.default not in ("zeros", "ones", "Zeros")
                for name, parameter in component.entry.parameters.items()
            )
            or {"layer", "cell"} & component.arguments.keys()
        )
        place = ("weights", drawn) if has_random_weights else ("noise", position)
        drawn += bool(has_random_weights)
        with seeds.scope(seeds.derive(recipe.settings.seed, *place)):
            chain.add(component.with_default(name=next(names)).build(), component.key)
    with seeds.scope(seeds.derive(recipe.settings.seed, "output")):
        for layer in task.output_layers():
            chain.add(layer, ("task",))
    with components.blaming(("model",), "model"):
        return keras.Model(chain.input, chain.output, name="model")


def _names(hidden: list[Component]) -> Iterator[str]:
    """dense_1, dense_2 and so on, whatever else the process has built."""
    counts: collections.Counter[str] = collections.Counter()
    for component in hidden:
        stem = component.entry.name.removeprefix("keras.")
        counts[stem] += 1
        yield f"{stem}_{counts[stem]}"


class _Chain:
    """Layers called one after another on a symbolic input."""

    def __init__(self, shape: tuple[int, ...], dtype: str | None) -> None:
        self.input = self.output = keras.Input(shape, dtype=dtype, name="input")
        self._names = {"input"}
        self._weights = 0

    def add(self, layer: keras.Layer, key: KeyPath) -> None:
        if layer.name in self._names:
            raise InputError(f"two layers are named '{layer.name}'. Rename one.", key)
        self._names.add(layer.name)
        x = self._fitted_to(layer)
        subject = f"{layer.name} on inputs of shape {x.shape[1:]}"
        with components.blaming(key, subject), keras_internals.deferring_variables():
            self.output = layer(x)
            self._weights += layer.count_params()
            if self._weights > MAX_WEIGHTS:
                raise InputError(f"a model may have at most {MAX_WEIGHTS:,} weights.", key)
        if not isinstance(self.output, keras.KerasTensor) or 0 in self.output.shape:
            raise InputError(f"{subject} must give one output that is not empty.", key)

    def _fitted_to(self, layer: keras.Layer) -> Any:
        """Flattens for a dense layer, and gives grey images the channel that others want."""
        x = self.output
        rank = len(x.shape)
        if type(layer) is keras.layers.Dense and rank > 2:
            return keras.layers.Flatten(dtype=layer.dtype_policy, name=f"{layer.name}_rows")(x)
        spec = layer.input_spec
        wanted = getattr(spec, "ndim", None) or getattr(spec, "min_ndim", None)
        if wanted == 4 and rank == 3 and x.shape[1:] == self.input.shape[1:]:
            return keras.layers.Reshape((*x.shape[1:], 1), name=f"{layer.name}_channel")(x)
        return x
