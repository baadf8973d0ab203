"""Quasi-Newton methods that keep the whole inverse Hessian (section 8.6.3).

With `H` the estimate, `s` the step and `y` the change in the gradient, all three do

    v = s / y's - Hy / y'Hy
    H <- (H - Hy (Hy)' / y'Hy + phi (y'Hy) v v') / tau + s s' / y's

and differ in `phi` and `tau`, which they choose from `b = s' inv(H) s / y's` and `h = y'Hy / y's`.
"""

import keras
from keras import ops

from ... import backend
from ...backend import Tensor, tensors
from .controls import WolfeSearch
from .driver import StepContext, StepResult
from .line_search import LineSearchOptimizer, initial_inverse_hessian, steepest_descent
from .numerics import all_finite, dot, finfo, select


class DenseQuasiNewton(LineSearchOptimizer):
    """Makes one product with `H` and one rank-two update of it in each step."""

    dense_matrices = 2

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the two parameters of the update at the top of this module."""
        raise NotImplementedError

    def build_state(self) -> None:
        self.inverse_hessian = self.add_state_variable("inverse_hessian", (self.size, self.size))
        self._hg = self.add_state_variable("inverse_hessian_times_gradient", (self.size,))
        self._last_decrease = self.add_state_variable("last_fall")
        self._updates = self.add_state_variable("updates", dtype="int32")

    def step_control(self, context: StepContext) -> WolfeSearch:
        # `H` errs on the large side, so that the whole step would often be a wasted evaluation.
        is_known = context.unchanged & (self._updates > 0)
        last_decrease = select(is_known, tensors.read(self._last_decrease), 0.0)
        return WolfeSearch(context.start, self.direction(context), self.c1, self.c2, last_decrease)

    def _h_times(self, vector: Tensor) -> Tensor:
        return backend.calculus.matvec(self.inverse_hessian.value, vector)

    def direction(self, context: StepContext) -> Tensor:
        # The last update has already worked out `H g`, unless the gradient has changed since.
        hg = ops.cond(
            context.unchanged,
            lambda: tensors.read(self._hg),
            lambda: self._h_times(context.start.g),
        )
        return select(self._updates > 0, -hg, steepest_descent(context))

    def update_state(self, context: StepContext, result: StepResult) -> None:
        start, end, is_first = context.start, result.end, ops.equal(self._updates, 0)
        s, y = end.w - start.w, end.g - start.g
        ys = dot(y, s)
        self._last_decrease.assign(start.f - end.f)

        # The first update starts from the diagonal `h0`. It errs on the large side, which these
        # updates are quicker to correct.
        unscaled = initial_inverse_hessian(context)
        h0 = unscaled * ops.maximum(dot(s, s / unscaled) / ys, 1)
        h0 = select(all_finite(h0), h0, unscaled)
        hg = select(is_first, h0 * end.g, self._h_times(end.g))
        # The direction was `-H g` at the start, which gives `H y` and `inv(H) s` at no cost.
        hy = select(is_first, h0 * y, hg + result.control.direction)
        yhy = dot(y, hy)
        b = select(is_first, dot(s, s / h0), -result.control_state.length * dot(s, start.g)) / ys
        phi, tau = self.phi_and_tau(b, yhy / ys)

        # The update, written as H / tau + p s' + q (Hy)'.
        v = (phi / tau) * (s / ys - hy / yhy)
        p, q = s / ys + v * (yhy / ys), -hy / (yhy * tau) - v
        usable = (ys > 0) & (yhy > 0) & (tau > 0) & all_finite(p, q, 1 / tau) & ~result.failed
        p, q, s, hy = (select(usable, vector, 0.0) for vector in (p, q, s, hy))
        factor = select(usable, 1 / tau, 1.0)
        self._hg.assign(factor * hg + p * dot(s, end.g) + q * dot(hy, end.g))
        matrix = (
            select(is_first, 0.0, factor) * self.inverse_hessian.value
            + p[:, None] * s
            + q[:, None] * hy
        )
        diagonal = select(is_first & usable, factor * h0, 0.0)
        self.inverse_hessian.assign(backend.calculus.shifted(matrix, diagonal))
        self._updates.assign(select(result.failed, 0, self._updates + ops.cast(usable, "int32")))


@keras.saving.register_keras_serializable("keras_bookopt")
class BFGS(DenseQuasiNewton):
    """The method of Broyden, Fletcher, Goldfarb and Shanno (section 8.6.3).

    It steps along `-H g`, where `H` is an estimate of the inverse Hessian that each step improves.
    `H` has N-by-N entries for N weights, so use `LBFGS` for more than about 10,000.

    Args:
        c1: The share of the decrease predicted by the slope that a step must deliver.
        c2: The share of the slope that may remain after a step. Smaller is a more exact search.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> optimizer = bookopt.optimizers.BFGS(gradient_tolerance=1e-6)
        >>> model.compile(optimizer, "mse")  # Train it with `bookopt.fit`.
    """

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return ops.ones_like(b), ops.ones_like(b)


@keras.saving.register_keras_serializable("keras_bookopt")
class SSBFGS(DenseQuasiNewton):
    """Self-scaled BFGS, which enlarges the inverse Hessian `H` when a step proves too short.

    Before each update of `BFGS`, `H` is multiplied by `max(1, s' inv(H) s / y's)`, where `s` is
    the step and `y` the change in the gradient.

    Args:
        c1: The share of the decrease predicted by the slope that a step must deliver.
        c2: The share of the slope that may remain after a step. Smaller is a more exact search.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> optimizer = bookopt.optimizers.SSBFGS(target_loss=1e-8)
        >>> model.compile(optimizer, "mse")  # Train it with `bookopt.fit`.
    """

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return ops.ones_like(b), ops.minimum(1 / b, 1)


@keras.saving.register_keras_serializable("keras_bookopt")
class SSBroyden(DenseQuasiNewton):
    """Al-Baali's self-scaled Broyden method, as in Urban, Stefanou and Pons (2025).

        a = b h - 1,  r = min(1, h (1 - sqrt(|a| / (1 + a))))
        theta = max((r - 1) / a, min(1 / r, (1 - b) / b)),  sigma = 1 + a theta
        phi = (1 - theta) / sigma,  q = |sigma|^(1 / (1 - N))
        tau = min(min(1, 1/b) q, sigma) if theta <= 0, else min(1, 1/b) min(q, 1 / theta)

    The symbols are those of the update at the top of this module, for N weights. This is usually
    the quickest way to a very low loss on a small smooth network.

    Args:
        c1: The share of the decrease predicted by the slope that a step must deliver.
        c2: The share of the slope that may remain after a step. Smaller is a more exact search.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> optimizer = bookopt.optimizers.SSBroyden(target_loss=1e-8)
        >>> model.compile(optimizer, "mse")  # Train it with `bookopt.fit`.
    """

    def phi_and_tau(self, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        a = b * h - 1
        r = ops.minimum(h * (1 - ops.sqrt(ops.abs(a) / (1 + a))), 1)
        theta = ops.maximum((r - 1) / a, ops.minimum(1 / r, (1 - b) / b))
        # At a = 0, which always holds for one weight, the family has one member.
        theta = select(a > float(finfo(a).eps) ** 0.5, theta, 0.0)
        sigma = 1 + a * theta
        q = ops.abs(sigma) ** (1 / min(1 - self.size, -1))
        scale = ops.minimum(1 / b, 1)
        tau = select(theta <= 0, ops.minimum(scale * q, sigma), scale * ops.minimum(q, 1 / theta))
        return (1 - theta) / sigma, tau
