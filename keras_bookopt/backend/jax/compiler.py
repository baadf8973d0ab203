"""`protocol.Compiler` on JAX, where Keras's steps take and return the variables' values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from ...compat.models import uses_keras_method
from ...support.errors import InputError
from ..protocol import Loop
from ..scopes import VariableScope
from ..types import Batch, Logs, LoopSpec, Step, Tensor
from .loop import JaxLoop


def loop(spec: LoopSpec) -> Loop:
    return JaxLoop(spec)


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function)


def overrides_step(model: keras.Model, name: str) -> bool:
    return not all(uses_keras_method(model, part) for part in (name, "compute_loss_and_updates"))


def _state_groups(model: keras.Model, trains: bool) -> list[list[keras.Variable]]:
    """Returns the variables behind the state that Keras's steps take."""
    optimizer = [model.optimizer.variables] if trains else []
    return [
        model.trainable_variables,
        model.non_trainable_variables,
        *optimizer,
        model.metrics_variables,
    ]


def _values(variables: Sequence[keras.Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def _assign(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def call_keras_step(
    model: keras.Model, method: Callable[..., Any], batch: Batch, trains: bool
) -> Logs:
    groups = _state_groups(model, trains)
    logs, state = method(tuple(map(_values, groups)), batch)
    for group, values in zip(groups, state, strict=True):
        _assign(group, values)
    return logs


def as_keras_step(model: keras.Model, step: Step, rows: int | None, *arguments: Any) -> Any:
    (state, batch), groups = arguments, _state_groups(model, trains=True)
    pairs = zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True)
    with VariableScope(pairs):
        return step(batch), tuple(map(_values, groups))


def apply_gradients(
    optimizer: keras.Optimizer, gradients: list[Tensor | None], weights: list[Any]
) -> None:
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer.apply(gradients, weights)
        return
    # Its `apply` assigns variables inside a branch, which JAX does not allow.
    new = optimizer.stateless_apply(_values(optimizer.variables), gradients, _values(weights))
    _assign([*weights, *optimizer.variables], [*new[0], *new[1]])


def load_saved_model(path: str) -> Callable[..., Any]:
    raise InputError("A SavedModel needs KERAS_BACKEND=tensorflow.")
