"""Adam and its relatives (section 8.5.3). `t` counts updates from 1."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from ...backend import Tensor
from ...support import checks
from .adaptive import moving_average
from .base import Assignments, FirstOrderOptimizer, Rate, Scalars


class WithMoments(FirstOrderOptimizer):
    """The settings and bias corrections of the Adam family."""

    slots: ClassVar[tuple[str, ...]] = ("first_moment", "second_moment")
    settings = ("beta_1", "beta_2", "epsilon")

    def __init__(
        self,
        learning_rate: Rate = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = checks.number("beta_1", beta_1, at_least=0, below=1)
        self.beta_2 = checks.number("beta_2", beta_2, at_least=0, below=1)
        self.epsilon = checks.number("epsilon", epsilon, at_least=0)

    def correction(self, beta: float, step: Tensor) -> Tensor:
        """`1 / (1 - beta^t)`. The subtraction as printed loses three digits at 0.999."""
        if beta == 0:
            return ops.ones((), self.scalar_dtype)
        return -1 / ops.expm1(ops.cast(step + 1, self.scalar_dtype) * math.log(beta))

    def root_of_bias(self, step: Tensor) -> Tensor:
        """`sqrt(1 - beta_2^t)`. Scaling both sides of the fraction by it spares a pass over `r`."""
        return ops.rsqrt(self.correction(self.beta_2, step))


@keras.saving.register_keras_serializable("keras_bookopt")
class Adam(WithMoments):
    """Momentum and RMSProp together, corrected for starting at zero (algorithm 8.7).

        s <- beta_1 * s + (1 - beta_1) * g
        r <- beta_2 * r + (1 - beta_2) * g * g
        w <- w - learning_rate * (s / (1 - beta_1^t)) / (sqrt(r / (1 - beta_2^t)) + epsilon)

    From Kingma and Ba (2015). Keras's `Adam` adds `epsilon` before it corrects `r`.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {
            "c1": self.correction(self.beta_1, step),
            "root": self.root_of_bias(step),
        }

    def rule(
        self, g: Tensor, s: Tensor, r: Tensor, *, lr: Tensor, c1: Tensor, root: Tensor
    ) -> tuple[Tensor, ...]:
        s = moving_average(s, g, self.beta_1)
        r = moving_average(r, g * g, self.beta_2)
        return -lr * c1 * root * s / (ops.sqrt(r) + root * self.epsilon), s, r


@keras.saving.register_keras_serializable("keras_bookopt")
class Adamax(WithMoments):
    """Adam with a fading maximum in place of the second moment (Kingma and Ba, 2015).

        s <- beta_1 * s + (1 - beta_1) * g
        u <- max(beta_2 * u, abs(g))
        w <- w - learning_rate * s / ((1 - beta_1^t) * (u + epsilon))

    The default rate is the paper's 0.002; Keras's is 0.001.
    """

    slots = ("first_moment", "fading_maximum")

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {"c1": self.correction(self.beta_1, step)}

    def rule(
        self, g: Tensor, s: Tensor, u: Tensor, *, lr: Tensor, c1: Tensor
    ) -> tuple[Tensor, ...]:
        s = moving_average(s, g, self.beta_1)
        u = ops.maximum(self.beta_2 * u, ops.abs(g))
        return -lr * c1 * s / (u + self.epsilon), s, u


@keras.saving.register_keras_serializable("keras_bookopt")
class Nadam(WithMoments):
    """Adam with Nesterov's momentum (Dozat, 2016). The corrected `s` of `Adam` becomes

        m(t+1) * s / (1 - P(t+1)) + (1 - m(t)) * g / (1 - P(t))

    where `m(t) = beta_1 * (1 - 0.5 * 0.96^(0.004 t))` and `P(t) = m(1) * ... * m(t)`.
    Keras's `Nadam` uses `0.96^t`, which warms the momentum up 250 times sooner.
    """

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            super().build(variables)
            self._product = self.add_variable((), "ones", self.scalar_dtype, name="product")

    def scalars(self, step: Tensor) -> Scalars:
        t = ops.cast(step + 1, self.scalar_dtype)
        m, next_m = (
            self.beta_1 * (1 - 0.5 * ops.exp(when * (0.004 * math.log(0.96))))
            for when in (t, t + 1)
        )
        return super().scalars(step) | {
            "m": m,
            "next_m": next_m,
            "p": self._product * m,
            "root": self.root_of_bias(step),
        }

    def shared_state(self, scalars: Scalars) -> Assignments:
        return [(self._product, scalars["p"])]

    def rule(
        self,
        g: Tensor,
        s: Tensor,
        r: Tensor,
        *,
        lr: Tensor,
        m: Tensor,
        next_m: Tensor,
        p: Tensor,
        root: Tensor,
    ) -> tuple[Tensor, ...]:
        s = moving_average(s, g, self.beta_1)
        r = moving_average(r, g * g, self.beta_2)
        rate = -lr * root
        ahead = rate * next_m / (1 - p * next_m) * s + rate * (1 - m) / (1 - p) * g
        return ahead / (ops.sqrt(r) + root * self.epsilon), s, r
