"""The private state of Keras's variables."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from .access import private, private_import, set_private


@contextlib.contextmanager
def deferring_variables() -> Iterator[None]:
    """Variables made inside get their memory at the end, and never if an error is raised."""
    forget = private_import("keras.src.backend.common.global_state", "set_global_attribute")
    with keras.StatelessScope():
        try:
            yield
        except BaseException:
            forget("uninitialized_variables", [])
            raise


def contents_of(variables: Sequence[keras.Variable]) -> list[Any]:
    """Returns the arrays that JAX variables hold, whatever stateless scope is open."""
    return [private(variable, "_value") for variable in variables]


def replace_contents(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    """Assigns JAX variables without the checks and casts of `assign`, which take longer."""
    for variable, value in zip(variables, values, strict=True):
        set_private(variable, "_value", value)
