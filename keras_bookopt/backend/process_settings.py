"""The only code that changes settings which exist once for the whole process.

`docs/process.md` lists them for users. Two more are set through `backend.devices`, because each
backend has its own: the number of threads, and JAX's 64-bit mode.
"""

import contextlib
import random
import threading
from collections.abc import Iterator

import keras

from ..support import precision
from . import devices

_python_random_lock = threading.RLock()
_floatx_lock = threading.RLock()


def use_float64() -> None:
    """Makes all the layers, inputs, losses, metrics and data that follow float64.

    Keras has two settings for precision, and either alone leaves some parts in float32. This sets
    both, and on JAX turns on 64-bit mode. Call it before building or loading a model.

    Example:
        >>> bookopt.use_float64()
        >>> keras.layers.Dense(1).dtype
        'float64'
    """
    devices.enable_float64()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


@contextlib.contextmanager
def recipe_precision(policy: str, runs_user_code: bool = False) -> Iterator[None]:
    """Applies a recipe's `dtype` to this thread.

    Args:
        policy: A dtype policy, such as "float64" or "mixed_bfloat16".
        runs_user_code: Whether the recipe names Python functions. Those may rely on Keras's
            `floatx`, so it is set for them. Such recipes then run one at a time.
    """
    if policy == "float64":
        devices.enable_float64()
    with precision.scope(policy), contextlib.ExitStack() as stack:
        if runs_user_code:
            stack.enter_context(_floatx_lock)
            stack.callback(keras.config.set_floatx, keras.config.floatx())
            keras.config.set_floatx(precision.floatx())
        yield


@contextlib.contextmanager
def seeded_python_random(seed: int) -> Iterator[None]:
    """Seeds Python's `random` for a moment, since Keras draws all its default seeds from it."""
    with _python_random_lock:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


def draw_seed() -> int:
    """Returns a seed for a caller who gave none. `keras.utils.set_random_seed` fixes it."""
    with _python_random_lock:
        return random.getrandbits(31)
