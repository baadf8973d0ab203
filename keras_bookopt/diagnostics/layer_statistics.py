"""Measures the layers one by one: the gradients that reach them, and their inactive units."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras import activations, layers, ops

from .. import backend
from ..backend import Tensor
from ..compat.access import overriding
from ..compat.layers import all_layers, sublayers
from ..layers import BatchNorm
from ..objective import ModelObjective
from ..objective.surface import norm

BATCH_NORMS = (BatchNorm, layers.BatchNormalization)

# These call their sublayers in a loop or in their own way, so each is measured as a whole.
_MEASURED_WHOLE = (layers.RNN, layers.TimeDistributed, layers.MultiHeadAttention)


class LayerGradient(NamedTuple):
    """The size of the loss's gradient at one layer.

    Attributes:
        layer: The layer.
        weight_norm: The norm of the gradient with respect to its weights, without biases.
        input_norm: The same with respect to its input. None if that is not a float tensor.
        norms_by_time: For a recurrent layer, `input_norm` at each time step, in the order read.
        spectral_radius: For a `SimpleRNN`, that of its recurrent weights.
    """

    layer: keras.Layer
    weight_norm: float
    input_norm: float | None
    norms_by_time: np.ndarray | None
    spectral_radius: float | None


class InactiveUnits(NamedTuple):
    """The share of a layer's units that pass no gradient: dead ReLUs, or saturated others."""

    layer: keras.Layer
    state: Literal["dead", "saturated"]
    share: float


