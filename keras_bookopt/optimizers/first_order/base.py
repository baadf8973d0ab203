"""Everything that first-order optimizers share, so that each states only its rule."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

import keras
from keras import ops

from ... import schedules
from ...backend import SparseRows, Tensor, tensors
from ...backend.types import Increment
from ...compat.optimizers import (
    UPDATE_HOOKS,
    OptimizerInternals,
    moving_averages,
    rate_setting,
    set_rate_dtype,
)
from ...support import checks, precision
from . import clipping

NumberOrSchedule: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule
Scalars = dict[str, Tensor]
Assignments = list[tuple[Any, Tensor | Increment]]

# How many variables a `LossScaleOptimizer` has besides those of the optimizer inside it.
_LOSS_SCALER_VARIABLES = 4


def _dtype(variable: Any) -> str:
    return keras.backend.standardize_dtype(variable.dtype)


def _value(variable: Any) -> Tensor:
    """Returns the value of a Keras variable, of the backend's own variable, or of a tensor."""
    return ops.cast(variable, variable.dtype) if ops.is_tensor(variable) else variable.value


def _only_if(condition: Tensor, assignments: Assignments) -> Assignments:
    """Returns assignments that change nothing unless the condition holds.

    They select between values, because JAX and tf.distribute restrict assignments in a branch.
    """
    return [
        (variable, value._replace(values=ops.where(condition, value.values, 0)))
        if isinstance(value, Increment)
        else (variable, ops.where(condition, value, _value(variable)))
        for variable, value in assignments
    ]


def _assign(assignments: Assignments) -> None:
    for variable, value in assignments:
        if isinstance(value, Increment):
            tensors.add(variable, value)
        else:
            variable.assign(value)


def _cast_all(scalars: Scalars, dtype: str) -> Scalars:
    return {name: ops.cast(value, dtype) for name, value in scalars.items()}


