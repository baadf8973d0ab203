"""Replicas, sparse gradients and fusion on TensorFlow."""

import contextvars
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from .types import Increment, Rows, Tensor

may_fuse = contextvars.ContextVar("may_fuse", default=False)
"""Set while a step is traced that is allowed to use XLA."""

between_sums = contextvars.ContextVar("between_sums", default=False)
"""Set while a replica's step is traced that may use XLA where it has no sums."""

current_team: contextvars.ContextVar[Any] = contextvars.ContextVar("team", default=None)
shared_among: contextvars.ContextVar[Any] = contextvars.ContextVar("shared_among", default=None)

_WORTH_FUSING = 1 << 19


def in_one_piece(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that sums nothing over replicas, under XLA if the step allows it."""
    if between_sums.get():
        function = tf.function(function, jit_compile=True, autograph=False)
    return function(*arguments)


def fused(function: Callable[..., Any], *arguments: Tensor) -> Any:
    """Calls a pure function, under XLA if its first argument is large and the step allows it.

    A step with convolutions runs as a graph, which makes a pass over memory for each operation.
    """
    if (
        may_fuse.get()
        and replicas() == 1
        and (arguments[0].shape.num_elements() or 0) > _WORTH_FUSING
    ):
        function = tf.function(function, jit_compile=True, autograph=False)
    return function(*arguments)


def team() -> Any:
    """The replicas that each run the calling code on the same batch, if there are several."""
    return current_team.get()


def _context() -> Any:
    return shared_among.get() or tf.distribute.get_replica_context()


def replicas() -> int:
    """Among how many replicas the rows at hand are divided."""
    return 1 if _context() is None else _context().num_replicas_in_sync


def sum_over_replicas(values: list[Tensor]) -> list[Tensor]:
    """Sums each value over those replicas. Gradients flow through the sum."""
    return values if replicas() == 1 else _context().all_reduce("SUM", values)


def stack_over_replicas(values: list[Tensor]) -> list[Tensor]:
    """Each value of every replica, along a new first axis."""
    own = tf.equal(tf.range(replicas()), _context().replica_id_in_sync_group)
    return sum_over_replicas(
        [
            tf.where(tf.reshape(own, [-1] + [1] * v.shape.rank), v, tf.zeros((), v.dtype))
            for v in values
        ]
    )


def row_offset(rows: Tensor) -> Tensor:
    """Where this replica's `rows` start in the global batch."""
    if replicas() == 1:
        return 0
    # Collectives on GPUs take floats but not int32.
    (counts,) = stack_over_replicas([tf.cast(rows, tf.float32)])
    earlier = tf.range(replicas()) < _context().replica_id_in_sync_group
    return tf.reduce_sum(tf.cast(counts, tf.int32) * tf.cast(earlier, tf.int32))


def to_dense(gradient: Tensor) -> Tensor:
    """The gradient as an ordinary tensor, with repeated rows summed."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(
            gradient.values, gradient.indices, gradient.dense_shape[0]
        )
    return gradient


def as_rows(gradient: Tensor, weight: Any) -> Rows | None:
    """A sparse gradient with its repeated rows summed; None for a dense one."""
    if not isinstance(gradient, tf.IndexedSlices):
        return None
    # XLA compiles `tf.unique` badly, sorts slowly, and searches a sorted list in quadratic time.
    indices, count = gradient.indices, tf.size(gradient.indices)
    places = tf.math.unsorted_segment_min(tf.range(count), indices, weight.shape[0])
    # XLA would give an id beyond the table the place of the nearest row. A negative one drops it.
    first = tf.where((indices >= 0) & (indices < weight.shape[0]), tf.gather(places, indices), -1)
    return Rows(indices, tf.math.unsorted_segment_sum(gradient.values, first, count))


def handle(variable: Any) -> tf.Variable:
    """What stands for a variable in the lists that tracing gives."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def read_rows(variable: Any, indices: Tensor) -> Tensor:
    """Reads some rows of a variable. `keras.ops.take` would copy all of it first."""
    return tf.gather(handle(variable), indices)


def add(variable: Any, increment: Increment) -> None:
    """In place, where Keras's `assign_add` would make a new array."""
    if increment.indices is None:
        handle(variable).assign_add(increment.values)
    else:
        handle(variable).scatter_add(tf.IndexedSlices(increment.values, increment.indices))


def words_of(value: Tensor) -> Tensor:
    """The bits of a numeric tensor, as a vector of uint32."""
    value = tf.convert_to_tensor(value)
    if value.dtype.size < 4:
        value = tf.cast(value, tf.float32)
    return tf.reshape(tf.bitcast(value, tf.uint32), [-1])
