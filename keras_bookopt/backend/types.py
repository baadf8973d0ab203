"""What all backends share."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Tensor: TypeAlias = Any
Logs: TypeAlias = dict[str, Tensor]
Step: TypeAlias = Callable[[Any], Logs]


class Rows(NamedTuple):
    """A gradient that is zero outside some rows.

    A repeated index holds the row's whole gradient once and zeros elsewhere, so that
    `values` has the norm of the dense gradient and a shape known at compile time.
    """

    indices: Tensor
    values: Tensor


class Increment(NamedTuple):
    """What to add to a variable, or to some of its rows."""

    values: Tensor
    indices: Tensor = None


Plan: TypeAlias = Literal["xla", "graph", "eager"]
"""How steps run: compiled by XLA, as a TensorFlow graph, or operation by operation."""


class Repetition(NamedTuple):
    """A step to be called again and again, on batches gathered from data on the device.

    Attributes:
        step: Changes variables and returns its logs.
        data_spec: The spec of the data that calls will pass.
        rows_shape: The (steps, batch size) of the table of rows that calls will pass, or None
            if each step takes all the data.
        plan: None lets the step's operations decide.
        variables: The Keras variables that the step is known to use. Tracing finds any others.
        guarded: Whether to back up the variables before a call, and check them after it.
        unwatched: Variables that may become NaN without harm, such as those of metrics.
        record: If not 0, the logs are those of each step, and a call runs at most so many.
        halted: Ends a call early when it returns true.
    """

    step: Step
    data_spec: Any
    rows_shape: tuple[int, int] | None
    plan: Plan | None
    variables: Sequence[Any]
    guarded: bool
    unwatched: Sequence[Any]
    record: int = 0
    halted: Callable[[], Tensor] | None = None


class Traced(NamedTuple):
    """A function traced once for several calls, and the variables that it reads.

    `variables` is None when running eagerly, where they can't be known.
    """

    function: Callable[..., Any]
    variables: list[Any] | None
    draws_random_numbers: bool = False


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Outcome(NamedTuple):
    """What one call of a compiled loop did."""

    steps: int
    logs: dict[str, Tensor]
    finite: bool
    backup: list[Tensor]
