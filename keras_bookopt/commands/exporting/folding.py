"""Folds keep probabilities and batch norm into the weights beside them, where that is exact."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import layers

from ...compat.layers import operations_behind
from ...layers import BatchNorm, Dropout
from ...layers.standardize import Fitted
from ..outputs import EXPORTED_MODEL_NAME
from . import stock

_LINEAR = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_RECURRENT = (layers.SimpleRNN, layers.GRU, layers.LSTM)


def _chain(layer: keras.Layer) -> list[keras.Layer]:
    """Returns a model's layers if each feeds only the next, and otherwise the model itself."""
    if type(layer) is keras.Sequential:
        inner = layer.layers
    elif isinstance(layer, keras.Function) and len(layer.operations) > 1:
        nodes = [entry.get("inbound_nodes") for entry in layer.get_config()["layers"][1:]]
        inner = layer.operations[1:]
        simple = all(len(n) == 1 and str(n).count("keras_history") == 1 for n in nodes)
        if not (
            simple and len(layer.inputs) == 1 and all(isinstance(x, keras.Layer) for x in inner)
        ):
            return [layer]
    else:
        return [layer]
    return list(itertools.chain.from_iterable(map(_chain, inner)))


def _is_linear(layer: keras.Layer) -> bool:
    plain = type(layer) in _LINEAR and not layer.lora_enabled
    return plain and getattr(layer, "data_format", "channels_last") == "channels_last"


def _lets_a_factor_through(layer: keras.Layer) -> bool:
    """Returns whether f(p x) = p f(x) for a positive p."""
    if type(layer) is layers.ReLU:
        return layer.max_value is None and not layer.threshold
    if type(layer) is layers.Activation:
        return layer.activation is keras.activations.relu
    shapes = (layers.Flatten, layers.Reshape, layers.Permute, layers.LeakyReLU, Dropout)
    return type(layer) in shapes or type(layer).__name__.endswith(
        tuple(f"Pooling{n}D" for n in "123")
    )


def _affine(norm: BatchNorm) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gain and the offset that batch norm amounts to in inference."""

    def value(weight: Any, default: float) -> Any:
        return default if weight is None else weight.numpy().astype(float)

    gain = value(norm.gamma, 1) / np.sqrt(value(norm.moving_variance, 1) + norm.epsilon)
    return gain, value(norm.beta, 0) - value(norm.moving_mean, 0) * gain


class _LinearLayer:
    """A dense or convolutional layer whose weights are being changed."""

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.kernel = np.asarray(layer.kernel, float)
        self.bias = np.asarray(layer.bias, float) if layer.use_bias else None

    def absorb_on_output(self, gain: Any, offset: np.ndarray) -> None:
        """Takes over `gain * y + offset` on its output."""
        self.kernel = self.kernel * gain
        self.bias = offset if self.bias is None else self.bias * gain + offset

    def absorb_on_input(self, gain: np.ndarray, offset: np.ndarray) -> None:
        """Takes over `gain * x + offset` on its input."""
        self.absorb_on_output(1, offset @ self.kernel)
        self.kernel = gain[:, None] * self.kernel

    def built(self, x: keras.KerasTensor, strict: bool) -> keras.Layer:
        layer = stock.copy(self.layer, strict)
        layer = type(layer).from_config(layer.get_config() | {"use_bias": self.bias is not None})
        layer.build(x.shape)
        layer.set_weights([self.kernel] + ([] if self.bias is None else [self.bias]))
        return layer


def folded(
    model: keras.Model, inputs: Any, x: keras.KerasTensor, strict: bool, folds: bool = True
) -> keras.Model:
    """Returns a model of stock layers from `inputs` to `model(x)`.

    Args:
        x: What `model` takes, computed from `inputs`.
        strict: Whether a class of the user's own is refused, rather than used as it is.
        folds: Whether to fold, rather than only replace our layers by Keras's.
    """
    steps: list[Any] = []
    for layer in _chain(model):
        if isinstance(layer, BatchNorm | Dropout | Fitted):
            steps.append(layer)
        else:
            steps.append(_LinearLayer(layer) if _is_linear(layer) else stock.copy(layer, strict))
    # From the end, so that a layer which has been folded no longer stands in the way.
    for i in reversed(range(len(steps))):
        if folds and _fold(steps[i], steps[i - 1] if i else None, steps[i + 1 :]):
            del steps[i]
    for step in steps:
        if isinstance(step, Fitted):
            x = step.as_operations(x)
            continue
        if isinstance(step, _LinearLayer):
            step = step.built(x, strict)
        elif isinstance(step, BatchNorm | Dropout):
            step = stock.copy(step, strict)
        x = step(x)
    # Columns, layers and operations were each named without regard to the others.
    names = set()
    for operation in sorted(
        operations_behind(x), key=lambda o: not isinstance(o, layers.InputLayer)
    ):
        while operation.name in names:
            operation.name += "_"
        names.add(operation.name)
    return keras.Model(inputs, x, name=EXPORTED_MODEL_NAME)


def _fold(layer: Any, previous: Any, following: list[Any]) -> bool:
    """Folds the layer into a neighbour if it can, and returns whether it is no longer needed."""
    if isinstance(layer, Dropout):
        receiver = next((x for x in following if not _lets_a_factor_through(x)), None)
        p = 1.0 if layer.inverted else layer.keep_prob
        if isinstance(receiver, _LinearLayer):
            receiver.kernel = p * receiver.kernel
        elif type(receiver) in _RECURRENT:
            receiver.cell.kernel.assign(p * receiver.cell.kernel.numpy())  # type: ignore[union-attr]
        else:
            return p == 1
        return True
    if not isinstance(layer, BatchNorm) or layer.axis not in (-1, layer.input_spec.ndim - 1):
        return False
    if isinstance(previous, _LinearLayer) and previous.layer.activation is keras.activations.linear:
        previous.absorb_on_output(*_affine(layer))
        return True
    if following and isinstance(following[0], _LinearLayer) and following[0].kernel.ndim == 2:
        following[0].absorb_on_input(*_affine(layer))
        return True
    return False