def leaf_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers at any depth that have no sublayers or have weights of their own."""
    children = [] if isinstance(layer, _MEASURED_WHOLE) else sublayers(layer)
    found = [leaf for child in children for leaf in leaf_layers(child)]
    has_own_weights = len(layer.weights) > sum(len(child.weights) for child in children)
    if has_own_weights or not children:
        found.insert(0, layer)
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def intercepting(chosen: list[keras.Layer], handler: Callable[..., Any]) -> Iterator[None]:
    """Turns each call of the chosen layers into `handler(layer, call, *args, **kwargs)`."""
    with contextlib.ExitStack() as stack:
        for layer in chosen:
            call = functools.wraps(layer.call)(functools.partial(handler, layer, layer.call))
            stack.enter_context(overriding(layer, "call", call))
        yield


def layer_gradients(model: keras.Model, batch: Any, gradient: np.ndarray) -> list[LayerGradient]:
    """Measures each trainable layer apart from batch norm, in the order of their calls.

    Args:
        model: A compiled model.
        batch: The rows to measure on.
        gradient: The loss's gradient on those rows, as one flat vector.
    """
    weights = model.trainable_weights
    ends = np.cumsum([np.prod(weight.shape, dtype=int) for weight in weights])
    norms = dict(zip(map(id, weights), map(norm, np.split(gradient, ends[:-1])), strict=True))
    return [
        LayerGradient(
            layer,
            weight_norm=norm([norms.get(id(weight), 0) for weight in _kernels(layer)]),
            input_norm=None if by_input is None else norm(by_input),
            norms_by_time=None if by_input is None else _norms_by_time(layer, by_input),
            spectral_radius=_spectral_radius(layer),
        )
        for layer, by_input in _input_gradients(model, batch).items()
    ]


def _input_gradients(model: keras.Model, batch: Any) -> dict[keras.Layer, Tensor | None]:
    """Adds zeros to each layer's input, and differentiates the loss with respect to those."""
    objective = ModelObjective(model, batch)
    weights = objective.unflatten(objective.current())
    loss_of_weights = objective.function_of_weights(objective.loss, batch)
    zeros: dict[keras.Layer, Tensor | None] = {}

    def record_input(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        usable = args and _is_float(args[0]) and layer is not model
        zeros.setdefault(layer, ops.zeros_like(args[0]) if usable else None)
        return call(*args, **kwargs)

    def loss_of_offsets(offsets: list[Tensor]) -> tuple[Tensor, None]:
        unused = dict(zip(measurable, offsets, strict=True))

        def add_offset(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
            if layer in unused:
                args = (args[0] + unused.pop(layer), *args[1:])
            return call(*args, **kwargs)

        with intercepting(measurable, add_offset):
            return loss_of_weights(weights)

    trainable = [
        layer
        for layer in leaf_layers(model)
        if layer.trainable_weights and not isinstance(layer, BATCH_NORMS)
    ]
    with intercepting(trainable, record_input):
        loss_of_weights(weights)
    measurable = [layer for layer, zero in zeros.items() if zero is not None]
    if not measurable:
        return zeros
    differentiate = backend.compiler.compile_function(
        lambda offsets: backend.calculus.pull_back(loss_of_offsets, offsets)[2]
    )
    gradients = differentiate([zeros[layer] for layer in measurable])
    return zeros | dict(zip(measurable, gradients, strict=True))


def _is_float(value: Any) -> bool:
    return ops.is_tensor(value) and "float" in keras.backend.standardize_dtype(value.dtype)


def _kernels(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's trainable matrices, or all its trainable weights if it has none."""
    return [w for w in layer.trainable_weights if len(w.shape) > 1] or layer.trainable_weights


def _norms_by_time(layer: keras.Layer, gradient: Tensor) -> np.ndarray | None:
    if not isinstance(layer, layers.RNN):
        return None
    norms = np.array([norm(step) for step in np.moveaxis(np.asarray(gradient), 1, 0)])
    return norms[::-1] if layer.go_backwards else norms


def _spectral_radius(layer: keras.Layer) -> float | None:
    if not isinstance(getattr(layer, "cell", None), layers.SimpleRNNCell):
        return None
    kernel = layer.cell.recurrent_kernel.numpy()
    return float(np.abs(np.linalg.eigvals(kernel)).max()) if np.isfinite(kernel).all() else None


def _activation_of(layer: keras.Layer) -> Any:
    if type(layer) is layers.ReLU:
        return None if layer.negative_slope else activations.relu
    return None if isinstance(layer, _MEASURED_WHOLE) else getattr(layer, "activation", None)


def inactive_units(model: keras.Model, batch: Any) -> list[InactiveUnits]:
    """Measures each hidden layer that ends in a ReLU, a tanh or a sigmoid."""
    found: dict[keras.Layer, InactiveUnits] = {}
    called: list[keras.Layer] = []

    def record_output(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        output, activation = call(*args, **kwargs), _activation_of(layer)
        called.append(layer)
        if activation in (activations.relu, activations.tanh, activations.sigmoid):
            units = np.asarray(output, np.float32).reshape(-1, output.shape[-1])
            if activation is activations.relu:
                found[layer] = InactiveUnits(layer, "dead", float((units == 0).all(axis=0).mean()))
            else:
                centred = 2 * units - 1 if activation is activations.sigmoid else units
                saturated = (np.abs(centred) > 0.995).mean(axis=0) > 0.8
                found[layer] = InactiveUnits(layer, "saturated", float(saturated.mean()))
        return output

    objective = ModelObjective(model, batch)
    predict = objective.function_of_weights(objective.predict, batch)
    with intercepting(leaf_layers(model), record_output):
        predict(objective.unflatten(objective.current()))
    last = max((i for i, layer in enumerate(called) if layer.trainable_weights), default=0)
    return [found[layer] for layer in dict.fromkeys(called[:last]) if layer in found]


def initial_weights(model: keras.Model) -> list[np.ndarray]:
    """Draws the trainable weights again. Keras's initializers keep their seeds, so they repeat."""
    drawn = {}
    for layer in all_layers(model):
        for weight in layer.trainable_weights:
            name = weight.name.replace("recurrent_kernel", "recurrent")
            initializer = getattr(layer, f"{name}_initializer", None)
            # An LSTM composes its bias from several initializers, so it keeps its present one.
            is_lstm_bias = name == "bias" and hasattr(layer, "unit_forget_bias")
            if callable(initializer) and not is_lstm_bias:
                drawn[id(weight)] = initializer(tuple(weight.shape), weight.dtype)
    return [np.asarray(drawn.get(id(weight), weight.numpy())) for weight in model.trainable_weights]
