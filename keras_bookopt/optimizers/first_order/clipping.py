"""Gradient clipping (section 8.2.4), exact in float64 and safe from overflow."""

import functools

from keras import ops

from ...backend import Tensor


def by_value(gradients: list[Tensor], limit: float) -> list[Tensor]:
    bounds = [ops.convert_to_tensor(limit, g.dtype) for g in gradients]
    return [ops.clip(g, -bound, bound) for g, bound in zip(gradients, bounds, strict=True)]


def by_norm(gradients: list[Tensor], limit: float, dtype: str) -> list[Tensor]:
    """Scales the gradients together so that their joint norm is at most `limit`."""
    # At a cliff the squares can overflow while the gradient is still finite. So the norm is
    # taken of the gradients divided by their largest entry, if that is above 1.
    largest = functools.reduce(
        ops.maximum,
        [ops.cast(ops.max(ops.abs(g), initial=0), dtype) for g in gradients],
        ops.ones((), dtype),
    )
    norm = ops.sqrt(sum(ops.sum(ops.square(ops.cast(g, dtype) / largest)) for g in gradients))
    scale = ops.minimum(limit / norm / largest, ops.ones((), dtype))
    return [g * ops.cast(scale, g.dtype) for g in gradients]