def _checked_common_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuses values that Keras would accept and then ignore, such as a clipping limit of 0."""
    checked = dict(arguments)
    for name, value in arguments.items():
        if value is None:
            continue
        if name in ("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"):
            checked[name] = checks.number(name, value, above=0, hint="Leave it out to turn it off.")
        elif name == "weight_decay":
            checked[name] = checks.number(name, value, at_least=0)
        elif name == "ema_momentum":
            checked[name] = checks.number(name, value, at_least=0, at_most=1)
        elif name == "gradient_accumulation_steps":
            checked[name] = checks.integer(name, value, at_least=2)
    return checked


class FirstOrderOptimizer(OptimizerInternals):
    """Runs a rule on each weight, with Keras's common arguments around it.

    One update sums the gradient over repeated sparse rows, replicas and accumulated batches,
    then clips it, decays the weights, applies the rule and the constraints, and last moves the
    Polyak average. Schedules count updates, not accumulated batches.

    A subclass names its `slots` and `settings` and writes `rule`. All new values are computed
    first and assigned together, so Keras's hooks for one weight at a time, such as `update_step`,
    are not called. Overriding one of them is an error.

    Args:
        learning_rate: A number or a schedule.
        **kwargs: Keras's common arguments: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.
    """

    slots: ClassVar[tuple[str, ...]] = ()
    """The state kept for each weight, all starting at zero."""

    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that `get_config` adds to Keras's."""

    zero_gradient_keeps_weight: ClassVar[bool] = False
    """Whether a zero gradient moves no weight. A sparse gradient then updates only its rows."""

    zero_gradient_changes_slots: ClassVar[bool] = False
    """Whether the slots of the other rows must still be updated, as a moving average must."""

    def __init__(self, learning_rate: NumberOrSchedule, **kwargs: Any) -> None:
        if not callable(learning_rate):
            learning_rate = checks.number("learning_rate", learning_rate, at_least=0)
        kwargs = _checked_common_arguments(kwargs)
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._refuse_unused_overrides()
        # Keras rounds the learning rate to `floatx`, but float64 weights need all its digits.
        self._unrounded_learning_rate = learning_rate if isinstance(learning_rate, float) else None
        self.scalar_dtype = precision.floatx()
        self._may_overflow = keras.config.dtype_policy().compute_dtype == "float16"

    def rule(self, g: Tensor, *slots: Tensor, **scalars: Tensor) -> tuple[Tensor, ...]:
        """Returns a tuple: what to add to the weight, and then the new value of each slot.

        Args:
            g: The weight's gradient, summed and clipped.
            *slots: The weight's state, in the order of `slots`.
            **scalars: What `scalars` returns. By default that is `lr`, the learning rate.
        """
        raise NotImplementedError

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Any) -> None:
        """Applies the rule alone to one weight of a built optimizer, as Keras's method does.

        It does not clip, decay, average or count a step: `apply` does all of that.
        """
        dtype, slots = _dtype(variable), self.slots_of(variable)
        scalars = self.scalars(_value(self.iterations))
        scalars["lr"] = ops.convert_to_tensor(learning_rate, dtype)
        g = ops.convert_to_tensor(tensors.to_dense(gradient), dtype)
        change, *new_slots = self._run_rule(g, map(_value, slots), _cast_all(scalars, dtype))
        _assign([*zip(slots, new_slots, strict=True), (variable, Increment(change))])

    def _run_rule(self, g: Tensor, slots: Iterable[Tensor], scalars: Scalars) -> Sequence[Tensor]:
        result = self.rule(g, *slots, **scalars)
        # A bare tensor would be unpacked into its rows.
        if not isinstance(result, tuple | list) or len(result) != 1 + len(self.slots):
            raise TypeError(
                f"{type(self).__name__}.rule must return a tuple of the weight's change and then "
                f"a new value for each of slots={self.slots}, as in `return (-lr * g,)`."
            )
        return result

    def _refuse_unused_overrides(self) -> None:
        self.refuse_overrides(
            UPDATE_HOOKS,
            FirstOrderOptimizer,
            "Override `rule` to change the update, `scalars` to change the learning rate, or "
            "`apply` to change the gradients.",
        )

    def scalars(self, step: Tensor) -> Scalars:
        """Returns the rule's keyword arguments, given the number of updates made so far."""
        return {"lr": self.value_at(rate_setting(self), step)}

    def shared_state(self, scalars: Scalars) -> Assignments:
        """Returns new values for the variables that belong to no single weight."""
        return []

    def value_at(self, setting: Any, step: Tensor) -> Tensor:
        return schedules.value_at(setting, step, self.scalar_dtype)

    @property
    def learning_rate(self) -> Tensor:
        rate = rate_setting(self)
        return rate if isinstance(rate, keras.Variable) else self.value_at(rate, self.iterations)

    @learning_rate.setter
    def learning_rate(self, value: NumberOrSchedule) -> None:
        keras.optimizers.Optimizer.learning_rate.fset(self, value)
        self._unrounded_learning_rate = value if isinstance(value, float) else None

    def check_weights(self, weights: Sequence[Any]) -> None:
        """Refuses weights that can't be trained, before anything is allocated."""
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
        set_rate_dtype(self, self.scalar_dtype, self._unrounded_learning_rate)
        super().build(variables)
        self._slots = [self.add_optimizer_variables(variables, name) for name in self.slots]

    def slots_of(self, weight: Any) -> list[keras.Variable]:
        """Returns the weight's state, in the order of `slots`."""
        if not self.built:
            raise ValueError("This optimizer has no state yet. Call `build(variables)` first.")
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
        self._refuse_unused_overrides()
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
            checks_overflow = tensors.replicas() > 1 and self._may_overflow
            gradients = [
                self._prepare_gradient(tensors.to_dense(g) if checks_overflow else g, w)
                for g, w in zip(tensors.sum_over_replicas(grads), weights, strict=True)
            ]
            update = self._accumulate if self.gradient_accumulation_steps else self._update
            assignments = update(gradients, weights)
            if checks_overflow:
                finite = ops.all(ops.stack([ops.all(ops.isfinite(g)) for g in gradients]))
                assignments = _only_if(finite, assignments)
            _assign(assignments)
        self.calls.assign_add(ops.cast(finite, self.calls.dtype) if checks_overflow else 1)

    def _prepare_gradient(self, gradient: Tensor, weight: Any) -> Tensor | SparseRows:
        """Returns the unscaled gradient in the weight's dtype, sparse if only its rows change."""
        self.slots_of(weight)  # Refuses a weight that the optimizer was not built for.
        every_row_changes = (
            not self.zero_gradient_keeps_weight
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
        """Returns whether the weight has no Polyak average, no decay and no constraint."""
        return not (self.use_ema or self.decays(weight) or weight.constraint is not None)

    def _accumulate(self, gradients: list[Tensor], weights: list[Any]) -> Assignments:
        batches = self.gradient_accumulation_steps
        accumulators = [self.accumulator_of(w) for w in weights]
        totals = [_value(a) + g for a, g in zip(accumulators, gradients, strict=True)]
        due = ops.equal((self.calls + 1) % batches, 0)
        updated = self._update([total / batches for total in totals], weights)
        return _only_if(due, updated) + [
            (a, ops.where(due, ops.zeros_like(total), total))
            for a, total in zip(accumulators, totals, strict=True)
        ]

    def _update(self, gradients: list[Tensor | SparseRows], weights: list[Any]) -> Assignments:
        step = _value(self.iterations)
        scalars = self.scalars(step)
        averages = {self.position_of(w): average for w, average in moving_averages(self)}
        assignments = self.shared_state(scalars)
        clipped = self._clip([g.values if isinstance(g, SparseRows) else g for g in gradients])
        for weight, gradient, g in zip(weights, gradients, clipped, strict=True):
            slots = self.slots_of(weight)
            own_scalars = _cast_all(scalars, _dtype(weight))
            if isinstance(gradient, SparseRows):
                assignments += self._update_rows(weight, gradient._replace(values=g), own_scalars)
                continue
            change, *new_slots = self._run_rule(g, map(_value, slots), own_scalars)
            assignments += zip(slots, new_slots, strict=True)
            if self._follows_the_rule_alone(weight):
                assignments.append((weight, Increment(change)))
                continue
            w = _value(weight)
            if self.decays(weight):
                w = w - w * (own_scalars["lr"] * self.weight_decay)
            w = w + change
            if weight.constraint is not None:
                w = weight.constraint(w)
            if self.use_ema:
                average = averages[self.position_of(weight)]
                w, mean = self._polyak_average(w, _value(average), step)
                assignments.append((average, mean))
            assignments.append((weight, w))
        return assignments

    def _update_rows(self, weight: Any, gradient: SparseRows, scalars: Scalars) -> Assignments:
        """Updates all rows for a zero gradient, and adds the difference for the rows with one."""
        slots, zero = self.slots_of(weight), ops.zeros((), _dtype(weight))
        old_rows = [tensors.read_rows(slot, gradient.indices) for slot in slots]
        change, *new_rows = self._run_rule(gradient.values, old_rows, scalars)
        all_rows: Assignments = []
        if self.zero_gradient_changes_slots:
            _, *decayed = self._run_rule(zero, map(_value, slots), scalars)
            all_rows += zip(slots, decayed, strict=True)
            _, *old_rows = self._run_rule(zero, old_rows, scalars)
        changes = [change, *(new - old for old, new in zip(old_rows, new_rows, strict=True))]
        increments = [Increment(values, gradient.indices) for values in changes]
        return [*all_rows, *zip([weight, *slots], increments, strict=True)]

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        if self.clipvalue:
            return clipping.by_value(gradients, self.clipvalue)
        if self.clipnorm:
            return [clipping.by_norm([g], self.clipnorm, _dtype(g))[0] for g in gradients]
        if self.global_clipnorm:
            return clipping.by_norm(gradients, self.global_clipnorm, self.scalar_dtype)
        return gradients

    def _polyak_average(self, w: Tensor, mean: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weight and its average (section 8.7.3), which starts at the first iterate."""
        decay = ops.cast(step > 0, _dtype(w)) * self.ema_momentum
        mean = decay * mean + (1 - decay) * w
        if self.ema_overwrite_frequency:
            w = ops.where(ops.equal((step + 1) % self.ema_overwrite_frequency, 0), mean, w)
        return w, mean

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Puts the Polyak averages into the weights, if there are any yet."""
        if self.use_ema and int(_value(self.iterations)) > 0:
            wanted = {self.position_of(weight) for weight in var_list}
            for weight, average in moving_averages(self):
                if self.position_of(weight) in wanted:
                    weight.assign(average)

    def load_own_variables(self, store: Any) -> None:
        """Skips a saved loss scaler's state, since Keras may load a model without the scaler."""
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
