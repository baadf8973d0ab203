"""Keras has two global settings for precision, and either alone leaks float32."""

import contextlib
from collections.abc import Iterator

import keras

from . import backend, keras_internals


def _use(policy: str) -> None:
    if policy == "float64":
        backend.compiler().use_64_bits()
    keras.config.set_floatx("float64" if policy == "float64" else "float32")
    keras.config.set_dtype_policy(policy)


def use_float64() -> None:
    """Makes the layers, inputs, losses, metrics and data that follow all float64.

    Call it before building or loading a model.
    """
    _use("float64")


@contextlib.contextmanager
def precision(policy: str) -> Iterator[None]:
    floatx, previous = keras.config.floatx(), keras.config.dtype_policy()
    _use(policy)
    try:
        yield
    finally:
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(previous)


def refuse_leaks(model: keras.Model) -> None:
    """A line search compares losses, so it stalls at the narrowest precision on the way."""
    layers = [x for x in keras_internals.all_layers(model) if not isinstance(x, keras.Model)]
    parts = {f"the layer '{layer.name}'": layer.compute_dtype for layer in layers}
    parts |= {f"the input '{i.name}'": i.dtype for i in getattr(model, "inputs", None) or []}
    for part, dtype in parts.items():
        if dtype in ("float16", "bfloat16"):
            raise ValueError(
                f"Second-order optimizers need float32 or float64, but {part} computes in {dtype}."
            )
    parts |= {"the loss": keras_internals.loss_dtype(model), "floatx": keras.config.floatx()}
    if any(weight.dtype == "float64" for weight in model.trainable_weights):
        for part in (part for part, dtype in parts.items() if dtype == "float32"):
            raise ValueError(
                f"The weights are float64 but {part} is float32, which would end progress early. "
                "Call `keras_bookopt.use_float64()` before building or loading the model."
            )
