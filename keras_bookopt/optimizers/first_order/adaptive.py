"""Learning rates scaled by each weight's past squared gradients (sections 8.5.1 and 8.5.2)."""

from typing import Any

import keras
from keras import ops

from ...backend import Tensor
from ...support import checks
from .base import FirstOrderOptimizer, NumberOrSchedule
from .momentum import NesterovFamily, nesterov_step


def moving_average(average: Tensor, value: Tensor, decay: float) -> Tensor:
    return decay * average + (1 - decay) * value


@keras.saving.register_keras_serializable("keras_bookopt")
class AdaGrad(FirstOrderOptimizer):
    """Scales each weight's step down by all the gradient it has seen (algorithm 8.4).

        r <- r + g * g
        w <- w - learning_rate * g / (epsilon + sqrt(r))

    Keras's `Adagrad` starts `r` at 0.1, not 0, and adds `epsilon` before taking the root.

    Args:
        learning_rate: A number or a schedule.
        epsilon: Keeps the division finite where the gradients have been zero.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.AdaGrad(0.1), "mse")
    """

    slots = ("squared_sum",)
    settings = ("epsilon",)
    zero_gradient_keeps_weight = True

    def __init__(
        self, learning_rate: NumberOrSchedule = 0.01, epsilon: float = 1e-7, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.epsilon = checks.number("epsilon", epsilon, at_least=0)

    def rule(self, g: Tensor, r: Tensor, *, lr: Tensor) -> tuple[Tensor, ...]:
        r = r + g * g
        return -lr * g / (self.epsilon + ops.sqrt(r)), r


@keras.saving.register_keras_serializable("keras_bookopt")
class RMSProp(FirstOrderOptimizer):
    """AdaGrad with a moving average in place of the sum (algorithm 8.5).

        r <- rho * r + (1 - rho) * g * g
        w <- w - learning_rate * g / sqrt(r + epsilon)

    Keras's `RMSprop` has a default `epsilon` ten times smaller.

    Args:
        learning_rate: A number or a schedule.
        rho: How much of the average squared gradient each step keeps.
        epsilon: Keeps the division finite where the gradients have been zero.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.RMSProp(0.001, rho=0.99), "mse")
    """

    slots = ("squared_average",)
    settings = ("rho", "epsilon")
    zero_gradient_keeps_weight = True
    zero_gradient_changes_slots = True

    def __init__(
        self,
        learning_rate: NumberOrSchedule = 0.001,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho = checks.number("rho", rho, at_least=0, below=1)
        self.epsilon = checks.number("epsilon", epsilon, at_least=0)

    def rule(self, g: Tensor, r: Tensor, *, lr: Tensor) -> tuple[Tensor, ...]:
        r = moving_average(r, g * g, self.rho)
        return -lr * g * ops.rsqrt(r + self.epsilon), r


@keras.saving.register_keras_serializable("keras_bookopt")
class RMSPropNesterov(NesterovFamily):
    """RMSProp with Nesterov's momentum (algorithm 8.6), with `g` taken at `w + momentum * v`.

        r <- rho * r + (1 - rho) * g * g
        v <- momentum * v - learning_rate * g / sqrt(r + epsilon)
        w <- w + v

    The book has no `epsilon` here, so that a zero gradient would give 0/0. The model holds
    the look-ahead point, and `book_weights()` returns `w`.

    Args:
        learning_rate: A number or a schedule.
        rho: How much of the average squared gradient each step keeps.
        momentum: How much of the velocity each step keeps: a number below 1, or a schedule.
        epsilon: Keeps the division finite where the gradients have been zero.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.RMSPropNesterov(0.001, momentum=0.5), "mse")
    """

    slots = ("velocity", "squared_average")
    settings = ("rho", "momentum", "epsilon")

    def __init__(
        self,
        learning_rate: NumberOrSchedule = 0.001,
        rho: float = 0.9,
        momentum: NumberOrSchedule = 0.9,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, momentum, **kwargs)
        self.rho = checks.number("rho", rho, at_least=0, below=1)
        self.epsilon = checks.number("epsilon", epsilon, at_least=0)

    def rule(
        self,
        g: Tensor,
        v: Tensor,
        r: Tensor,
        *,
        lr: Tensor,
        momentum: Tensor,
        next_momentum: Tensor,
    ) -> tuple[Tensor, ...]:
        r = moving_average(r, g * g, self.rho)
        return *nesterov_step(lr * g * ops.rsqrt(r + self.epsilon), v, momentum, next_momentum), r
