"""Small helpers on flat vectors."""

from typing import Any

import keras
import numpy as np
from keras import ops

from ...backend import Tensor
from ...objective import Point
from ...support import hashes


def dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b)


def norm(a: Tensor) -> Tensor:
    return ops.sqrt(dot(a, a))


def all_finite(*values: Tensor) -> Tensor:
    """Returns whether no entry is NaN or infinite. Zero times either of those is NaN."""
    total = sum(ops.sum(value * 0) for value in values)
    return ops.equal(total, 0)


def any_nonzero(vector: Tensor) -> Tensor:
    return ops.any(ops.not_equal(vector, 0))


def finfo(like: Tensor) -> Any:
    """Returns the limits of the tensor's dtype, such as `eps`, `tiny` and `max`."""
    return np.finfo(keras.backend.standardize_dtype(like.dtype))


def constant(value: float, like: Tensor) -> Tensor:
    return ops.convert_to_tensor(value, like.dtype)


def select(condition: Tensor, a: Any, b: Any) -> Any:
    """Returns `a` where the condition holds and `b` elsewhere, without a branch.

    Both may be tuples of tensors. One may be a number, which takes the other's dtype.
    """
    if isinstance(a, tuple | list):
        return keras.tree.map_structure(lambda x, y: select(condition, x, y), a, b)
    a = a if ops.is_tensor(a) else constant(a, b)
    return ops.where(condition, a, b if ops.is_tensor(b) else constant(b, a))


def pseudorandom_like(vector: Tensor) -> Tensor:
    """Returns a fixed vector with no pattern, to start a search for an eigenvector."""
    words = hashes.mix(ops.cast(ops.arange(1, vector.shape[0] + 1, dtype="int32"), "uint32"))
    return ops.cast(words, vector.dtype) / 2.0**32 - 0.5


def loss_change(before: Point, after: Point) -> Tensor:
    """Returns how much the loss rose between two points, or infinity if `after` is not finite.

    Where the two losses differ only by rounding, the change is integrated from the gradients
    instead, by the trapezoid rule, which is exact for a quadratic. That doubles the number of
    digits to which a minimum can be found.
    """
    change = after.f - before.f
    integrated = dot(before.g + after.g, after.w - before.w) / 2
    rounding = ops.abs(before.f) * float(8 * finfo(change).eps)
    is_rounding = (ops.abs(change) <= rounding) & (ops.abs(integrated) <= rounding)
    change = select(is_rounding, integrated, change)
    return select(all_finite(change, integrated), change, float("inf"))
