"""Newton's method without the matrix."""

from typing import Any, NamedTuple

import keras
from keras import ops

from ...backend import Tensor
from ...support import checks
from .driver import StepContext
from .line_search import LineSearchOptimizer, steepest_descent
from .numerics import dot, norm, pseudorandom_like, select


class _CGState(NamedTuple):
    """The state of linear conjugate gradients."""

    solution: Tensor
    residual: Tensor
    direction: Tensor
    steps: Tensor
    curvature_is_positive: Tensor


@keras.saving.register_keras_serializable("keras_bookopt")
class NewtonCG(LineSearchOptimizer):
    """Solves `(H + damping * I) d = -g` roughly, by conjugate gradients on Hessian products.

    The solve gets more exact as the gradient falls, and ends at negative curvature (Nocedal and
    Wright, algorithm 7.1). At a saddle or a maximum it looks for such curvature and follows it.

    Args:
        damping: Added to the Hessian's diagonal.
        max_cg_steps: The most Hessian products in one step.
        c1: The share of the decrease predicted by the slope that a step must deliver.
        c2: The share of the slope that may remain after a step. Smaller is a more exact search.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> optimizer = bookopt.optimizers.NewtonCG(max_cg_steps=20)
        >>> model.compile(optimizer, "mse")  # Train it with `bookopt.fit`.
    """

    settings = ("damping", "max_cg_steps", "c1", "c2")

    def __init__(
        self,
        *,
        damping: float = 0.0,
        max_cg_steps: int = 100,
        c1: float = 1e-4,
        c2: float = 0.9,
        gradient_tolerance: float | None = None,
        target_loss: float | None = None,
        chunk_size: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            c1=c1,
            c2=c2,
            gradient_tolerance=gradient_tolerance,
            target_loss=target_loss,
            chunk_size=chunk_size,
            name=name,
            **kwargs,
        )
        self.damping = checks.number("damping", damping, at_least=0)
        self.max_cg_steps = checks.integer("max_cg_steps", max_cg_steps)

    def direction(self, context: StepContext) -> Tensor:
        g = context.start.g
        gradient_norm = norm(g)
        # With no gradient to start from, any right-hand side will show up negative curvature.
        is_stuck = (context.failures > 0) | ops.equal(gradient_norm, 0)
        right_side = select(is_stuck, pseudorandom_like(g), -g / gradient_norm)
        tolerance = select(is_stuck, 1e-6, ops.minimum(ops.sqrt(gradient_norm), 0.5) * 0.1)
        end = self._solve(context, right_side, tolerance)

        downhill = select(dot(g, end.direction) > 0, -end.direction, end.direction)
        negative_curvature = downhill / norm(end.direction)
        fallback = select(end.curvature_is_positive, steepest_descent(context), negative_curvature)
        has_no_solution = is_stuck | (~end.curvature_is_positive & ops.equal(end.steps, 1))
        return select(has_no_solution, fallback, gradient_norm * end.solution)

    def _solve(self, context: StepContext, right_side: Tensor, tolerance: Tensor) -> _CGState:
        """Runs conjugate gradients until the residual is small or the curvature is not positive."""

        def is_unfinished(state: _CGState) -> Tensor:
            return (
                state.curvature_is_positive
                & (norm(state.residual) > tolerance)
                & (state.steps < self.max_cg_steps)
            )

        def advance(state: _CGState) -> tuple[_CGState]:
            p, r = state.direction, state.residual
            product = context.objective.hessian_product(context.start.w, p) + self.damping * p
            product = product / context.loss_unit
            curvature = dot(p, product)
            is_positive = curvature > 0
            length = select(is_positive, dot(r, r) / curvature, 0.0)
            new_r = r - length * product
            new_p = select(is_positive, new_r + dot(new_r, new_r) / dot(r, r) * p, p)
            solution = state.solution + length * p
            return (_CGState(solution, new_r, new_p, state.steps + 1, is_positive),)

        initial = _CGState(
            solution=ops.zeros_like(right_side),
            residual=right_side,
            direction=right_side,
            steps=ops.zeros((), "int32"),
            curvature_is_positive=ops.convert_to_tensor(True),
        )
        (end,) = ops.while_loop(is_unfinished, advance, (initial,))
        return end
