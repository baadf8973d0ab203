"""Gradient descent, and its forms with momentum (section 8.3)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from ...backend import Tensor
from ...support import checks
from .base import FirstOrderOptimizer, NumberOrSchedule, Scalars


@keras.saving.register_keras_serializable("keras_bookopt")
class SGD(FirstOrderOptimizer):
    """Stochastic gradient descent (algorithm 8.1).

        w <- w - learning_rate * g

    Unlike Keras's, it takes no `momentum`: use `Momentum` or `Nesterov`.

    Args:
        learning_rate: A number or a schedule.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.SGD(0.1, global_clipnorm=1.0), "mse")
    """

    zero_gradient_keeps_weight = True

    def __init__(self, learning_rate: NumberOrSchedule = 0.01, **kwargs: Any) -> None:
        if "momentum" in kwargs or "nesterov" in kwargs:
            raise ValueError("The book's SGD has no momentum. Use Momentum or Nesterov.")
        super().__init__(learning_rate, **kwargs)

    def rule(self, g: Tensor, *, lr: Tensor) -> tuple[Tensor, ...]:
        return (-lr * g,)


class MomentumFamily(FirstOrderOptimizer):
    """Keeps a velocity, and hands the rule the `momentum`, which may follow a schedule."""

    slots: ClassVar[tuple[str, ...]] = ("velocity",)
    settings: ClassVar[tuple[str, ...]] = ("momentum",)

    def __init__(
        self,
        learning_rate: NumberOrSchedule = 0.01,
        momentum: NumberOrSchedule = 0.9,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        if not isinstance(momentum, keras.optimizers.schedules.LearningRateSchedule):
            momentum = checks.number("momentum", momentum, at_least=0, below=1)
        self.momentum = momentum

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {"momentum": self.value_at(self.momentum, step)}


class NesterovFamily(MomentumFamily):
    """Keeps the look-ahead point `w + momentum * v` in the weights, to take gradients there."""

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {"next_momentum": self.value_at(self.momentum, step + 1)}

    def book_weights(self, variables: Sequence[Any] | None = None) -> list[Tensor]:
        """Returns the book's `w` for each variable (by default, for all that are trained)."""
        if not self.built:
            return [ops.copy(point) for point in variables or []]
        momentum = self.value_at(self.momentum, self.iterations)
        return [
            point - ops.cast(momentum, point.dtype) * self.slots_of(point)[0]
            for point in (self.weights_in_training if variables is None else variables)
        ]


def nesterov_step(
    descent: Tensor, v: Tensor, momentum: Tensor, next_momentum: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns how far the look-ahead point moves, and the new velocity."""
    v = momentum * v - descent
    return next_momentum * v - descent, v


@keras.saving.register_keras_serializable("keras_bookopt")
class Momentum(MomentumFamily):
    """Gradient descent with Polyak's momentum (algorithm 8.2).

        v <- momentum * v - learning_rate * g
        w <- w + v

    Under a constant gradient the step tends to `learning_rate * g / (1 - momentum)`.

    Args:
        learning_rate: A number or a schedule.
        momentum: How much of the velocity each step keeps: a number below 1, or a schedule.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.Momentum(0.01, momentum=0.95), "mse")
    """

    def rule(self, g: Tensor, v: Tensor, *, lr: Tensor, momentum: Tensor) -> tuple[Tensor, ...]:
        v = momentum * v - lr * g
        return v, v


@keras.saving.register_keras_serializable("keras_bookopt")
class AveragedMomentum(MomentumFamily):
    """Steps along a moving average of the gradient (Andrew Ng's form of momentum).

        v <- momentum * v + (1 - momentum) * g
        w <- w - learning_rate * v

    Its steps are `1 - momentum` times those of `Momentum` at the same learning rate.

    Args:
        learning_rate: A number or a schedule.
        momentum: How much of the velocity each step keeps: a number below 1, or a schedule.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.AveragedMomentum(0.01, momentum=0.95), "mse")
    """

    def rule(self, g: Tensor, v: Tensor, *, lr: Tensor, momentum: Tensor) -> tuple[Tensor, ...]:
        v = momentum * v + (1 - momentum) * g
        return -lr * v, v


@keras.saving.register_keras_serializable("keras_bookopt")
class Nesterov(NesterovFamily):
    """Momentum with the gradient taken where the velocity is about to lead (algorithm 8.3).

        v <- momentum * v - learning_rate * g(w + momentum * v)
        w <- w + v

    The model holds `w + momentum * v`, as with Keras's `SGD(nesterov=True)`.
    `book_weights()` returns `w`.

    Args:
        learning_rate: A number or a schedule.
        momentum: How much of the velocity each step keeps: a number below 1, or a schedule.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.

    Example:
        >>> model.compile(bookopt.optimizers.Nesterov(0.01, momentum=0.95), "mse")
    """

    def rule(
        self, g: Tensor, v: Tensor, *, lr: Tensor, momentum: Tensor, next_momentum: Tensor
    ) -> tuple[Tensor, ...]:
        return nesterov_step(lr * g, v, momentum, next_momentum)
