"""`protocol.Tensors` on backends other than TensorFlow: one replica, and dense gradients."""

from collections.abc import Callable
from typing import Any

from keras import ops

from .types import Increment, Tensor


def handle(variable: Any) -> Any:
    return variable


def read(variable: Any) -> Tensor:
    return ops.copy(variable.value)


def to_dense(gradient: Tensor) -> Tensor:
    return ops.convert_to_tensor(gradient, sparse=False)


def as_rows(gradient: Tensor, weight: Any) -> None:
    return None


def read_rows(variable: Any, indices: Tensor) -> Tensor:
    return ops.take(variable, indices, axis=0)


def add(variable: Any, increment: Increment) -> None:
    variable.assign_add(increment.values)


def words_of(value: Tensor) -> Tensor:
    value = ops.ravel(value)
    return (value if value.dtype.itemsize >= 4 else ops.cast(value, "float32")).view("uint32")


def fused(function: Callable[..., Any], *arguments: Tensor) -> Any:
    return function(*arguments)


compiled_update = fused


def replica_group() -> None:
    return None


def replicas() -> int:
    return 1


def sum_over_replicas(values: list[Tensor]) -> list[Tensor]:
    return values


def stack_over_replicas(values: list[Tensor]) -> list[Tensor]:
    return [value[None] for value in values]


def row_offset(rows: Tensor) -> Tensor:
    return 0
