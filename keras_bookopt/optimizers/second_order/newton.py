"""Newton's method (section 8.6.1) and its Gauss-Newton form, on damped matrices."""

from typing import Any

import keras
from keras import ops

from ... import backend
from ...backend import Tensor, tensors
from ...objective.base import CurvatureMatrix
from ...support import checks
from .controls import AdaptiveDamping, DampingState, FullStep, StepControl
from .driver import SecondOrderOptimizer, StepContext, StepResult
from .numerics import all_finite, any_nonzero, constant, dot, finfo, norm, pseudorandom_like, select

_INVERSE_ITERATIONS = 20
_MAX_FACTORISATIONS = 60


class DampedSystem:
    """Solves `(B + damping * D) d = -g`, where `B` is the Hessian or the Gauss-Newton matrix.

    Attributes:
        scaling: The diagonal of `D`. It is 1, or `1 / w^2` for a weight larger than 1.
        scaled_diagonal: The diagonal of `B` over that of `D`, which sets the scale of the damping.
    """

    def __init__(self, curvature: CurvatureMatrix, context: StepContext) -> None:
        self._loss_unit = context.loss_unit
        self._dense, self._rows, self._added_diagonal = curvature
        self.scaling = ops.maximum(ops.abs(context.start.w), 1) ** -2
        if self._rows is None:
            diagonal = ops.diagonal(self._dense)
        else:
            diagonal = ops.sum(self._rows**2, axis=0)
        self.scaled_diagonal = (diagonal + self._added_diagonal) / context.loss_unit / self.scaling

    def solve(
        self, damping: Tensor, vector: Tensor, inverse_iterations: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """Returns `inv(B + damping * D) vector`, or NaN if the matrix is not positive definite.

        With `inverse_iterations` and a dense `B`, the second result estimates the direction of
        least curvature. Otherwise it is `vector`, as a placeholder.
        """
        calculus = backend.calculus
        shift = self._added_diagonal + damping * self._loss_unit * self.scaling
        if self._rows is not None:
            return self._solve_by_woodbury(shift, vector) * self._loss_unit, vector
        factor = calculus.cholesky(calculus.shifted(self._dense, shift))
        solution = calculus.cholesky_solve(factor, vector) * self._loss_unit
        if inverse_iterations is None:
            return solution, vector

        def iterate(_: Tensor, z: Tensor) -> Tensor:
            z = calculus.cholesky_solve(factor, self.scaling * z) * self._loss_unit
            return z / norm(z)

        return solution, ops.fori_loop(0, inverse_iterations, iterate, pseudorandom_like(vector))

    def _solve_by_woodbury(self, shift: Tensor, vector: Tensor) -> Tensor:
        """Solves with `rows' rows + diag(shift)` through a matrix with a row per residual."""
        calculus = backend.calculus
        rows = self._rows * ops.rsqrt(shift)
        gram = calculus.gram(rows, of_rows=True)
        factor = calculus.cholesky(calculus.shifted(gram, constant(1.0, shift)))
        v = vector * ops.rsqrt(shift)
        inner = calculus.cholesky_solve(factor, calculus.matvec(rows, v))
        return (v - calculus.matvec(rows, inner, transposed=True)) * ops.rsqrt(shift)

    def curvature_along(self, z: Tensor) -> Tensor:
        return dot(z, backend.calculus.matvec(self._dense, z)) / self._loss_unit

    def descent_step(
        self, damping: Tensor, g: Tensor, inverse_iterations: Tensor = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Raises the damping until the matrix is positive definite, and solves for `-g`.

        Returns the two results of `solve`, and the damping that was needed.
        """
        eps = float(finfo(g).eps)
        sizes = ops.abs(self.scaled_diagonal)
        largest = select(ops.max(sizes) > 0, ops.max(sizes), 1.0)
        smallest = ops.min(select(sizes > 0, sizes, largest))
        least_raised = ops.maximum(-2 * ops.min(self.scaled_diagonal), eps * smallest)
        if self._rows is not None:
            # Woodbury's identity divides by the damping.
            damping = ops.maximum(damping, 100 * eps * largest)

        def attempt(d: Tensor, z: Tensor, damping: Tensor, count: Tensor) -> tuple[Tensor, ...]:
            damping = select(count > 0, ops.maximum(4 * damping, least_raised), damping)
            return *self.solve(damping, -g, inverse_iterations), damping, count + 1

        d, z, damping, _ = ops.while_loop(
            lambda d, z, damping, count: ~all_finite(d) & (count < _MAX_FACTORISATIONS),
            attempt,
            (g * float("nan"), g, damping, ops.zeros((), "int32")),
        )
        return d, z, damping

    def predicted_decrease(self, damping: Tensor, g: Tensor, d: Tensor) -> Tensor:
        """Returns how much the undamped quadratic model falls along the solution `d`."""
        return (dot(damping * self.scaling * d, d) - dot(g, d)) / 2


class DampedOptimizer(SecondOrderOptimizer):
    """Keeps the damping that `AdaptiveDamping` arrives at for the next step."""

    def build_state(self) -> None:
        self._damping = self.add_state_variable("damping")

    def update_state(self, context: StepContext, result: StepResult) -> None:
        if isinstance(result.control_state, DampingState):
            damping = result.control_state.damping
            self._damping.assign(select(result.failed | ~all_finite(damping), 0.0, damping))


@keras.saving.register_keras_serializable("keras_bookopt")
class Newton(DampedOptimizer):
    """Newton's method with the exact Hessian (algorithm 8.8 and equation 8.28).

        w <- w - inv(H + damping * I) g

    Args:
        damping: A number gives the book's fixed rule, which takes every step and so may be drawn
            to a saddle. By default the damping starts at 0 and adapts, only steps that lower the
            loss are taken, and the method leaves saddles and maxima along negative curvature.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> optimizer = bookopt.optimizers.Newton(gradient_tolerance=1e-6)
        >>> model.compile(optimizer, "mse")  # Train it with `bookopt.fit`.
    """

    settings = ("damping",)
    dense_matrices = 3

    def __init__(
        self,
        *,
        damping: float | None = None,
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
        self.damping = None if damping is None else checks.number("damping", damping, at_least=0)

    def step_control(self, context: StepContext) -> StepControl:
        w, g = context.start.w, context.start.g
        hessian = context.objective.hessian(w)
        if self.damping is not None:
            shifted = backend.calculus.shifted(hessian, constant(self.damping, g))
            return FullStep(backend.calculus.solve(shifted, -g * context.loss_unit))
        system = DampedSystem(CurvatureMatrix(hessian, None, ops.zeros_like(g)), context)
        # Only a method that is stuck may be at a saddle, and needs the least curved direction `z`.
        is_stuck = (context.failures > 0) | ~any_nonzero(g)
        inverse_iterations = select(
            is_stuck, ops.convert_to_tensor(_INVERSE_ITERATIONS, "int32"), 0
        )

        def solve(damping: Tensor, trials: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d, z, damping = system.descent_step(damping, g, inverse_iterations)
            curvature = system.curvature_along(z)
            length = ops.maximum(norm(w), 1) * 0.25 ** ops.cast(trials, g.dtype)
            escape = select(dot(g, z) > 0, -length, length) * z
            largest = ops.max(ops.abs(system.scaled_diagonal * system.scaling))
            rounding = float(finfo(g).eps) * 100 * largest
            escapes = is_stuck & (curvature < -rounding)
            decrease = select(
                escapes,
                -curvature * length**2 / 2 - dot(g, escape),
                system.predicted_decrease(damping, g, d),
            )
            return select(escapes, escape, d), damping, decrease

        return AdaptiveDamping(context.start, system.scaling, solve, tensors.read(self._damping))


@keras.saving.register_keras_serializable("keras_bookopt")
class LevenbergMarquardt(DampedOptimizer):
    """Damped Gauss-Newton, for residuals, squared error and cross-entropy.

        w <- w - inv(J'J + damping * I) g

    The damping adapts, and the system is solved in the weights or in the residuals, whichever
    are fewer. L2 penalties add their curvature; other penalties enter through `g` alone.

    Args:
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> optimizer = bookopt.optimizers.LevenbergMarquardt(target_loss=1e-8)
        >>> model.compile(optimizer, "mse")  # Train it with `bookopt.fit`.
    """

    def step_control(self, context: StepContext) -> StepControl:
        g = context.start.g
        system = DampedSystem(context.objective.gauss_newton(context.start.w), context)

        def solve(damping: Tensor, trials: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d, _, damping = system.descent_step(damping, g)
            return d, damping, system.predicted_decrease(damping, g, d)

        first_damping = 1e-3 * ops.max(system.scaled_diagonal)
        damping = select(self.calls > 0, tensors.read(self._damping), first_damping)
        return AdaptiveDamping(context.start, system.scaling, solve, damping)
