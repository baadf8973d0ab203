"""Newton's method (section 8.6.1) and its Gauss-Newton form, on damped matrices."""

from typing import Any

import keras
from keras import ops

from ... import backend
from ...backend import Tensor
from ...objective import Point
from ...objective.base import Curvature
from ...support import checks
from .controls import Control, Damped, Damping, FullStep
from .driver import SecondOrderOptimizer, StepContext
from .numerics import arbitrary, choose, constant, dot, finite, limits, norm

_INVERSE_ITERATIONS = 20
_MAX_SHIFTS = 60


class DampedSystem:
    """Solves `(B + damping * D) d = -g` for a curvature `B` in either of its forms.

    `D` is the identity, except that a weight above 1 is damped by its relative change.
    """

    def __init__(self, curvature: Curvature, now: StepContext) -> None:
        self._calculus, self._unit = backend.calculus, now.unit
        self.metric = ops.maximum(ops.abs(now.here.w), 1) ** -2
        self._dense, self._rows, self._extra = curvature
        own = ops.diagonal(self._dense) if self._rows is None else ops.sum(self._rows**2, axis=0)
        self.diagonal = (own + self._extra) / now.unit / self.metric

    def solve(
        self, damping: Tensor, vector: Tensor, repeats: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """`inv(B + damping * D) vector`, or NaN if that is not positive definite.

        The second result is the direction of least curvature, after `repeats` inverse iterations.
        """
        calculus, shift = self._calculus, self._extra + damping * self._unit * self.metric
        if self._rows is not None:
            # Woodbury's identity, which solves in the number of residuals.
            rows = self._rows * ops.rsqrt(shift)
            factor = calculus.cholesky(
                calculus.shifted(calculus.gram(rows, of_rows=True), constant(1.0, shift))
            )
            v = vector * ops.rsqrt(shift)
            inner = calculus.cholesky_solve(factor, calculus.matvec(rows, v))
            return (v - calculus.matvec(rows, inner, transposed=True)) * ops.rsqrt(
                shift
            ) * self._unit, vector
        factor = calculus.cholesky(calculus.shifted(self._dense, shift))
        solution = calculus.cholesky_solve(factor, vector) * self._unit
        if repeats is None:
            return solution, vector

        def iterate(_: Tensor, z: Tensor) -> Tensor:
            z = calculus.cholesky_solve(factor, self.metric * z) * self._unit
            return z / norm(z)

        return solution, ops.fori_loop(0, repeats, iterate, arbitrary(vector))

    def curvature_along(self, z: Tensor) -> Tensor:
        return dot(z, self._calculus.matvec(self._dense, z)) / self._unit

    def descend(
        self, damping: Tensor, g: Tensor, repeats: Tensor = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `solve` for `-g`, and the damping, raised until the matrix is positive definite."""
        eps = float(limits(g).eps)
        largest = ops.max(ops.abs(self.diagonal))
        scale = choose(largest > 0, largest, 1.0)
        smallest = ops.min(choose(ops.abs(self.diagonal) > 0, ops.abs(self.diagonal), scale))
        floor = ops.maximum(-2 * ops.min(self.diagonal), eps * smallest)
        if self._rows is not None:
            damping = ops.maximum(damping, 100 * eps * scale)

        def attempt(d: Tensor, z: Tensor, damping: Tensor, count: Tensor) -> tuple[Tensor, ...]:
            damping = choose(count > 0, ops.maximum(4 * damping, floor), damping)
            return *self.solve(damping, -g, repeats), damping, count + 1

        d, z, damping, _ = ops.while_loop(
            lambda d, z, damping, count: ~finite(d) & (count < _MAX_SHIFTS),
            attempt,
            (g * float("nan"), g, damping, ops.zeros((), "int32")),
        )
        return d, z, damping


class Damper(SecondOrderOptimizer):
    """Keeps the damping from one step to the next."""

    def add_state(self) -> None:
        self._damping = self.new("damping")

    def learn(
        self, now: StepContext, control: Any, state: Any, there: Point, failed: Tensor
    ) -> None:
        if isinstance(state, Damped):
            self._damping.assign(choose(failed | ~finite(state.damping), 0.0, state.damping))


def _predicted_fall(g: Tensor, d: Tensor, damping: Tensor) -> Tensor:
    return (dot(damping * d, d) - dot(g, d)) / 2


@keras.saving.register_keras_serializable("keras_bookopt")
class Newton(Damper):
    """Newton's method with the exact Hessian (algorithm 8.8 and equation 8.28).

        w <- w - inv(H + damping * I) g

    Args:
        damping: A number gives the book's fixed rule, which takes every step and so may be drawn
            to a saddle. By default the damping starts at 0 and adapts, only steps that lower the
            loss are taken, and the method leaves saddles and maxima along negative curvature.
    """

    settings = ("damping",)
    matrices = 3

    def __init__(self, *, damping: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.damping = None if damping is None else checks.number("damping", damping, at_least=0)

    def control(self, now: StepContext) -> Control:
        w, g = now.here.w, now.here.g
        hessian = now.objective.hessian(w)
        if self.damping is not None:
            shifted = backend.calculus.shifted(hessian, constant(self.damping, g))
            return FullStep(backend.calculus.solve(shifted, -g * now.unit))
        system = DampedSystem(Curvature(hessian, None, ops.zeros_like(g)), now)
        stuck = (now.failures > 0) | ~ops.any(ops.not_equal(g, 0))
        repeats = ops.cast(stuck, "int32") * _INVERSE_ITERATIONS

        def solve(damping: Tensor, trials: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d, z, damping = system.descend(damping, g, repeats)
            curvature = system.curvature_along(z)
            length = ops.maximum(norm(w), 1) * 0.25 ** ops.cast(trials, g.dtype)
            away = choose(dot(g, z) > 0, -length, length) * z
            rounding = (
                float(limits(g).eps) * 100 * ops.max(ops.abs(system.diagonal * system.metric))
            )
            escapes = stuck & (curvature < -rounding)
            fall = choose(
                escapes,
                -curvature * length**2 / 2 - dot(g, away),
                _predicted_fall(g, d, damping * system.metric),
            )
            return choose(escapes, away, d), damping, fall

        return Damping(now.here, system.metric, solve, self._damping * 1)


@keras.saving.register_keras_serializable("keras_bookopt")
class LevenbergMarquardt(Damper):
    """Damped Gauss-Newton, for residuals, squared error and cross-entropy.

        w <- w - inv(J'J + damping * I) g

    The damping adapts, and the system is solved in the weights or in the residuals, whichever
    are fewer. L2 penalties add their curvature; other penalties enter through `g` alone.
    """

    def control(self, now: StepContext) -> Control:
        g = now.here.g
        system = DampedSystem(now.objective.gauss_newton(now.here.w), now)

        def solve(damping: Tensor, trials: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d, _, damping = system.descend(damping, g)
            return d, damping, _predicted_fall(g, d, damping * system.metric)

        first = 1e-3 * ops.max(system.diagonal)
        return Damping(
            now.here, system.metric, solve, choose(self.calls > 0, self._damping * 1, first)
        )
