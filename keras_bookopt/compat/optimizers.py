"""The private state of Keras's optimizers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from .access import overriding, private, set_private

# The methods and properties through which Keras's own `apply` updates the weights.
UPDATE_HOOKS = (
    "update_step",
    "assign",
    "assign_add",
    "assign_sub",
    "learning_rate",
    "_all_reduce_sum_gradients",
    "_apply_weight_decay",
    "_backend_apply_gradients",
    "_backend_increment_gradient_accumulators",
    "_backend_maybe_overwrite_model_variables",
    "_backend_reset_gradient_accumulators",
    "_backend_update_step",
    "_clip_by_norm",
    "_clip_gradients",
    "_distributed_tf_update_step",
    "_get_current_learning_rate",
    "_overwrite_model_variables_with_average_value",
    "_update_model_variables_moving_average",
)


class OptimizerInternals(keras.optimizers.Optimizer):
    """Gives public names to the state that `keras.optimizers.Optimizer` keeps to itself."""

    @property
    def calls(self) -> keras.Variable:
        """Counts calls of `apply`. `iterations` counts updates, which accumulation makes fewer."""
        return private(self, "_iterations")

    @property
    def weights_in_training(self) -> list[Any]:
        """The weights that the optimizer was built for."""
        return private(self, "_trainable_variables")

    def position_of(self, weight: Any) -> int | None:
        """Returns the weight's index in `weights_in_training`, or None if it is not there."""
        key = private(self, "_var_key")(weight)
        return private(self, "_trainable_variables_indices").get(key)

    def decays(self, weight: Any) -> bool:
        """Returns whether weight decay applies to this weight."""
        return bool(self.weight_decay) and private(self, "_use_weight_decay")(weight)

    def accumulator_of(self, weight: Any) -> keras.Variable:
        """Returns the variable that accumulates this weight's gradient over several batches."""
        return private(self, "_accumulated_gradients")[self.position_of(weight)]

    def trainable_pairs(self, gradients: Any, weights: Any) -> tuple[list[Any], list[Any]]:
        """Drops the weights without a gradient, and updates those that float8 layers overwrite."""
        gradients, weights = private(self, "_filter_empty_gradients")(gradients, weights)
        return private(self, "_overwrite_variables_directly_with_gradients")(gradients, weights)

    def refuse_overrides(self, hooks: Iterable[str], base: type, way_out: str) -> None:
        """Raises an error if a subclass of `base`, or this object, replaces one of the hooks."""
        for hook in hooks:
            if hook in vars(self) or getattr(type(self), hook, None) is not getattr(
                base, hook, None
            ):
                raise TypeError(
                    f"{type(self).__name__} overrides `{hook}`, which keras_bookopt's optimizers "
                    f"do not call, so it would have no effect. {way_out}"
                )


def set_rate_dtype(optimizer: keras.Optimizer, dtype: str, unrounded: float | None) -> None:
    """Gives the learning rate's variable a dtype. Keras uses `floatx`, whatever the weights are.

    The new variable holds `unrounded` if the old one holds that number, rounded.
    """
    old = rate_setting(optimizer)
    if not isinstance(old, keras.Variable) or old.dtype == dtype:
        return

    # `Model.fit` may build the optimizer while it traces, when only an initializer can read `old`.
    def initializer(shape: Any, dtype: str) -> Any:
        value = old.numpy()
        if unrounded is not None and np.array(unrounded, old.dtype) == value:
            value = unrounded
        return keras.ops.convert_to_tensor(float(value), dtype)

    private(optimizer, "_untrack_variable")(old)
    new = optimizer.add_variable((), initializer, dtype, old.aggregation, name=old.name)
    set_private(optimizer, "_learning_rate", new)


def updating_optimizers(optimizer: keras.Optimizer | None) -> list[keras.Optimizer]:
    """Returns the optimizers inside a `LossScaleOptimizer` or a `MultiOptimizer`, or itself."""
    if optimizer is None:
        return []
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return updating_optimizers(optimizer.inner_optimizer)
    # Older versions of Keras have no MultiOptimizer.
    several: Any = getattr(keras.optimizers, "MultiOptimizer", ())
    return list(optimizer.optimizers) if isinstance(optimizer, several) else [optimizer]


def optimizer_for(several: keras.Optimizer, weight: Any) -> keras.Optimizer:
    """Returns the optimizer to which a `MultiOptimizer` hands a weight."""
    return private(several, "_optimizer_map")(weight)


def decayed_weights(optimizer: keras.Optimizer) -> dict[int, bool]:
    """Returns whether each of its weights decays, which `exclude_from_weight_decay` can prevent."""
    weights = private(optimizer, "_trainable_variables") if optimizer.weight_decay else []
    decays = private(optimizer, "_use_weight_decay")
    return {position: bool(decays(weight)) for position, weight in enumerate(weights)}


def rate_setting(optimizer: keras.Optimizer) -> Any:
    """Returns the variable, schedule or function behind `optimizer.learning_rate`."""
    return private(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate")


def moving_averages(optimizer: keras.Optimizer | None) -> list[tuple[Any, keras.Variable]]:
    """Returns each weight that has a Polyak average, paired with that average."""
    return [
        (weight, average)
        for inner in updating_optimizers(optimizer)
        if inner.use_ema and inner.built
        for weight, average in zip(
            private(inner, "_trainable_variables"),
            private(inner, "_model_variables_moving_average"),
            strict=True,
        )
        if average is not None
    ]


@contextlib.contextmanager
def with_strategy(optimizer: keras.Optimizer | None, strategy: Any) -> Iterator[None]:
    """Makes an optimizer, and any inside it, use another `tf.distribute` strategy for a while."""
    inner = getattr(optimizer, "inner_optimizer", None)
    with contextlib.ExitStack() as stack:
        for item in filter(None, [optimizer, inner, *updating_optimizers(optimizer)]):
            stack.enter_context(overriding(item, "_distribution_strategy", strategy))
        yield
