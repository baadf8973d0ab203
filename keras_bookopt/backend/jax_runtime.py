"""What `backend.compiler()` offers on JAX, which is one device. `tf_runtime` explains each."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from ..errors import InputError
from . import jax_data as data
from .jax_loop import Loop, as_keras_step, call_keras_step
from .types import Repetition
from .types import cores as threads

__all__ = ["as_keras_step", "call_keras_step", "data", "threads"]

_NEED_TENSORFLOW = {
    "strategies": "`distribute`",
    "streams": "A stream in a recipe",
    "use_threads": "`threads`",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TENSORFLOW:
        raise AttributeError(name)
    raise InputError(f"{_NEED_TENSORFLOW[name]} needs KERAS_BACKEND=tensorflow.")


def strategy_of(model: keras.Model) -> None:
    if keras.distribution.distribution() is not None:
        raise ValueError("On JAX, keras_bookopt uses one device. Unset `keras.distribution`.")


def scope(strategy: None) -> Any:
    return contextlib.nullcontext()


def replicas(strategy: None) -> int:
    return 1


workers, noticing_losses = replicas, scope


def is_chief(strategy: None) -> bool:
    return True


def from_chief(strategy: None, content: bytes) -> bytes:
    return content


def loop(model: keras.Model, job: Repetition) -> Loop:
    return Loop(job)


def read(variable: keras.Variable) -> np.ndarray:
    return np.asarray(variable.value)


def write(variable: keras.Variable, value: Any) -> None:
    variable.assign(value)


def use_64_bits() -> None:
    # Older versions of Keras have no such mode, and round to 32 bits on JAX.
    if not hasattr(keras.config, "set_x64_mode"):
        raise ValueError("On JAX, float64 needs a newer Keras: pip install --upgrade keras.")
    with warnings.catch_warnings(action="ignore"):
        keras.config.set_x64_mode("explicit_x64")
    jax.config.update("jax_enable_x64", True)


def on_cpu() -> Any:
    return jax.default_device(jax.devices("cpu")[0])


def versions() -> dict[str, str]:
    return {"jax": jax.__version__}


def accelerators() -> list[str]:
    return [device.device_kind for device in jax.devices() if device.platform != "cpu"]


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function)
