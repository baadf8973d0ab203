"""Initial weights that depend on the data (section 8.4)."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import activations, layers, ops

from ..backend import Tensor
from ..compat.layers import all_layers

_LINEAR_MAPS = (
    layers.Dense,
    layers.EinsumDense,
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.Conv3DTranspose,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
)


def initialize_unit_variance(model: keras.Model, x: Any) -> None:
    """Rescales each dense or convolutional layer so that its pre-activations have variance 1.

    The layers are taken from first to last on the one batch `x`, in inference mode (Mishkin and
    Matas, 2016). Frozen layers, and layers whose output is constant on `x`, are left alone.

    Args:
        model: The model, whose kernels and biases are scaled in place.
        x: One batch of training inputs. A few hundred rows are enough.

    Example:
        >>> hidden = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)])
        >>> bookopt.initialize_unit_variance(hidden, x)
        >>> round(float(np.var(np.asarray(hidden(x)))), 3)
        1.0
    """
    x = keras.tree.map_structure(ops.convert_to_tensor, x)
    model(x, training=False)
    linear_maps = [layer for layer in all_layers(model) if isinstance(layer, _LINEAR_MAPS)]
    own_activations = {layer: layer.activation for layer in linear_maps if layer.trainable}
    scales: dict[keras.Layer, float] = {}

    def rescaling_activation(layer: keras.Layer) -> Callable[[Tensor], Tensor]:
        """Measures and rescales a pre-activation, so that later layers see the final values."""

        def activation(z: Tensor) -> Tensor:
            if layer not in scales:
                std = float(np.asarray(z, np.float64).std())
                if not np.isfinite(std):
                    raise ValueError(f"The output of '{layer.name}' is not finite. Check `x`.")
                scales[layer] = 1 / std if std > 0 else 1.0
            z = z * scales[layer]
            return z if own_activations[layer] is None else own_activations[layer](z)

        return activation

    try:
        for layer in own_activations:
            layer.activation = rescaling_activation(layer)
        model(x, training=False)
    finally:
        for layer, original in own_activations.items():
            layer.activation = original
    for layer, scale in scales.items():
        for weight in layer.trainable_weights:
            weight.assign(weight * scale)


def initialize_output_bias(layer: keras.Layer, y: Any, activation: Any = None) -> None:
    """Sets an output layer's bias so that the bias alone predicts the average of `y`.

    That is the log class frequencies under a softmax, the log odds under a sigmoid, and the
    mean under no activation. Half a count is added to each class, to keep the logs finite.

    Args:
        layer: The built output layer, such as `model.layers[-1]`.
        y: The targets; for a softmax, either class numbers or one-hot rows.
        activation: What follows the layer, if not its own activation: "softmax" or "sigmoid"
            for a layer that outputs logits.

    Example:
        >>> bookopt.initialize_output_bias(model.layers[-1], y)
        >>> np.allclose(model.layers[-1].bias.numpy(), y.mean(), atol=1e-5)
        True
    """
    bias = getattr(layer, "bias", None)
    if bias is None:
        raise ValueError(f"'{layer.name}' has no bias. Pass a built layer with use_bias=True.")
    units, y = bias.shape[-1], np.asarray(y, np.float64)
    link = activations.get(activation or layer.activation)
    if link is activations.softmax and (y.ndim == 1 or y.shape[-1] != units):
        if not np.isin(y, np.arange(units)).all():
            raise ValueError(f"The class numbers in `y` must run from 0 to {units - 1}.")
        totals, rows = np.bincount(y.astype(int).ravel(), minlength=units).astype(float), y.size
    elif (y.shape[-1] == units or units == 1) and np.isfinite(y).all():
        totals, rows = y.reshape(-1, units).sum(axis=0), y.size // units
    else:
        raise ValueError(f"`y` must be finite with {units} columns, but has shape {y.shape}.")
    if link is activations.softmax:
        bias.assign(np.log((totals + 0.5) / (rows + 0.5 * units)))
    elif link is activations.sigmoid:
        bias.assign(np.log((totals + 0.5) / (rows - totals + 0.5)))
    elif link is activations.linear:
        bias.assign(totals / rows)
    else:
        raise ValueError(
            f"'{layer.name}' must end in a softmax, a sigmoid or no activation, "
            f"not {link.__name__}."
        )
