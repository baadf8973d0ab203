"""Schedules for the learning rate and the momentum. Steps count updates from 0."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from .backend import Tensor, tensors
from .support import checks, precision

__all__ = ["LinearDecay", "MomentumSchedule"]


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule that can be evaluated in float64 without rounding through float32."""

    def at(self, step: Tensor, dtype: str) -> Tensor:
        """Returns the value after `step` updates, computed in `dtype`."""
        raise NotImplementedError

    def __call__(self, step: Tensor) -> Tensor:
        return self.at(step, precision.floatx())


def value_at(setting: Any, step: Tensor, dtype: str) -> Tensor:
    """Evaluates a number, a variable, a function without arguments or any Keras schedule."""
    if isinstance(setting, Schedule):
        return setting.at(step, dtype)
    if isinstance(setting, keras.optimizers.schedules.LearningRateSchedule):
        setting = setting(step)
    elif callable(setting):
        setting = setting()
    if isinstance(setting, keras.Variable):
        setting = tensors.read(setting)
    return ops.convert_to_tensor(setting, dtype)


@keras.saving.register_keras_serializable("keras_bookopt")
class LinearDecay(Schedule):
    """Lowers the learning rate linearly for `decay_steps` updates, then holds it (eq. 8.14).

        a = min(step / decay_steps, 1)
        learning_rate = (1 - a) * initial_learning_rate + a * final_learning_rate

    Args:
        initial_learning_rate: The learning rate of the first update.
        decay_steps: How many updates the decay takes.
        final_learning_rate: By default 1% of the initial one, as the book advises.

    Example:
        >>> schedule = bookopt.schedules.LinearDecay(1.0, decay_steps=10, final_learning_rate=0.5)
        >>> float(schedule(5))
        0.75
        >>> model.compile(bookopt.optimizers.SGD(schedule), "mse")
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: int,
        final_learning_rate: float | None = None,
    ) -> None:
        self.initial_learning_rate = checks.number(
            "initial_learning_rate", initial_learning_rate, at_least=0
        )
        self.decay_steps = checks.integer("decay_steps", decay_steps)
        if final_learning_rate is None:
            final_learning_rate = self.initial_learning_rate / 100
        self.final_learning_rate = checks.number(
            "final_learning_rate", final_learning_rate, at_least=0
        )

    def at(self, step: Tensor, dtype: str) -> Tensor:
        a = ops.cast(ops.minimum(step, self.decay_steps), dtype) / self.decay_steps
        return (1 - a) * self.initial_learning_rate + a * self.final_learning_rate

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_learning_rate": self.initial_learning_rate,
            "decay_steps": self.decay_steps,
            "final_learning_rate": self.final_learning_rate,
        }


@keras.saving.register_keras_serializable("keras_bookopt")
class MomentumSchedule(Schedule):
    """Raises the momentum in stages (section 8.3.2).

    With `boundaries=[100, 1000]` the first 100 updates use `values[0]`, the next 900
    `values[1]` and the rest `values[2]`.

    Args:
        boundaries: The numbers of updates after which the next value applies, in rising order.
        values: The momentum of each stage. There is one more than there are boundaries.

    Example:
        >>> momentum = bookopt.schedules.MomentumSchedule([100, 1000], [0.5, 0.9, 0.99])
        >>> model.compile(bookopt.optimizers.Nesterov(0.01, momentum), "mse")
    """

    def __init__(
        self, boundaries: Sequence[int], values: Sequence[float] = (0.5, 0.9, 0.99)
    ) -> None:
        self.boundaries = [checks.integer("boundaries", b) for b in boundaries]
        self.values = [checks.number("values", v, at_least=0, below=1) for v in values]
        rising = all(a < b for a, b in itertools.pairwise(self.boundaries))
        if not rising or len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                "`boundaries` must rise and be one shorter than `values`, but "
                f"boundaries={self.boundaries} and values={self.values}. "
                "Try boundaries=[100, 1000] with values=[0.5, 0.9, 0.99]."
            )

    def at(self, step: Tensor, dtype: str) -> Tensor:
        stage = sum(ops.cast(ops.greater_equal(step, b), "int32") for b in self.boundaries)
        return ops.take(ops.convert_to_tensor(self.values, dtype), stage)

    def get_config(self) -> dict[str, Any]:
        return {"boundaries": self.boundaries, "values": self.values}
