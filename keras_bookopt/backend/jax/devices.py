"""`protocol.Devices` on JAX, where the library uses one device."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from ...support import memory
from ...support.errors import InputError
from ..types import Strategy


def create_strategy(kind: str, **arguments: Any) -> Strategy:
    raise InputError("`distribute` needs KERAS_BACKEND=tensorflow.")


def strategy_holding(variables: Sequence[keras.Variable]) -> Strategy:
    if keras.distribution.distribution() is not None:
        raise ValueError("On JAX, keras_bookopt uses one device. Unset `keras.distribution`.")
    return None


def strategy_of(model: keras.Model) -> Strategy:
    return strategy_holding(model.trainable_weights)


def scope(strategy: Strategy) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def translate_worker_errors(strategy: Strategy) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def replicas(strategy: Strategy) -> int:
    return 1


def workers(strategy: Strategy) -> int:
    return 1


def is_chief(strategy: Strategy) -> bool:
    return True


def from_chief(strategy: Strategy, content: bytes) -> bytes:
    return content


def is_out_of_memory(error: BaseException) -> bool:
    from_jax = (
        isinstance(error, jax.errors.JaxRuntimeError) and "out of memory" in str(error).lower()
    )
    return from_jax or isinstance(error, MemoryError)


def read(handle: keras.Variable) -> np.ndarray:
    return np.asarray(handle.value)


def write(handle: keras.Variable, value: Any) -> None:
    handle.assign(value)


def on_cpu() -> contextlib.AbstractContextManager[Any]:
    return jax.default_device(jax.devices("cpu")[0])


def accelerators() -> list[str]:
    return [device.device_kind for device in jax.devices() if device.platform != "cpu"]


def versions() -> dict[str, str]:
    return {"jax": jax.__version__}


def threads() -> int:
    return memory.cores()


def set_threads(count: int) -> None:
    raise InputError("`threads` needs KERAS_BACKEND=tensorflow.")


def enable_float64() -> None:
    # Older versions of Keras have no such mode, and round to 32 bits on JAX.
    if not hasattr(keras.config, "set_x64_mode"):
        raise ValueError("On JAX, float64 needs a newer Keras: pip install --upgrade keras.")
    if keras.config.x64_mode() != "explicit_x64":
        keras.config.set_x64_mode("explicit_x64")
    jax.config.update("jax_enable_x64", True)
