"""Everything that first-order optimizers share, so that each states only its rule."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import keras
import numpy as np
from keras import ops

from ... import schedules
from ...backend import SparseRows, Tensor, tensors
from ...backend.types import Increment
from ...compat.optimizers import OptimizerInternals, moving_averages, rate_setting
from ...support import checks, precision
from . import clipping

Rate: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule
Scalars = dict[str, Tensor]
Assignments = list[tuple[Any, Tensor | Increment]]

_LOSS_SCALER_VARIABLES = 4


def _dtype(variable: Any) -> str:
    return keras.backend.standardize_dtype(variable.dtype)


def _read(variable: Any) -> Tensor:
    return ops.cast(variable, variable.dtype) if ops.is_tensor(variable) else variable.value


def _only_if(condition: Tensor, assignments: Assignments) -> Assignments:
    """A select: JAX allows no assignment in a branch, and tf.distribute none to aggregate."""
    return [
        (variable, value._replace(values=ops.where(condition, value.values, 0)))
        if isinstance(value, Increment)
        else (variable, ops.where(condition, value, _read(variable)))
        for variable, value in assignments
    ]


class FirstOrderOptimizer(OptimizerInternals):
    """Runs a rule on each weight, with Keras's common arguments around it.

    One update sums the gradient over repeated sparse rows, replicas and accumulated batches,
    then clips it, decays the weights, applies the rule and the constraints, and last moves the
    Polyak average. Schedules count updates, not accumulated batches.

    A subclass names its `slots` and `settings` and writes `rule`.
    """

    slots: ClassVar[tuple[str, ...]] = ()
    """The state kept for each weight, all starting at zero."""

    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that `get_config` adds to Keras's."""

    rests_without_gradient: ClassVar[bool] = False
    """Whether a zero gradient leaves the weight alone, so that a sparse one moves only its rows."""

    slots_fade: ClassVar[bool] = False
    """Whether the slots of a weight that rests change all the same."""

    def __init__(self, learning_rate: Rate, **kwargs: Any) -> None:
        if not callable(learning_rate):
            learning_rate = checks.number("learning_rate", learning_rate, at_least=0)
        for name, check in _COMMON_CHECKS.items():
            if kwargs.get(name) is not None:
                kwargs[name] = check(name, kwargs[name])
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._exact_rate = learning_rate if isinstance(learning_rate, float) else None
        self.scalar_dtype = precision.floatx()
        self._may_overflow = keras.config.dtype_policy().compute_dtype == "float16"

    def rule(self, g: Tensor, *slots: Tensor, **scalars: Tensor) -> tuple[Tensor, ...]:
        """Returns what to add to the weight, followed by the new value of each slot."""
        raise NotImplementedError

    def scalars(self, step: Tensor) -> Scalars:
        """The rule's keyword arguments for the update that follows `step` earlier ones."""
        return {"lr": self.value_at(rate_setting(self), step)}

    def shared_state(self, scalars: Scalars) -> Assignments:
        """New values for state that belongs to no single weight."""
        return []

    def value_at(self, setting: Any, step: Tensor) -> Tensor:
        return schedules.value_at(setting, step, self.scalar_dtype)

    @property
    def learning_rate(self) -> Tensor:
        rate = rate_setting(self)
        return rate if isinstance(rate, keras.Variable) else self.value_at(rate, self.iterations)

    @learning_rate.setter
    def learning_rate(self, value: Rate) -> None:
        keras.optimizers.Optimizer.learning_rate.fset(self, value)
        self._exact_rate = value if isinstance(value, float) else None

    def check_weights(self, weights: Sequence[Any]) -> None:
        for weight in weights:
            if _dtype(weight) in ("float16", "bfloat16"):
                raise ValueError(
                    f"The weight '{getattr(weight, 'path', weight.name)}' is stored in "
                    f"{_dtype(weight)}, where small updates round away. Use the dtype policy "
                    "'mixed_float16' or 'mixed_bfloat16', which keep weights in float32."
                )

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(variables)
        self.check_weights(variables)
        self.scalar_dtype = "float64" if "float64" in map(_dtype, variables) else "float32"
        rate = rate_setting(self)
        if isinstance(rate, keras.Variable) and rate.dtype != self.scalar_dtype:
            value = rate.numpy()
            if self._exact_rate is not None and np.array(self._exact_rate, rate.dtype) == value:
                value = self._exact_rate
            self.replace_rate_variable(float(value), self.scalar_dtype)
        super().build(variables)
        self._slots = [self.add_optimizer_variables(variables, name) for name in self.slots]

    def slots_of(self, weight: Any) -> list[keras.Variable]:
        """The weight's state, in the order of `slots`."""
        position = self.position_of(weight)
        if position is None:
            raise ValueError(
                f"Unknown variable '{getattr(weight, 'path', weight.name)}': this optimizer was "
                "built for other weights. After unfreezing a layer or changing the model, "
                "compile it again with a new optimizer."
            )
        return [slot[position] for slot in self._slots]

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        """Takes one step, or adds to the accumulated gradient if no step is due."""
        if len(grads) == 0:
            return
        if trainable_variables is None and not self.built:
            raise ValueError("Pass `trainable_variables`, or call `build(variables)` first.")
        weights = list(
            self.weights_in_training if trainable_variables is None else trainable_variables
        )
        if len(grads) != len(weights):
            raise ValueError(f"Got {len(grads)} gradients for {len(weights)} variables.")
        with keras.name_scope(self.name, caller=self):
            self.build(weights)
            grads, weights = self.trainable_pairs(grads, weights)
            # Keras's loss scaler looks for an overflow on the first replica only.
            skips = tensors.replicas() > 1 and self._may_overflow
            gradients = [
                self._prepared(tensors.to_dense(g) if skips else g, w)
                for g, w in zip(tensors.sum_over_replicas(grads), weights, strict=True)
            ]
            update = self._accumulate if self.gradient_accumulation_steps else self._update
            assignments = update(gradients, weights)
            if skips:
                finite = ops.all(ops.stack([ops.all(ops.isfinite(g)) for g in gradients]))
                assignments = _only_if(finite, assignments)
            for variable, value in assignments:
                if isinstance(value, Increment):
                    tensors.add(variable, value)
                else:
                    variable.assign(value)
        self.calls.assign_add(ops.cast(finite, self.calls.dtype) if skips else 1)

    def _prepared(self, gradient: Tensor, weight: Any) -> Tensor | SparseRows:
        """The unscaled gradient in the weight's dtype, by rows if no other row would change."""
        self.slots_of(weight)
        every_row_changes = (
            not self.rests_without_gradient
            or self.gradient_accumulation_steps
            or not self._follows_the_rule_alone(weight)
        )
        rows = None if every_row_changes else tensors.as_rows(gradient, weight)
        values = rows.values if rows else tensors.to_dense(gradient)
        values = ops.convert_to_tensor(values, _dtype(weight))
        if self.loss_scale_factor is not None:
            values = values / self.loss_scale_factor
        return rows._replace(values=values) if rows else values

    def _follows_the_rule_alone(self, weight: Any) -> bool:
        return not (self.use_ema or self.decays(weight) or weight.constraint is not None)

    def _accumulate(self, gradients: list[Tensor], weights: list[Any]) -> Assignments:
        batches = self.gradient_accumulation_steps
        accumulators = [self.accumulator_of(w) for w in weights]
        totals = [_read(a) + g for a, g in zip(accumulators, gradients, strict=True)]
        due = ops.equal((self.calls + 1) % batches, 0)
        updated = self._update([total / batches for total in totals], weights)
        return _only_if(due, updated) + [
            (a, ops.where(due, ops.zeros_like(total), total))
            for a, total in zip(accumulators, totals, strict=True)
        ]

    def _update(self, gradients: list[Tensor | SparseRows], weights: list[Any]) -> Assignments:
        step = _read(self.iterations)
        scalars = self.scalars(step)
        averages = {self.position_of(w): average for w, average in moving_averages(self)}
        assignments = self.shared_state(scalars)
        clipped = self._clipped([g.values if isinstance(g, SparseRows) else g for g in gradients])
        for weight, gradient, g in zip(weights, gradients, clipped, strict=True):
            slots = self.slots_of(weight)
            own = {name: ops.cast(value, _dtype(weight)) for name, value in scalars.items()}
            if isinstance(gradient, SparseRows):
                assignments += self._by_rows(weight, gradient._replace(values=g), own)
                continue
            change, *new = self.rule(g, *map(_read, slots), **own)
            assignments += zip(slots, new, strict=True)
            if self._follows_the_rule_alone(weight):
                assignments.append((weight, Increment(change)))
                continue
            w = _read(weight)
            if self.decays(weight):
                w = w - w * (own["lr"] * self.weight_decay)
            w = w + change
            if weight.constraint is not None:
                w = weight.constraint(w)
            if self.use_ema:
                average = averages[self.position_of(weight)]
                w, mean = self._averaged(w, _read(average), step)
                assignments.append((average, mean))
            assignments.append((weight, w))
        return assignments

    def _by_rows(self, weight: Any, gradient: SparseRows, scalars: Scalars) -> Assignments:
        """What a zero gradient does to all rows, and then what the real one adds to its own."""
        slots, zero = self.slots_of(weight), ops.zeros((), _dtype(weight))
        idle = [tensors.read_rows(slot, gradient.indices) for slot in slots]
        change, *new = self.rule(gradient.values, *idle, **scalars)
        faded: Assignments = []
        if self.slots_fade:
            faded += zip(slots, self.rule(zero, *map(_read, slots), **scalars)[1:], strict=True)
            idle = list(self.rule(zero, *idle, **scalars)[1:])
        changes = [change, *(after - before for before, after in zip(idle, new, strict=True))]
        increments = [Increment(values, gradient.indices) for values in changes]
        return [*faded, *zip([weight, *slots], increments, strict=True)]

    def _clipped(self, gradients: list[Tensor]) -> list[Tensor]:
        if self.clipvalue:
            return clipping.by_value(gradients, self.clipvalue)
        if self.clipnorm:
            return [clipping.by_norm([g], self.clipnorm, _dtype(g))[0] for g in gradients]
        if self.global_clipnorm:
            return clipping.by_norm(gradients, self.global_clipnorm, self.scalar_dtype)
        return gradients

    def _averaged(self, w: Tensor, mean: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and its Polyak average (section 8.7.3), which starts at the first iterate."""
        decay = ops.cast(step > 0, _dtype(w)) * self.ema_momentum
        mean = decay * mean + (1 - decay) * w
        if self.ema_overwrite_frequency:
            w = ops.where(ops.equal((step + 1) % self.ema_overwrite_frequency, 0), mean, w)
        return w, mean

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Puts the Polyak averages into the weights, if there are any yet."""
        if self.use_ema and int(_read(self.iterations)) > 0:
            wanted = {self.position_of(weight) for weight in var_list}
            for weight, average in moving_averages(self):
                if self.position_of(weight) in wanted:
                    weight.assign(average)

    def load_own_variables(self, store: Any) -> None:
        """Keras loads a `mixed_float16` model without its loss scaler, whose state comes first."""
        surplus = len(store.keys()) - len(self.variables)
        if surplus == _LOSS_SCALER_VARIABLES and store[str(surplus - 1)].shape == ():
            store = {str(i): store[str(i + surplus)] for i in range(len(self.variables))}
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self.settings}
        return super().get_config() | keras.saving.serialize_keras_object(own)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))


def _limit(name: str, value: Any) -> float:
    return checks.number(name, value, above=0, hint="Leave it out to turn it off.")


_COMMON_CHECKS = {
    "clipnorm": _limit,
    "clipvalue": _limit,
    "global_clipnorm": _limit,
    "loss_scale_factor": _limit,
    "weight_decay": lambda name, value: checks.number(name, value, at_least=0),
    "ema_momentum": lambda name, value: checks.number(name, value, at_least=0, at_most=1),
    "gradient_accumulation_steps": lambda name, value: checks.integer(name, value, at_least=2),
}
