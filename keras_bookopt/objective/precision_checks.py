"""Refuses models in which one narrow dtype would stall a second-order optimizer."""

import keras

from ..compat.layers import all_layers
from ..compat.models import loss_dtype
from ..support import precision


def refuse_mixed_precision(model: keras.Model) -> None:
    """A line search compares losses, so it stalls at the narrowest precision on the way."""
    layers = [layer for layer in all_layers(model) if not isinstance(layer, keras.Model)]
    parts = {f"the layer '{layer.name}'": layer.compute_dtype for layer in layers}
    parts |= {f"the input '{x.name}'": x.dtype for x in getattr(model, "inputs", None) or []}
    for part, dtype in parts.items():
        if dtype in ("float16", "bfloat16"):
            raise ValueError(
                f"Second-order optimizers need float32 or float64, but {part} computes in {dtype}."
            )
    parts |= {"the loss": loss_dtype(model), "floatx": precision.floatx()}
    narrow = [part for part, dtype in parts.items() if dtype == "float32"]
    if narrow and any(weight.dtype == "float64" for weight in model.trainable_weights):
        raise ValueError(
            f"The weights are float64 but {narrow[0]} is float32, which would end progress early. "
            "Call `keras_bookopt.use_float64()` before building or loading the model."
        )
