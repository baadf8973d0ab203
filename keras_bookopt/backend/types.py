"""The values that pass between the library and its backends."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import keras

Tensor: TypeAlias = Any
"""A tensor of the backend in use."""

Batch: TypeAlias = Any
"""Tensors in tuples, lists and dicts, such as `(x, y)`. An optional input may be None."""

Spec: TypeAlias = Any
"""A `Batch` with a shape and a dtype in place of each tensor."""

Strategy: TypeAlias = Any
"""A `tf.distribute.Strategy`, or None for one device."""

Logs: TypeAlias = dict[str, Tensor]

Step: TypeAlias = Callable[[Batch], Logs]
"""Trains or evaluates on one batch, by assigning Keras variables, and returns the logs."""

Plan: TypeAlias = Literal["xla", "graph", "eager"]
"""How steps run: compiled by XLA, as a TensorFlow graph, or operation by operation."""


class SparseRows(NamedTuple):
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


class LoopSpec(NamedTuple):
    """A step to be called again and again, on batches gathered from data on the device.

    Attributes:
        step: The step.
        data_spec: The spec of the data that calls will pass.
        rows_shape: The (steps, batch size) of the table of row numbers that calls will pass, or
            None if each step takes all the data.
        plan: None lets the step's operations decide.
        variables: The Keras variables that the step is known to use. Tracing finds any others.
        check_finite: Whether to back up the variables before a call, and check them after it.
        unchecked: Variables that may become NaN without harm, such as those of metrics.
        logged_steps: If not 0, a call returns the logs of each step and runs at most so many.
        halted: Ends a call early when it returns true.
        strategy: Where the variables are.
        optimizer: The optimizer that the step calls, if any.
    """

    step: Step
    data_spec: Spec
    rows_shape: tuple[int, int] | None
    plan: Plan | None
    variables: Sequence[keras.Variable]
    check_finite: bool
    unchecked: Sequence[keras.Variable]
    logged_steps: int = 0
    halted: Callable[[], Tensor] | None = None
    strategy: Strategy = None
    optimizer: keras.Optimizer | None = None

    def batch_spec(self, tensor_spec: Callable[[tuple[Any, ...], Any], Any]) -> Spec:
        """Returns the spec of one step's batch, given the backend's `tensor_spec(shape, dtype)`."""
        if self.rows_shape is None:
            return self.data_spec
        rows = self.rows_shape[1]
        return keras.tree.map_structure(
            lambda s: None if s is None else tensor_spec((rows, *s.shape[1:]), s.dtype),
            self.data_spec,
        )


class LoopResult(NamedTuple):
    """What one call of a compiled loop did.

    Attributes:
        steps: How many steps ran.
        logs: Those of the last step, or of each if the spec has `logged_steps`.
        finite: Whether the loss and the checked variables are all finite.
        backup: The variables' values before the call, for `Loop.restore`.
        indices_valid: False if a step looked up an index that is out of range.
    """

    steps: int
    logs: Logs
    finite: bool
    backup: list[Tensor]
    indices_valid: bool = True


class TracedFunction(NamedTuple):
    """A function that was traced once for several calls.

    Attributes:
        function: What to call.
        variables: Those that it reads. None when running eagerly, where they can't be known.
        draws_random_numbers: Whether two calls on the same arguments may differ.
    """

    function: Callable[..., Any]
    variables: list[Any] | None
    draws_random_numbers: bool = False
