"""What `keras.ops` can't express. Only this folder imports a tensor framework.

`tensors` serves the first-order optimizers and the layers on any backend. `compiler()` serves
`fit`, and `calculus()` the second-order optimizers.
"""

from typing import TYPE_CHECKING, Any

import keras

from .types import Rows, Tensor

if TYPE_CHECKING or keras.config.backend() == "tensorflow":
    from . import tf_ops as tensors
else:
    from . import plain_ops as tensors

__all__ = ["Rows", "Tensor", "calculus", "compiler", "tensors"]


def _require_tensorflow() -> None:
    if keras.config.backend() != "tensorflow":
        raise NotImplementedError(
            f"On {keras.config.backend()}, keras_bookopt offers only its first-order optimizers "
            "and layers, in `model.fit`. Set KERAS_BACKEND=tensorflow for the rest."
        )


def compiler() -> Any:
    """The module that compiles loops for the current backend."""
    _require_tensorflow()
    from . import tf_loop

    return tf_loop


def calculus() -> Any:
    """The module that differentiates and factorises for the current backend."""
    _require_tensorflow()
    from . import tf_calculus

    return tf_calculus
