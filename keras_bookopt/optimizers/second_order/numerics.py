"""Small helpers on flat vectors."""

from typing import Any

import keras
import numpy as np
from keras import ops

from ...backend import Tensor
from ...support import hashes


def dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b)


def norm(a: Tensor) -> Tensor:
    return ops.sqrt(dot(a, a))


def finite(*values: Tensor) -> Tensor:
    total = sum(ops.sum(value * 0) for value in values)
    return ops.equal(total, 0)


def limits(like: Tensor) -> Any:
    return np.finfo(keras.backend.standardize_dtype(like.dtype))


def constant(value: float, like: Tensor) -> Tensor:
    return ops.convert_to_tensor(value, like.dtype)


def choose(condition: Tensor, a: Any, b: Any) -> Any:
    """`ops.where` over equal nests, or between a tensor and a number that takes its dtype."""
    if isinstance(a, tuple | list):
        return keras.tree.map_structure(lambda x, y: choose(condition, x, y), a, b)
    a = a if ops.is_tensor(a) else constant(a, b)
    return ops.where(condition, a, b if ops.is_tensor(b) else constant(b, a))


def arbitrary(like: Tensor) -> Tensor:
    """A fixed vector with no pattern, to start a search for an eigenvector."""
    words = hashes.mix(ops.cast(ops.arange(1, like.shape[0] + 1, dtype="int32"), "uint32"))
    return ops.cast(words, like.dtype) / 2**32 - 0.5


def change(before: Any, after: Any) -> Tensor:
    """How much the loss rose between two points; infinity if `after` is not finite.

    Where the two losses differ only by rounding, the gradients still tell: the trapezoid rule
    is exact for a quadratic. That doubles the digits to which a minimum can be found.
    """
    rise = after.f - before.f
    by_gradients = dot(before.g + after.g, after.w - before.w) / 2
    rounding = ops.abs(before.f) * float(8 * limits(rise).eps)
    rise = choose(
        (ops.abs(rise) <= rounding) & (ops.abs(by_gradients) <= rounding), by_gradients, rise
    )
    return choose(finite(rise, by_gradients), rise, float("inf"))
