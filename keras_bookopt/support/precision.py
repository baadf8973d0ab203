"""The floating-point precision of the call at hand.

Keras's `floatx` is one setting for the whole process. A recipe's precision is kept here instead,
for its own thread, and given to Keras's classes as their `dtype`.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import keras

_floatx: contextvars.ContextVar[str | None] = contextvars.ContextVar("floatx", default=None)


def floatx() -> str:
    """Returns the dtype for inputs, losses and metrics: the open scope's, or else Keras's."""
    return _floatx.get() or keras.config.floatx()


@contextlib.contextmanager
def scope(policy: str) -> Iterator[None]:
    """Sets the dtype policy of the layers that this thread makes, and `floatx()` to match it."""
    earlier = keras.config.dtype_policy()
    token = _floatx.set("float64" if policy == "float64" else "float32")
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(earlier)
        _floatx.reset(token)
