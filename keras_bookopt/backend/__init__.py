"""What `keras.ops` can't express. Only this folder and `compat` import a tensor framework.

Each name below is a module of the backend in use. `protocol.py` says what it offers.
"""

from typing import TYPE_CHECKING, Any

import keras

from . import protocol
from .types import SparseRows, Tensor

__all__ = ["SparseRows", "Tensor", "batches", "calculus", "compiler", "devices", "tensors"]

tensors: protocol.Tensors
calculus: protocol.Calculus
batches: protocol.Batches
compiler: protocol.Compiler
devices: protocol.Devices


class _Unavailable:
    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(
            f"On {keras.config.backend()}, keras_bookopt offers only its first-order optimizers "
            "and layers, in `model.fit`. Set KERAS_BACKEND to tensorflow or jax for the rest."
        )


if keras.config.backend() == "tensorflow":
    from .tensorflow import batches as tf_batches
    from .tensorflow import calculus as tf_calculus
    from .tensorflow import compiler as tf_compiler
    from .tensorflow import devices as tf_devices
    from .tensorflow import tensors as tf_tensors

    tensors, calculus, batches = tf_tensors, tf_calculus, tf_batches
    compiler, devices = tf_compiler, tf_devices
else:
    from . import portable_tensors

    tensors = portable_tensors
    if TYPE_CHECKING or keras.config.backend() == "jax":
        from .jax import batches as jax_batches
        from .jax import calculus as jax_calculus
        from .jax import compiler as jax_compiler
        from .jax import devices as jax_devices

        calculus, batches, compiler, devices = jax_calculus, jax_batches, jax_compiler, jax_devices
    else:
        calculus = batches = compiler = devices = _Unavailable()
