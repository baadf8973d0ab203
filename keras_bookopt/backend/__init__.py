"""What `keras.ops` can't express. Only this folder imports a tensor framework.

`tensors` serves the first-order optimizers and the layers on any backend. `compiler()` serves
`fit`, and `calculus()` the second-order optimizers, on TensorFlow and JAX.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

import keras

from . import xla_flags
from .types import Rows, Tensor

if TYPE_CHECKING or keras.config.backend() == "tensorflow":
    from . import tf_ops as tensors

    xla_flags.stop_unrolling()
else:
    from . import plain_ops as tensors

__all__ = ["Rows", "Tensor", "calculus", "compiler", "tensors"]


@functools.cache
def _module(name: str) -> Any:
    prefix = {"tensorflow": "tf", "jax": "jax"}.get(keras.config.backend())
    if prefix is None:
        raise NotImplementedError(
            f"On {keras.config.backend()}, keras_bookopt offers only its first-order optimizers "
            "and layers, in `model.fit`. Set KERAS_BACKEND to tensorflow or jax for the rest."
        )
    return importlib.import_module(f"{__name__}.{prefix}_{name}")


def compiler() -> Any:
    """The module that compiles loops for the current backend."""
    return _module("runtime")


def calculus() -> Any:
    """The module that differentiates and factorises for the current backend."""
    return _module("calculus")
