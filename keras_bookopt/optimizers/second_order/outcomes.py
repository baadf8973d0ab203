"""Why a second-order optimizer has stopped."""

import enum

from keras import ops

from ...backend import Tensor
from ...objective import Point
from .numerics import limits


class Reason(enum.IntEnum):
    RUNNING = 0
    ZERO_GRADIENT = 1
    PRECISION = 2
    TOLERANCE = 3
    TARGET = 4
    NO_DESCENT = 5
    NOT_FINITE = 6
    UNBOUNDED = 7


EXPLANATIONS = {
    Reason.ZERO_GRADIENT: ("converged", "the gradient is zero."),
    Reason.PRECISION: (
        "converged",
        "the gradient is negligible, and {dtype} can't resolve a lower loss.",
    ),
    Reason.TOLERANCE: ("converged", "the gradient is within `gradient_tolerance`."),
    Reason.TARGET: ("converged", "the loss has reached `target_loss`."),
    Reason.NO_DESCENT: (
        "stalled",
        "no step lowers the loss, even after a restart, though the gradient is not small. The "
        "loss may have a kink or an edge here, as with ReLU, or need more precision than {dtype}.",
    ),
    Reason.NOT_FINITE: (
        "diverged",
        "the loss or its gradient is not finite at the current weights, which are untouched. "
        "Check the data and the starting point.",
    ),
    Reason.UNBOUNDED: ("diverged", "the loss or the weights grew without bound."),
}


def is_unbounded(point: Point) -> Tensor:
    huge = float(limits(point.f).max) ** 0.45
    return (point.f < -huge) | (ops.max(ops.abs(point.w)) > huge)


def is_stationary(point: Point, recent_gradient: Tensor) -> Tensor:
    """Whether the gradient is negligible, by any of three tests that no scaling of the loss fools.

    The point is in the driver's units, in which the first gradient was about 1. That alone
    is no yardstick after a very steep start, hence `recent_gradient`.
    """
    eps = float(limits(point.f).eps)
    # What the loss would change by if each weight changed by its own size.
    sensitivity = ops.sum(ops.abs(point.g * point.w))
    fallen = ops.max(ops.abs(point.g)) <= ops.minimum(recent_gradient / 100, eps**0.5)
    flat = ops.sum(ops.abs(point.g) * (ops.abs(point.w) + eps**0.25)) <= eps ** (1 / 3) * ops.abs(
        point.f
    )
    lost_in_rounding = ops.abs(point.f) <= eps**0.75 * sensitivity
    return fallen | flat | lost_in_rounding
