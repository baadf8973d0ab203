"""Why a second-order optimizer has stopped."""

import enum

from keras import ops

from ...backend import Tensor
from ...objective import Point
from .numerics import finfo
from .scales import Scales


class Reason(enum.IntEnum):
    """Saved optimizers hold these numbers, so they must not change."""

    RUNNING = 0
    ZERO_GRADIENT = 1
    PRECISION = 2
    TOLERANCE = 3
    TARGET = 4
    NO_DESCENT = 5
    NOT_FINITE = 6
    UNBOUNDED = 7
    BAD_SCALING = 8


# For each reason, the status of the run and the end of its message.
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
    Reason.BAD_SCALING: (
        "stalled",
        "no step lowers the loss, though it still slopes along some weight. The weights may be "
        "badly scaled: choose units in which each is about 1, and start none of them at 0.",
    ),
    Reason.NOT_FINITE: (
        "diverged",
        "the loss or its gradient is not finite at the current weights, which are untouched. "
        "Check the data and the starting point.",
    ),
    Reason.UNBOUNDED: ("diverged", "the loss or the weights grew without bound."),
}


def is_unbounded(point: Point) -> Tensor:
    """Returns whether the loss or a weight is so large that its square is about to overflow."""
    huge = float(finfo(point.f).max) ** 0.45
    return (point.f < -huge) | (ops.max(ops.abs(point.w)) > huge)


def is_stationary(point: Point, recent_gradient: Tensor) -> Tensor:
    """Returns whether the gradient is negligible, by any of three tests that ignore its scale.

    Args:
        point: With the loss scaled so that the run's first gradient was about 1.
        recent_gradient: The size of the gradients on the way here. After a very steep start,
            being small beside the first gradient means little.
    """
    eps = float(finfo(point.f).eps)
    gradient_has_vanished = ops.max(ops.abs(point.g)) <= ops.minimum(
        recent_gradient / 100, eps**0.5
    )
    # Both sums are what the loss would change by if each weight changed by its own size. In the
    # second, a weight of zero counts as a small one.
    sensitivity = ops.sum(ops.abs(point.g * point.w))
    padded_sensitivity = ops.sum(ops.abs(point.g) * (ops.abs(point.w) + eps**0.25))
    loss_is_flat = padded_sensitivity <= eps ** (1 / 3) * ops.abs(point.f)
    loss_is_rounding_error = ops.abs(point.f) <= eps**0.75 * sensitivity
    return gradient_has_vanished | loss_is_flat | loss_is_rounding_error


def hides_a_slope(point: Point, scales: Scales) -> Tensor:
    """Returns whether an entry of the gradient is large for the scale of its own weight.

    `is_stationary` can miss that, because it compares entries that may be in different units.
    """
    eps = float(finfo(point.f).eps)
    slope = ops.max(ops.abs(point.g) * scales.weights)
    # At a minimum with every weight at zero, the measured scales vanish along with the gradient.
    has_a_scale = ops.max(ops.abs(point.w)) > eps**0.25
    return has_a_scale & (slope > eps ** (1 / 3) * (scales.loss + ops.abs(point.f)))
