"""Gradient descent, and its forms with momentum (section 8.3)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from ...backend import Tensor
from ...support import checks
from .base import FirstOrderOptimizer, Rate, Scalars


@keras.saving.register_keras_serializable("keras_bookopt")
class SGD(FirstOrderOptimizer):
    """Stochastic gradient descent (algorithm 8.1).

        w <- w - learning_rate * g

    Unlike Keras's, it takes no `momentum`: use `Momentum` or `Nesterov`.
    """

    rests_without_gradient = True

    def __init__(self, learning_rate: Rate = 0.01, **kwargs: Any) -> None:
        if "momentum" in kwargs or "nesterov" in kwargs:
            raise ValueError("The book's SGD has no momentum. Use Momentum or Nesterov.")
        super().__init__(learning_rate, **kwargs)

    def rule(self, g: Tensor, *, lr: Tensor) -> tuple[Tensor, ...]:
        return (-lr * g,)


class WithMomentum(FirstOrderOptimizer):
    """Keeps a velocity, and hands the rule the momentum `a`, which may follow a schedule."""

    slots: ClassVar[tuple[str, ...]] = ("velocity",)
    settings: ClassVar[tuple[str, ...]] = ("momentum",)

    def __init__(self, learning_rate: Rate = 0.01, momentum: Rate = 0.9, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        if not isinstance(momentum, keras.optimizers.schedules.LearningRateSchedule):
            momentum = checks.number("momentum", momentum, at_least=0, below=1)
        self.momentum = momentum

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {"a": self.value_at(self.momentum, step)}


class LookingAhead(WithMomentum):
    """Keeps Nesterov's look-ahead point `w + a * v` in the weights, where gradients are taken."""

    def scalars(self, step: Tensor) -> Scalars:
        return super().scalars(step) | {"next_a": self.value_at(self.momentum, step + 1)}

    def book_weights(self, variables: Sequence[Any] | None = None) -> list[Tensor]:
        """The book's `w` for each variable (by default, for all that are trained)."""
        if not self.built:
            return [ops.copy(point) for point in variables or []]
        a = self.value_at(self.momentum, self.iterations)
        return [
            point - ops.cast(a, point.dtype) * self.slots_of(point)[0]
            for point in (self.weights_in_training if variables is None else variables)
        ]


def nesterov_step(descent: Tensor, v: Tensor, a: Tensor, next_a: Tensor) -> tuple[Tensor, Tensor]:
    """How far the look-ahead point moves, and the new velocity."""
    v = a * v - descent
    return next_a * v - descent, v


@keras.saving.register_keras_serializable("keras_bookopt")
class Momentum(WithMomentum):
    """Gradient descent with Polyak's momentum (algorithm 8.2).

        v <- momentum * v - learning_rate * g
        w <- w + v

    Under a constant gradient the step tends to `learning_rate * g / (1 - momentum)`.
    """

    def rule(self, g: Tensor, v: Tensor, *, lr: Tensor, a: Tensor) -> tuple[Tensor, ...]:
        v = a * v - lr * g
        return v, v


@keras.saving.register_keras_serializable("keras_bookopt")
class AveragedMomentum(WithMomentum):
    """Steps along a moving average of the gradient (Andrew Ng's form of momentum).

        v <- momentum * v + (1 - momentum) * g
        w <- w - learning_rate * v

    Its steps are `1 - momentum` times those of `Momentum` at the same rate.
    """

    def rule(self, g: Tensor, v: Tensor, *, lr: Tensor, a: Tensor) -> tuple[Tensor, ...]:
        v = a * v + (1 - a) * g
        return -lr * v, v


@keras.saving.register_keras_serializable("keras_bookopt")
class Nesterov(LookingAhead):
    """Momentum with the gradient taken where the velocity is about to lead (algorithm 8.3).

        v <- momentum * v - learning_rate * g(w + momentum * v)
        w <- w + v

    The model holds `w + momentum * v`, as with Keras's `SGD(nesterov=True)`.
    `book_weights()` returns `w`.
    """

    def rule(
        self, g: Tensor, v: Tensor, *, lr: Tensor, a: Tensor, next_a: Tensor
    ) -> tuple[Tensor, ...]:
        return nesterov_step(lr * g, v, a, next_a)
