"""Builds a recipe's model: scaling, the hidden layers and the output."""

import collections
import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from ..backend.process_settings import seeded_python_random
from ..compat.variables import deferring_variables
from ..initializers import Sparse
from ..support import seeds
from ..support.errors import InputError, KeyPath
from . import catalogue, components, stack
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
        last, source = output(), random.Random(seeds.derive(recipe.settings.seed, "output"))
        last.kernel_initializer = keras.initializers.GlorotUniform(_keras_default_seed(source))
        chain.add(last, ("task",))
    for layer in after:
        chain.add(layer, ("task",))
    with components.blaming(("model",), "model"):
        return keras.Model(chain.input, chain.output, name="model")


def _add_hidden(chain: "_Chain", recipe: Recipe) -> None:
    hidden = list(recipe.layers)
    # A layer's seed follows from how many layers with random weights precede it, so that adding
    # dropout, a normalisation or an activation leaves the other layers' weights as they were.
    random_layers = 0
    for position, (component, name) in enumerate(zip(hidden, _names(hidden), strict=True)):
        if _has_random_weights(component):
            seed = seeds.derive(recipe.settings.seed, "weights", random_layers)
            random_layers += 1
        else:
            seed = seeds.derive(recipe.settings.seed, "noise", position)
        _add_seeded(chain, component.with_default(name=name), seed)


def _has_random_weights(component: Component) -> bool:
    """Goes by the class's defaults, so that choosing an initializer moves no other layer's seed."""
    return bool({"layer", "cell"} & component.arguments.keys()) or any(
        name.endswith("_initializer") and parameter.default not in ("zeros", "ones", "Zeros")
        for name, parameter in component.entry.parameters.items()
    )


def _add_seeded(chain: "_Chain", component: Component, seed: int) -> None:
    """Adds a layer with the weights that Keras would give it after `random.seed(seed)`.

    Python's `random` is shared by all threads, so it is seeded only for what we can't hand a seed
    to: initializers that the layer makes itself, and the generator of its noise. A generator that
    was handed a seed would not be seeded again for each phase.
    """
    makes_initializers = _makes_own_initializers(component)
    if not makes_initializers:
        component = _with_seeded_initializers(component, random.Random(seed))
    draws_seeds = makes_initializers or "seed" in component.entry.parameters
    with seeded_python_random(seed) if draws_seeds else contextlib.nullcontext():
        chain.add(component.build(), component.key)


def _makes_own_initializers(component: Component) -> bool:
    """Wrappers and attention copy their initializers, and copies of a seeded one are all alike."""
    cls, arguments = component.entry.cls, component.arguments
    wraps_layers = any(catalogue.kind_of_argument(cls, name) == "layer" for name in arguments)
    return wraps_layers or "Attention" in cls.__name__ or bool(arguments.get("lora_rank"))


def _with_seeded_initializers(component: Component, source: random.Random) -> Component:
    """Gives each unseeded initializer the seed that it would draw if `source` were `random`."""
    arguments = dict(component.arguments)
    for name, value in component.arguments.items():
        is_random = isinstance(value, Component) and "seed" in value.entry.parameters
        if is_random and value.arguments.get("seed") is None:
            is_sparse = value.entry.cls is Sparse
            seed = source.getrandbits(31) if is_sparse else _keras_default_seed(source)
            arguments[name] = value.with_default(seed=seed)
    return dataclasses.replace(component, arguments=arguments)


def _keras_default_seed(source: random.Random) -> int:
    return source.randint(1, 10**9)


def _names(hidden: list[Component]) -> Iterator[str]:
    """Yields dense_1, dense_2 and so on, whatever else the process has built."""
    counts: collections.Counter[str] = collections.Counter()
    for component in hidden:
        stem = component.entry.name.removeprefix("keras.")
        counts[stem] += 1
        yield f"{stem}_{counts[stem]}"


def _rank_wanted_by(layer: keras.Layer) -> int:
    return (
        getattr(layer.input_spec, "ndim", None) or getattr(layer.input_spec, "min_ndim", None) or 0
    )


def _adapter_name(layer: keras.Layer) -> str:
    """Returns the name of the layer that reshapes this layer's input."""
    return f"{layer.name}_rows" if type(layer) is keras.layers.Dense else f"{layer.name}_channel"


class _Chain:
    """Layers called one after another on a symbolic input."""

    def __init__(self, inputs: keras.KerasTensor) -> None:
        self.input = self.output = inputs
        self._keys_by_name: dict[str, KeyPath] = {"input": ("data",)}
        self._weights = 0

    def add(self, layer: keras.Layer, key: KeyPath) -> None:
        self._claim_name(layer.name, key)
        x = self._reshaped_for(layer)
        if x is not self.output:
            self._claim_name(_adapter_name(layer), key)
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

    def _claim_name(self, name: str, key: KeyPath) -> None:
        if name in self._keys_by_name:
            # Of the two layers, blame one that the user wrote.
            own_key = key if key[0] == "model" else self._keys_by_name[name]
            raise InputError(f"two layers are named '{name}'. Rename one.", own_key)
        self._keys_by_name[name] = key

    def _reshaped_for(self, layer: keras.Layer) -> Any:
        """Flattens for a dense layer, and gives grey images the channel that others want."""
        x = self.output
        rank = len(x.shape)
        if type(layer) is keras.layers.Dense and rank > 2:
            return keras.layers.Flatten(dtype=layer.dtype_policy, name=_adapter_name(layer))(x)
        if _rank_wanted_by(layer) == 4 and rank == 3 and x.shape[1:] == self.input.shape[1:]:
            return keras.layers.Reshape((*x.shape[1:], 1), name=_adapter_name(layer))(x)
        return x
