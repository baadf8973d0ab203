"""Measures the scale of each weight, for a run that is about to stop.

Weights in different units have gradients in different units, so one entry can dwarf another that
matters as much. A weight's own size is no guide if it is near zero. How its gradient responds to a
small nudge of all the weights is one, and it costs a single evaluation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from ...backend import Tensor
from ...objective import Point
from .numerics import finfo, pseudorandom_like, select


class Scales(NamedTuple):
    """What a nudge has shown.

    Attributes:
        loss: Roughly how far the loss would curve up if each weight changed by its own size.
        weights: For each weight, the change in it alone that would do as much.
    """

    loss: Tensor
    weights: Tensor


def _relative_nudge(w: Tensor) -> float:
    return float(finfo(w).eps) ** 0.5


def _nudged(w: Tensor) -> Tensor:
    """Returns the weights, each changed in the second half of its digits."""
    return w + w * _relative_nudge(w) * pseudorandom_like(w)


def evaluate_start(
    evaluate: Callable[[Tensor], Point],
    w: Tensor,
    cached: tuple[Tensor, Tensor],
    reused: Tensor,
    measures: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss and the gradient at `w`, and the gradient at the nudged weights.

    The first two are `cached` if `reused`, and the third is evaluated only if `measures`. One loop
    makes both evaluations, so that the loss is compiled once for the two.
    """

    def evaluate_next(needs_start: Tensor, needs_nudge: Tensor, *found: Tensor) -> tuple[Any, ...]:
        point = evaluate(select(needs_start, w, _nudged(w)))
        f, g = select(needs_start, (point.f, point.g), found[:2])
        return ops.zeros_like(needs_start), needs_start & needs_nudge, f, g, point.g

    _, _, f, g, nudged_g = ops.while_loop(
        lambda needs_start, needs_nudge, *_: needs_start | needs_nudge,
        evaluate_next,
        (~reused, measures, *cached, cached[1]),
    )
    return f, g, nudged_g


def measure_scales(w: Tensor, gradient_change: Tensor) -> Scales:
    """Returns the scales, given how the gradient changed when `w` was nudged.

    For a step `s` that changes the gradient by `y`, the Hessian's diagonal is estimated by
    `y**2 / s'y`, as in the update of BFGS. A weight's scale goes as its inverse square root.
    """
    response = ops.abs(gradient_change) / _relative_nudge(w)
    loss = ops.sum(ops.abs(w) * response)
    weights = loss / response
    # The limit also serves for a weight whose gradient did not respond, or was not finite.
    limit = ops.maximum(ops.max(ops.abs(w)), 1)
    return Scales(loss, select((weights > 0) & (weights < limit), weights, limit))
