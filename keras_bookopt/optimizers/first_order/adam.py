"""Adam and its relatives (section 8.5.3). `t` counts updates from 1."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from ...backend import Tensor
from ...support import checks
from .adaptive import moving_average
from .base import Assignments, FirstOrderOptimizer, NumberOrSchedule, Scalars


class AdamFamily(FirstOrderOptimizer):
    """The settings and bias corrections of the Adam family."""

    slots: ClassVar[tuple[str, ...]] = ("first_moment", "second_moment")
    settings = ("beta_1", "beta_2", "epsilon")

    def __init__(
        self,
        learning_rate: NumberOrSchedule = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = checks.number("beta_1", beta_1, at_least=0, below=1)
        self.beta_2 = checks.number("beta_2", beta_2, at_least=0, below=1)
        self.epsilon = checks.number("epsilon", epsilon, at_least=0)

    def bias_correction(self, beta: float, step: Tensor) -> Tensor:
        """Returns `1 / (1 - beta^t)`, by `expm1`, since subtracting loses three digits at 0.999."""
        if beta == 0:
            return ops.ones((), self.scalar_dtype)
        return -1 / ops.expm1(ops.cast(step + 1, self.scalar_dtype) * math.log(beta))

    def root_bias(self, step: Tensor) -> Tensor:
        """Returns `sqrt(1 - beta_2^t)`.

        The rules multiply their numerator and `epsilon` by it, which spares dividing all of `r`.
        """
        return ops.rsqrt(self.bias_correction(self.beta_2, step))


@keras.saving.register_keras_serializable("keras_bookopt")
class Adam(AdamFamily):
    """Momentum and RMSProp together, corrected for starting at zero (algorithm 8.7).

        s <- beta_1 * s + (1 - beta_1) * g
        r <- beta_2 * r + (1 - beta_2) * g * g
        w <- w - learning_rate * (s / (1 - beta_1^t)) / (sqrt(r / (1 - beta_2^t)) + epsilon)

    From Kingma and Ba (2015). Keras's `Adam` adds `epsilon` before it corrects `r`.

    Args:
        learning_rate: A number or a schedule.
        beta_1: How much of the average gradient `s` each step keeps.
        beta_2: How much of the average squared gradient `r` each step keeps.
        epsilon: Keeps the division finite where the gradients have been zero.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.Adam(0.003, weight_decay=0.01), "mse")
    """

    def __init__(
        self,
        learning_rate: NumberOrSchedule = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {
            "correction": self.bias_correction(self.beta_1, step),
            "root_bias": self.root_bias(step),
        }

    def rule(
        self, g: Tensor, s: Tensor, r: Tensor, *, lr: Tensor, correction: Tensor, root_bias: Tensor
    ) -> tuple[Tensor, ...]:
        s = moving_average(s, g, self.beta_1)
        r = moving_average(r, g * g, self.beta_2)
        return -lr * correction * root_bias * s / (ops.sqrt(r) + root_bias * self.epsilon), s, r


@keras.saving.register_keras_serializable("keras_bookopt")
class Adamax(AdamFamily):
    """Adam with a decaying maximum in place of the second moment (Kingma and Ba, 2015).

        s <- beta_1 * s + (1 - beta_1) * g
        u <- max(beta_2 * u, abs(g))
        w <- w - learning_rate * s / ((1 - beta_1^t) * (u + epsilon))

    The default learning rate is the paper's 0.002; Keras's is 0.001.

    Args:
        learning_rate: A number or a schedule.
        beta_1: How much of the average gradient `s` each step keeps.
        beta_2: How much of the largest gradient `u` each step keeps.
        epsilon: Keeps the division finite where the gradients have been zero.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.Adamax(0.002), "mse")
    """

    slots = ("first_moment", "fading_maximum")

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {"correction": self.bias_correction(self.beta_1, step)}

    def rule(
        self, g: Tensor, s: Tensor, u: Tensor, *, lr: Tensor, correction: Tensor
    ) -> tuple[Tensor, ...]:
        s = moving_average(s, g, self.beta_1)
        u = ops.maximum(self.beta_2 * u, ops.abs(g))
        return -lr * correction * s / (u + self.epsilon), s, u


@keras.saving.register_keras_serializable("keras_bookopt")
class Nadam(AdamFamily):
    """Adam with Nesterov's momentum (Dozat, 2016). The corrected `s` of `Adam` becomes

        m(t+1) * s / (1 - P(t+1)) + (1 - m(t)) * g / (1 - P(t))

    where `m(t) = beta_1 * (1 - 0.5 * 0.96^(0.004 t))` and `P(t) = m(1) * ... * m(t)`.
    Keras's `Nadam` uses `0.96^t`, which warms the momentum up 250 times sooner.

    Args:
        learning_rate: A number or a schedule.
        beta_1: How much of the average gradient `s` each step keeps.
        beta_2: How much of the average squared gradient `r` each step keeps.
        epsilon: Keeps the division finite where the gradients have been zero.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.Nadam(0.002), "mse")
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
            "root_bias": self.root_bias(step),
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
        root_bias: Tensor,
    ) -> tuple[Tensor, ...]:
        s = moving_average(s, g, self.beta_1)
        r = moving_average(r, g * g, self.beta_2)
        factor = -lr * root_bias
        numerator = factor * next_m / (1 - p * next_m) * s + factor * (1 - m) / (1 - p) * g
        return numerator / (ops.sqrt(r) + root_bias * self.epsilon), s, r
