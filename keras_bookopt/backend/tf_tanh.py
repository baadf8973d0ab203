"""Differentiates `tanh` as `1 - y * y` in float64 too, as JAX and PyTorch do.

TensorFlow 2.22 goes through `exp(-2 |x|)` there. That adds half to the cost of a small network's
step, and makes the third derivative 0 at 0, where it is -2.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from .types import Tensor

_stock, _lock, _users = tf.math.tanh, threading.Lock(), 0


def _tanh(x: Any, name: str | None = None) -> Tensor:
    return tf.raw_ops.Tanh(x=x, name=name) if isinstance(x, tf.Tensor) else _stock(x, name)


def _count(change: int) -> None:
    global _users
    with _lock:
        _users += change
        tf.tanh = tf.math.tanh = tf.nn.tanh = _tanh if _users else _stock


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Stands in for TensorFlow's function, for as long as any thread is inside."""
    _count(1)
    try:
        yield
    finally:
        _count(-1)
