"""The base of the methods that search along a direction."""

from typing import Any, ClassVar

from keras import ops

from ...backend import Tensor
from ...support import checks
from .controls import WolfeSearch
from .driver import FAILURES_TO_MEASURE_SCALES, SecondOrderOptimizer, StepContext
from .numerics import all_finite, norm, select


def initial_inverse_hessian(context: StepContext) -> Tensor:
    """Returns a diagonal estimate for when no curvature is known. It gives a step of length 1.

    At first it is a multiple of the identity. If that step fails the weights may be badly scaled,
    so the next restart measures each weight's change against its own size. That can't move a weight
    near zero, so the last restart uses the scales that the driver has measured.
    """
    w, g = context.start.w, context.start.g
    weight_sizes = ops.abs(w) + select(ops.equal(w, 0), 1e-6 * ops.mean(ops.abs(w)), 0.0)
    rescales = ops.equal(context.failures, 1) & (norm(weight_sizes * g) > 0)
    scales = select(rescales, weight_sizes, 1.0)
    scales = select(context.failures >= FAILURES_TO_MEASURE_SCALES, context.scales.weights, scales)
    # Huge weights need a longer step, or rounding would lose it.
    length = ops.maximum(1e-8 * norm(w / scales), 1)
    diagonal = scales * scales * length / norm(scales * g)
    return select(all_finite(diagonal), diagonal, 1.0)


def steepest_descent(context: StepContext) -> Tensor:
    """Returns the step with which every method starts, and restarts after a failure."""
    return -initial_inverse_hessian(context) * context.start.g


class LineSearchOptimizer(SecondOrderOptimizer):
    """Pairs a subclass's `direction` with a line search for the strong Wolfe conditions.

    Args:
        c1: The share of the decrease predicted by the slope that a step must deliver.
        c2: The share of the slope that may remain after a step. Smaller is a more exact search.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.
    """

    settings: ClassVar[tuple[str, ...]] = ("c1", "c2")

    def __init__(
        self,
        *,
        c1: float = 1e-4,
        c2: float = 0.9,
        gradient_tolerance: float | None = None,
        target_loss: float | None = None,
        chunk_size: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gradient_tolerance=gradient_tolerance,
            target_loss=target_loss,
            chunk_size=chunk_size,
            name=name,
            **kwargs,
        )
        self.c1 = checks.number("c1", c1, above=0, below=1)
        self.c2 = checks.number(
            "c2", c2, above=self.c1, below=1, hint="The Wolfe conditions need 0 < c1 < c2 < 1."
        )

    def direction(self, context: StepContext) -> Tensor:
        """Returns a flat vector that leads downhill. The search tries it at full length first."""
        raise NotImplementedError

    def step_control(self, context: StepContext) -> WolfeSearch:
        return WolfeSearch(context.start, self.direction(context), self.c1, self.c2)
