"""What `keras.ops` can't express. Only this folder imports a tensor framework.

`tensors` serves the optimizers and layers on any backend. `compiler()` serves `fit`.
"""

from typing import TYPE_CHECKING, Any

import keras

from .types import Rows, Tensor

if TYPE_CHECKING or keras.config.backend() == "tensorflow":
    from . import tf_ops as tensors
else:
    from . import plain_ops as tensors

__all__ = ["Rows", "Tensor", "compiler", "tensors"]


def compiler() -> Any:
    """The module that compiles loops for the current backend."""
    if keras.config.backend() != "tensorflow":
        raise NotImplementedError(
            f"keras_bookopt can't compile a training loop on {keras.config.backend()}. Set "
            "KERAS_BACKEND=tensorflow, or use its optimizers and layers in `model.fit`."
        )
    from . import tf_loop

    return tf_loop
