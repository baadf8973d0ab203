"""The private state of Keras's layers, and what they attach to tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from .access import overriding, private, private_import

_MASKING = "keras.src.backend.common.masking"


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the model and the layers in it at any depth, each once."""
    return private(model, "_flatten_layers")()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly inside a layer."""
    return private(layer, "_flatten_layers")(include_self=False, recursive=False)


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Returns the layer's own generators, without those of the layers in it."""
    return private(layer, "_seed_generators")


def _producer(symbol: keras.KerasTensor) -> keras.Operation:
    return private(symbol, "_keras_history").operation


def layers_fed_by(model: keras.Model, x: Any) -> list[tuple[keras.Layer, Any]]:
    """Returns the layers that read an input of the model, each paired with that part of `x`."""
    inputs = getattr(model, "inputs", None) or []
    if isinstance(x, dict) and all(symbol.name in x for symbol in inputs):
        x = [x[symbol.name] for symbol in inputs]
    values = keras.tree.flatten(x)
    if len(values) != len(inputs):
        return []
    return [
        (node.operation, value)
        for symbol, value in zip(inputs, values, strict=True)
        for node in private(_producer(symbol), "_outbound_nodes")
        if node.operation in model.layers and value is not None
    ]


def operations_behind(output: keras.KerasTensor) -> list[keras.Operation]:
    """Returns the layers and operations that lead to a symbolic tensor, if each is called once."""
    found = [_producer(output)]
    seen = set(map(id, found))
    for operation in found:
        for tensor in private(operation, "_inbound_nodes")[-1].input_tensors:
            if id(earlier := _producer(tensor)) not in seen:
                seen.add(id(earlier))
                found.append(earlier)
    return found


def with_moments(
    layer: keras.layers.BatchNormalization, moments: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Returns a context in which the layer takes its statistics from `moments(inputs, mask)`."""
    return overriding(layer, "_moments", moments)


def is_masked(tensor: Any) -> bool:
    """Returns whether a padding mask is attached to the tensor."""
    return private_import(_MASKING, "get_keras_mask")(tensor) is not None


def copy_mask_and_logits(old: Any, new: Any, change: Callable[[Any], Any], logits: Any) -> None:
    """Attaches the mask and the logits of `old` to `new`, after passing them through `change`.

    Keras's losses look for both on a model's output. `logits` are used instead, if given.
    """
    if (mask := private_import(_MASKING, "get_keras_mask")(old)) is not None:
        private_import(_MASKING, "set_keras_mask")(new, change(keras.ops.cast(mask, "float32")) > 0)
    # Most tensors have no logits, so the name is confirmed on one that must have them.
    private(keras.activations.sigmoid(keras.ops.zeros(())), "_keras_logits")
    if hasattr(old, "_keras_logits"):
        new._keras_logits = change(old._keras_logits) if logits is None else logits
