"""What a diagnosis needs to know about a model's optimizer, and how to copy that optimizer."""

from typing import Any, NamedTuple

import keras
import numpy as np

from .. import optimizers
from ..compat.optimizers import optimizer_for, rate_setting, updating_optimizers
from ..optimizers.second_order.driver import SecondOrderOptimizer

# The steps of these, and of their subclasses, are proportional to the gradient.
_NOT_ADAPTIVE = (
    keras.optimizers.SGD,
    optimizers.SGD,
    optimizers.Momentum,
    optimizers.AveragedMomentum,
    optimizers.Nesterov,
)

# How far ahead to look for the peak of a schedule that has not started yet.
_SCHEDULE_HORIZON = 100_000


class OptimizerSettings(NamedTuple):
    """How the optimizer takes its steps.

    Attributes:
        learning_rate: The present one. None if there is no single rate, because the optimizer is
            second-order or the weights are divided among several optimizers.
        momentum: The momentum that lengthens a step by `1 / (1 - momentum)`, or 0.
        adaptive: Whether a step is scaled by the size of earlier gradients, as Adam's is.
        step_scale: The length of an adaptive step as a share of the learning rate. That is 1 for
            most methods, but about 0.001 for Adadelta.
        clips: Whether gradients are clipped.
        steps_taken: How many updates the optimizer has made.
    """

    learning_rate: float | None
    momentum: float
    adaptive: bool
    step_scale: float
    clips: bool
    steps_taken: int


def optimizer_of_each_weight(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the optimizer that updates each trainable weight, from inside any wrappers.

    The list is empty unless the model has a first-order optimizer.
    """
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if optimizer is None or isinstance(optimizer, SecondOrderOptimizer):
        return []
    if updating_optimizers(optimizer) == [optimizer]:
        return [optimizer for _ in model.trainable_weights]
    return [optimizer_for(optimizer, weight) for weight in model.trainable_weights]


def settings_of(model: keras.Model) -> OptimizerSettings:
    """Reads the settings of a compiled model's optimizer."""
    updating = updating_optimizers(model.optimizer)
    steps_taken = max((int(np.asarray(inner.iterations)) for inner in updating), default=0)
    in_use = list(dict.fromkeys(optimizer_of_each_weight(model)))
    if len(in_use) != 1:
        return OptimizerSettings(None, 0.0, False, 1.0, False, steps_taken)
    (optimizer,) = in_use
    momentum = getattr(optimizer, "momentum", 0.0)
    if callable(momentum):
        momentum = momentum(optimizer.iterations)
    if isinstance(optimizer, optimizers.AveragedMomentum):
        momentum = 0.0
    adaptive = not isinstance(optimizer, _NOT_ADAPTIVE)
    return OptimizerSettings(
        learning_rate=float(np.asarray(optimizer.learning_rate)),
        momentum=float(momentum),
        adaptive=adaptive,
        step_scale=min(_first_step(optimizer), 1.0) if adaptive else 1.0,
        clips=bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue),
        steps_taken=steps_taken,
    )


def _first_step(optimizer: keras.Optimizer) -> float:
    """Returns how far a copy moves a weight, at a learning rate of 1 and a gradient of 1."""
    weight = keras.Variable(np.ones(1), dtype="float32", name="weight")
    fresh_copy(optimizer).apply([keras.ops.ones((1,), "float32")], [weight])
    return abs(weight.numpy().item() - 1)


def schedule_of(optimizer: keras.Optimizer) -> Any:
    """Returns the optimizer's learning-rate schedule, or None if it has none."""
    setting = rate_setting(optimizer)
    is_schedule = isinstance(setting, keras.optimizers.schedules.LearningRateSchedule)
    return setting if is_schedule else None


def peak_learning_rate(optimizer: keras.Optimizer) -> float:
    """Returns the learning rate, or the highest that a schedule has reached or is going to reach.

    A schedule's present value says little, since it may start at zero and end at zero.
    """
    schedule = schedule_of(optimizer)
    if schedule is None:
        return float(np.asarray(optimizer.learning_rate))
    last_step = int(np.asarray(optimizer.iterations)) or _SCHEDULE_HORIZON
    steps = {0, *np.geomspace(1, last_step, 50).astype(int).tolist()}
    return max(float(np.asarray(schedule(step))) for step in steps)


def fresh_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns an unbuilt optimizer with the same update rule, and a rate that can be assigned."""
    changes = {
        "learning_rate": 1.0,
        "gradient_accumulation_steps": None,
        "loss_scale_factor": None,
        "use_ema": False,
    }

    classes: tuple[Any, ...] = type(optimizer).__mro__
    for cls in classes:
        # A subclass whose constructor does not take its own config is copied as its parent.
        if issubclass(cls, keras.Optimizer):
            try:
                return cls.from_config(cls.get_config(optimizer) | changes)
            except (TypeError, ValueError):
                continue
    raise ValueError(f"{type(optimizer).__name__} can't be rebuilt from its `get_config()`.")
