"""Quasi-Newton methods that keep the whole inverse Hessian (section 8.6.3).

With `H` the estimate, `s` the step and `y` the change in the gradient, all three do

    v = s / y's - Hy / y'Hy
    H <- (H - Hy (Hy)' / y'Hy + phi (y'Hy) v v') / tau + s s' / y's

and differ in `phi` and `tau`, which they choose from `b = s' inv(H) s / y's` and `h = y'Hy / y's`.
"""

from typing import Any

import keras
from keras import ops

from ... import backend
from ...backend import Tensor
from ...objective import Point
from .controls import Bracket, WolfeSearch
from .driver import StepContext
from .line_search import LineSearchOptimizer, first_guess, steepest_descent
from .numerics import choose, dot, finite, limits


class DenseQuasiNewton(LineSearchOptimizer):
    """One product with `H` and one rank-two update of it in each step."""

    matrices = 2

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def add_state(self) -> None:
        self.inverse_hessian = self.new("inverse_hessian", self.size, self.size)
        self._product = self.new("inverse_hessian_times_gradient", self.size)
        self._fall = self.new("last_fall")
        self._updates = self.new("updates", dtype="int32")

    def control(self, now: StepContext) -> WolfeSearch:
        # `H` errs on the large side, so that the whole step would often be a wasted evaluation.
        last_fall = choose(now.same & (self._updates > 0), self._fall * 1, 0.0)
        return WolfeSearch(now.here, self.direction(now), self.c1, self.c2, last_fall)

    def _times(self, vector: Tensor) -> Tensor:
        return backend.calculus.matvec(self.inverse_hessian.value, vector)

    def direction(self, now: StepContext) -> Tensor:
        g = now.here.g
        product = ops.cond(now.same, lambda: self._product * 1, lambda: self._times(g))
        return choose(self._updates > 0, -product, steepest_descent(now))

    def learn(
        self, now: StepContext, control: Any, state: Bracket, there: Point, failed: Tensor
    ) -> None:
        g, fresh = now.here.g, ops.equal(self._updates, 0)
        s, y = there.w - now.here.w, there.g - g
        ys = dot(y, s)
        self._fall.assign(now.here.f - there.f)
        # The first estimate errs on the large side, which these updates are quicker to correct.
        guess = first_guess(now)
        start = guess * ops.maximum(dot(s, s / guess) / ys, 1)
        start = choose(finite(start), start, guess)
        hg = choose(fresh, start * there.g, self._times(there.g))
        hy = choose(fresh, start * y, hg + control.direction)
        yhy = dot(y, hy)
        b = choose(fresh, dot(s, s / start), -state.length * dot(s, g)) / ys
        phi, tau = self.phi_and_tau(b, yhy / ys)
        # The update as H / tau + p s' + q (Hy)'.
        v = (phi / tau) * (s / ys - hy / yhy)
        p, q = s / ys + v * (yhy / ys), -hy / (yhy * tau) - v
        usable = (ys > 0) & (yhy > 0) & (tau > 0) & finite(p, q, 1 / tau) & ~failed
        p, q, s, hy = (choose(usable, vector, 0.0) for vector in (p, q, s, hy))
        factor = choose(usable, 1 / tau, 1.0)
        self._product.assign(factor * hg + p * dot(s, there.g) + q * dot(hy, there.g))
        matrix = (
            choose(fresh, 0.0, factor) * self.inverse_hessian.value
            + p[:, None] * s
            + q[:, None] * hy
        )
        diagonal = choose(fresh & usable, factor * start, 0.0)
        self.inverse_hessian.assign(backend.calculus.shifted(matrix, diagonal))
        self._updates.assign(choose(failed, 0, self._updates + ops.cast(usable, "int32")))


@keras.saving.register_keras_serializable("keras_bookopt")
class BFGS(DenseQuasiNewton):
    """The method of Broyden, Fletcher, Goldfarb and Shanno: `phi = 1` and `tau = 1`."""

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return ops.ones_like(b), ops.ones_like(b)


@keras.saving.register_keras_serializable("keras_bookopt")
class SSBFGS(DenseQuasiNewton):
    """Self-scaled BFGS, which enlarges `H` when steps prove too short: `tau = min(1, 1/b)`."""

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return ops.ones_like(b), ops.minimum(1 / b, 1)


@keras.saving.register_keras_serializable("keras_bookopt")
class SSBroyden(DenseQuasiNewton):
    """Al-Baali's self-scaled Broyden method, as in Urban, Stefanou and Pons (2025).

        a = b h - 1,  r = min(1, h (1 - sqrt(|a| / (1 + a))))
        theta = max((r - 1) / a, min(1 / r, (1 - b) / b)),  sigma = 1 + a theta
        phi = (1 - theta) / sigma,  q = |sigma|^(1 / (1 - N))
        tau = min(min(1, 1/b) q, sigma) if theta <= 0, else min(1, 1/b) min(q, 1 / theta)

    Usually the quickest way to a very low loss on a small smooth network.
    """

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        a = b * h - 1
        r = ops.minimum(h * (1 - ops.sqrt(ops.abs(a) / (1 + a))), 1)
        theta = ops.maximum((r - 1) / a, ops.minimum(1 / r, (1 - b) / b))
        # At a = 0, which always holds for one weight, the family has one member.
        theta = choose(a > float(limits(a).eps) ** 0.5, theta, 0.0)
        sigma = 1 + a * theta
        q = ops.abs(sigma) ** (1 / min(1 - self.size, -1))
        scale = ops.minimum(1 / b, 1)
        tau = choose(theta <= 0, ops.minimum(scale * q, sigma), scale * ops.minimum(q, 1 / theta))
        return (1 - theta) / sigma, tau
