"""Backends other than TensorFlow: one replica, and gradients that are always dense."""

from collections.abc import Callable
from typing import Any

from keras import ops

from .types import Increment, Rows, Tensor


def team() -> Any:
    return None


def handle(variable: Any) -> Any:
    return variable


def words_of(value: Tensor) -> Tensor:
    value = ops.ravel(value)
    return (value if value.dtype.itemsize >= 4 else ops.cast(value, "float32")).view("uint32")


def replicas() -> int:
    return 1


def sum_over_replicas(values: list[Tensor]) -> list[Tensor]:
    return values


def row_offset(rows: Tensor) -> Tensor:
    return 0


def to_dense(gradient: Tensor) -> Tensor:
    return ops.convert_to_tensor(gradient, sparse=False)


def as_rows(gradient: Tensor, weight: Any) -> Rows | None:
    return None


def add(variable: Any, increment: Increment) -> None:
    variable.assign_add(increment.values)


def fused(function: Callable[..., Any], *arguments: Tensor) -> Any:
    return function(*arguments)
