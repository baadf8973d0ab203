"""`protocol.Tensors` on TensorFlow: replicas, sparse gradients, and XLA inside a graph."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ..protocol import ReplicaGroup
from ..types import Increment, SparseRows, Tensor

_WORTH_FUSING = 1 << 19


class TraceState(NamedTuple):
    """What the step that this thread is tracing may do.

    Attributes:
        may_fuse: Whether large pure functions in it may use XLA.
        may_compile_update: Whether a replica's weight update may use XLA.
        group: The replicas that all run it, if there are several.
        rows_are_divided: Whether the rows at hand are one replica's part of the batch.
    """

    may_fuse: bool = False
    may_compile_update: bool = False
    group: ReplicaGroup | None = None
    rows_are_divided: bool = False


_state: contextvars.ContextVar[TraceState | None] = contextvars.ContextVar("trace", default=None)


def _current() -> TraceState:
    return _state.get() or TraceState()


@contextlib.contextmanager
def tracing_with(**changes: Any) -> Iterator[None]:
    """Changes fields of this thread's `TraceState` for a while."""
    token = _state.set(_current()._replace(**changes))
    try:
        yield
    finally:
        _state.reset(token)


def handle(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def read(variable: Any) -> Tensor:
    return tf.convert_to_tensor(handle(variable))


def to_dense(gradient: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(
            gradient.values, gradient.indices, gradient.dense_shape[0]
        )
    return gradient


def as_rows(gradient: Tensor, weight: Any) -> SparseRows | None:
    if not isinstance(gradient, tf.IndexedSlices):
        return None
    # XLA compiles `tf.unique` badly, sorts slowly, and searches a sorted list in quadratic time.
    indices, count = gradient.indices, tf.size(gradient.indices)
    first_use = tf.math.unsorted_segment_min(tf.range(count), indices, weight.shape[0])
    values = tf.math.unsorted_segment_sum(gradient.values, tf.gather(first_use, indices), count)
    return SparseRows(indices, values)


def read_rows(variable: Any, indices: Tensor) -> Tensor:
    return tf.gather(handle(variable), indices)


def add(variable: Any, increment: Increment) -> None:
    if increment.indices is None:
        handle(variable).assign_add(increment.values)
    else:
        handle(variable).scatter_add(tf.IndexedSlices(increment.values, increment.indices))


def words_of(value: Tensor) -> Tensor:
    value = tf.convert_to_tensor(value)
    if value.dtype.size < 4:
        value = tf.cast(value, tf.float32)
    return tf.reshape(tf.bitcast(value, tf.uint32), [-1])


def fused(function: Callable[..., Any], *arguments: Tensor) -> Any:
    """A step with convolutions runs as a graph, which passes over memory for each operation."""
    large = (arguments[0].shape.num_elements() or 0) > _WORTH_FUSING
    if large and _current().may_fuse and replicas() == 1:
        function = tf.function(function, jit_compile=True, autograph=False)
    return function(*arguments)


def compiled_update(function: Callable[..., Any], *arguments: Any) -> Any:
    if _current().may_compile_update:
        function = tf.function(function, jit_compile=True, autograph=False)
    return function(*arguments)


def replica_group() -> ReplicaGroup | None:
    return _current().group


def _replica_context() -> Any:
    """Ours in `keras_bookopt.fit`, and TensorFlow's in `Model.fit`."""
    state = _current()
    return state.group if state.rows_are_divided else tf.distribute.get_replica_context()


def replicas() -> int:
    context = _replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def sum_over_replicas(values: list[Tensor]) -> list[Tensor]:
    return values if replicas() == 1 else _replica_context().all_reduce("SUM", values)


def stack_over_replicas(values: list[Tensor]) -> list[Tensor]:
    is_own = tf.equal(tf.range(replicas()), _replica_context().replica_id_in_sync_group)
    return sum_over_replicas(
        [
            tf.where(tf.reshape(is_own, [-1] + [1] * v.shape.rank), v, tf.zeros((), v.dtype))
            for v in values
        ]
    )


def row_offset(rows: Tensor) -> Tensor:
    if replicas() == 1:
        return 0
    # Collectives on GPUs take floats but not int32.
    (counts,) = stack_over_replicas([tf.cast(rows, tf.float32)])
    earlier = tf.range(replicas()) < _replica_context().replica_id_in_sync_group
    return tf.reduce_sum(tf.cast(counts, tf.int32) * tf.cast(earlier, tf.int32))
