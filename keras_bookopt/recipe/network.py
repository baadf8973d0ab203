"""Builds a recipe's model: scaling, the hidden layers and the output."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from ..backend.process_settings import seeded_python_random
from ..compat.variables import deferring_variables
from ..support import seeds
from ..support.errors import InputError, KeyPath
from . import components, stack
from .components import Component
from .loading import MODEL_CODE, Recipe


def build(
    recipe: Recipe,
    inputs: keras.KerasTensor,
    output: Callable[[], keras.Layer],
    before: Sequence[keras.Layer] = (),
    after: Sequence[keras.Layer] = (),
) -> keras.Model:
    """The recipe's hidden layers and `output()`, or its own whole model, between fixed layers."""
    chain = _Chain(inputs)
    for layer in before:
        chain.add(layer, ("data",))
    if MODEL_CODE in recipe.code:
        with seeded_python_random(seeds.derive(recipe.settings.seed, "model")):
            model = recipe.code[MODEL_CODE]()
            if not isinstance(model, keras.Layer):
                raise InputError(
                    f"the function must return a Keras model, not {model!r:.60}.", MODEL_CODE
                )
            chain.add(model, MODEL_CODE)
        if chain.output.shape[1:] != (output().units,):
            raise InputError(
                f"the model's output must have shape ({output().units},), "
                f"not {chain.output.shape[1:]}.",
                MODEL_CODE,
            )
    else:
        _add_hidden(chain, recipe)
        with seeded_python_random(seeds.derive(recipe.settings.seed, "output")):
            chain.add(output(), ("task",))
    for layer in after:
        chain.add(layer, ("task",))
    with components.blaming(("model",), "model"):
        return keras.Model(chain.input, chain.output, name="model")


def _add_hidden(chain: "_Chain", recipe: Recipe) -> None:
    hidden = list(recipe.layers)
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
        with seeded_python_random(seeds.derive(recipe.settings.seed, *place)):
            chain.add(component.with_default(name=next(names)).build(), component.key)


def _names(hidden: list[Component]) -> Iterator[str]:
    """dense_1, dense_2 and so on, whatever else the process has built."""
    counts: collections.Counter[str] = collections.Counter()
    for component in hidden:
        stem = component.entry.name.removeprefix("keras.")
        counts[stem] += 1
        yield f"{stem}_{counts[stem]}"


def _rank_wanted_by(layer: keras.Layer) -> int:
    return (
        getattr(layer.input_spec, "ndim", None) or getattr(layer.input_spec, "min_ndim", None) or 0
    )


class _Chain:
    """Layers called one after another on a symbolic input."""

    def __init__(self, inputs: keras.KerasTensor) -> None:
        self.input = self.output = inputs
        self._names = {"input"}
        self._weights = 0

    def add(self, layer: keras.Layer, key: KeyPath) -> None:
        if layer.name in self._names:
            raise InputError(f"two layers are named '{layer.name}'. Rename one.", key)
        self._names.add(layer.name)
        x = self._fitted_to(layer)
        subject = f"{layer.name} on inputs of shape {x.shape[1:]}"
        if len(x.shape) == 2 and _rank_wanted_by(layer) > 2:
            raise InputError(f"{subject}: it needs more axes. Put a `reshape` before it.", key)
        with components.blaming(key, subject), deferring_variables():
            self.output = layer(x)
            self._weights += layer.count_params()
            stack.refuse_many_weights(self._weights, key)
        with components.blaming(key, f"the constraint of {layer.name}"):
            for weight in (w for w in layer.weights if w.constraint is not None):
                weight.constraint(weight)
        if not isinstance(self.output, keras.KerasTensor) or 0 in self.output.shape:
            raise InputError(f"{subject} must give one output that is not empty.", key)

    def _fitted_to(self, layer: keras.Layer) -> Any:
        """Flattens for a dense layer, and gives grey images the channel that others want."""
        x = self.output
        rank = len(x.shape)
        if type(layer) is keras.layers.Dense and rank > 2:
            return keras.layers.Flatten(dtype=layer.dtype_policy, name=f"{layer.name}_rows")(x)
        if _rank_wanted_by(layer) == 4 and rank == 3 and x.shape[1:] == self.input.shape[1:]:
            return keras.layers.Reshape((*x.shape[1:], 1), name=f"{layer.name}_channel")(x)
        return x
