"""Lets each replica of a strategy run an ordinary one-device program, with sums in between.

`tf.distribute` sums by pausing every replica's trace, which it can't do inside a loop, a branch
or a nested function. Here a replica sees plain variables and no strategy, and a sum is one
collective operation that may stand anywhere.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.ops import resource_variable_ops

from .. import keras_internals
from ..errors import WorkerError
from . import tf_data, tf_ops
from .types import Tensor

LEAST_PATIENCE = 600
"""Seconds that a sum waits for a worker, which may still be compiling or reading data."""

_PACKED_BELOW = 1 << 16

_LOST = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)


def is_tpu(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy)


def workers(strategy: Any) -> int:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def is_chief(strategy: Any) -> bool:
    return workers(strategy) == 1 or strategy.extended.should_checkpoint


@contextlib.contextmanager
def noticing_losses(strategy: Any) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if workers(strategy) == 1 or not (isinstance(error, _LOST) or "abort" in error.message):
            raise
        raise WorkerError(
            "Another worker has stopped or can't be reached. Start all the workers again to resume "
            "from the last checkpoint."
        ) from error


@contextlib.contextmanager
def _rounding_alike() -> Iterator[None]:
    """For calls traced inside. These rewrites reorder arithmetic, differently on each replica."""
    rewrites = ("constant_folding", "arithmetic_optimization")
    earlier = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options(dict.fromkeys(rewrites, False))
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({n: earlier.get(n, True) for n in rewrites})


@dataclass
class _Keys:
    """Numbers the sums alike on every replica. TensorFlow's own numbers start at 1."""

    first: int = 1 << 24
    unused: int = 1 << 24


_by_devices: dict[Any, _Keys] = {}


def _collective_sum(value: Tensor, size: int, group: int, key: int, timeout: float) -> Tensor:
    return tf.raw_ops.CollectiveReduceV2(
        input=value,
        group_size=size,
        group_key=group,
        instance_key=key,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
        timeout_seconds=timeout,
    )


def _timeout(strategy: Any) -> float:
    options = getattr(strategy.extended, "_communication_options", None)
    return max(getattr(options, "timeout_seconds", 0) or 0, LEAST_PATIENCE) * (
        workers(strategy) > 1
    )


@dataclass
class Team:
    """One replica's view of them all. It stands in for a `ReplicaContext`."""

    strategy: Any
    replica_id_in_sync_group: Tensor
    leads: bool
    """Whether it is the first replica of this process."""
    _key: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_replicas_in_sync = self.size = self.strategy.num_replicas_in_sync
        devices = [tf.DeviceSpec.from_string(d) for d in self.strategy.extended.worker_devices]
        names = repr([self.size, *((d.device_type, d.device_index) for d in devices)])
        self._group = (1 << 24) + zlib.crc32(names.encode()) % (1 << 30)
        self._keys = _by_devices.setdefault(names, _Keys())
        # The replicas of one call are traced in turn, the leading one first.
        if self.leads:
            self._keys.first = self._keys.unused
        self._key = self._keys.first

    def _sum(self, value: Tensor) -> Tensor:
        @tf.custom_gradient
        def summed(value: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            if is_tpu(self.strategy):
                everyone = [list(range(self.size))]
                return tf.raw_ops.CrossReplicaSum(input=value, group_assignment=everyone), self._sum
            return self._exchanged(value), self._sum

        return summed(tf_ops.to_dense(value))

    def _exchanged(self, value: Tensor) -> Tensor:
        """A key stands for one shape, so a tensor of unknown size is padded to a power of two."""
        fixed, key = value.shape.is_fully_defined(), self._key
        self._key += 1 if fixed else 32
        self._keys.unused = max(self._keys.unused, self._key)
        place = self.size, self._group
        if fixed:
            return _collective_sum(value, *place, key, _timeout(self.strategy))
        size, powers = tf.size(value), 2 ** np.arange(31, dtype=np.int32)
        order = tf.reduce_sum(tf.cast(powers < size, tf.int32))
        padded = tf.pad(tf.reshape(value, [-1]), [[0, tf.gather(powers, order) - size]])
        total = _collective_sum(padded, *place, key + order, _timeout(self.strategy))
        return tf.ensure_shape(tf.reshape(total[:size], tf.shape(value)), value.shape)

    def all_reduce(self, operation: str, values: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The sums, the small ones in one exchange. Gradients flow through them."""
        dense = {i: tf_ops.to_dense(value) for i, value in enumerate(values) if value is not None}
        wide = tf.float64 if any(v.dtype == tf.float64 for v in dense.values()) else tf.float32
        sizes = {i: value.shape.num_elements() for i, value in dense.items()}
        small = [i for i, size in sizes.items() if size is not None and size < _PACKED_BELOW]
        sums = {}
        if len(small) > 1:
            flat = tf.concat([tf.cast(tf.reshape(dense[i], [-1]), wide) for i in small], 0)
            parts = tf.split(self._sum(flat), [sizes[i] for i in small])
            sums = {
                i: tf.reshape(part, dense[i].shape) for i, part in zip(small, parts, strict=True)
            }
        sums |= {i: self._sum(tf.cast(value, wide)) for i, value in dense.items() if i not in sums}
        return [tf.cast(sums[i], dense[i].dtype) if i in sums else None for i in range(len(values))]

    def mean(self, values: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if v is None else v / self.size for v in self.all_reduce("SUM", values)]

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Declares that the rows at hand are this replica's part of a batch."""
        token = tf_ops.shared_among.set(self)
        try:
            yield
        finally:
            tf_ops.shared_among.reset(token)

    def joined(self, part: Tensor, rows: Tensor) -> Tensor:
        """The first `rows` of every replica's part, with what Keras's losses look for on it."""

        def join(t: Tensor) -> Tensor:
            with self.sharing():
                (stacked,) = tf_ops.stack_over_replicas([t])
            whole = tf.reshape(stacked, tf.concat([[-1], tf.shape(t)[1:]], 0))[:rows]
            return tf.ensure_shape(whole, [rows if isinstance(rows, int) else None, *t.shape[1:]])

        # Cross-entropy is taken from the logits, where it can find them.
        activation = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}.get(part.op.type)
        whole = activation(join(part.op.inputs[0])) if activation else join(part)
        keras_internals.carry_over(
            part, whole, join, logits=whole.op.inputs[0] if activation else None
        )
        return whole


def copies(strategy: Any, variable: tf.Variable) -> Sequence[tf.Variable]:
    """Those on this worker's devices."""
    return strategy.experimental_local_results(variable)


def is_distributed(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def _is_summed(variable: tf.Variable) -> bool:
    """As a metric's is. The first copy of such a variable holds all of it, and the others 0."""
    on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    return on_read and variable.aggregation == tf.VariableAggregation.SUM


def _strategy_of(variable: tf.Variable) -> Any:
    return getattr(variable, "distribute_strategy", None) or tf.distribute.get_strategy()


def read(variable: tf.Variable) -> np.ndarray:
    """Without any exchange between workers."""
    return np.asarray(copies(_strategy_of(variable), variable)[0].numpy())


def write(variable: tf.Variable, value: Any) -> None:
    value = tf.cast(value, variable.dtype)
    for position, copy in enumerate(copies(_strategy_of(variable), variable)):
        copy.assign(tf.zeros_like(value) if position and _is_summed(variable) else value)


def view(variable: tf.Variable) -> tf.Variable:
    """A TPU traces one program for all replicas, in which `handle` is each one's own copy."""
    return resource_variable_ops.BaseResourceVariable(
        trainable=variable.trainable,
        shape=variable.shape,
        dtype=variable.dtype,
        handle=variable.handle,
        unique_id=variable._unique_id,
        handle_name=variable.name.partition(":")[0],
        in_graph_mode=False,
    )


class Replica:
    """The calling replica of `strategy.run`."""

    def __init__(self, model: keras.Model, variables: Sequence[keras.Variable]) -> None:
        context = tf.distribute.get_replica_context()
        self._strategy = strategy = context.strategy
        self._model, self._variables = model, variables
        self._id = context.replica_id_in_sync_group
        known = tf.get_static_value(self._id)
        self._place = 0 if known is None else int(known) % len(strategy.extended.worker_devices)
        self._shared = [variable.value for variable in variables]
        for variable, shared in zip(variables, self._shared, strict=True):
            if len(copies(strategy, shared)) < len(strategy.extended.worker_devices):
                raise ValueError(
                    f"'{variable.path}' was made outside the strategy. Build and compile the "
                    "model, with its optimizer and metrics, inside `strategy.scope()`."
                )
        self._own = list(map(self.own_copy, self._shared))
        self._origins = {id(a): b for a, b in zip(self._own, self._shared, strict=True)}
        self.team: Team | None = None

    def own_copy(self, variable: tf.Variable) -> tf.Variable:
        if is_tpu(self._strategy):
            return view(variable)
        return copies(self._strategy, variable)[self._place]

    def origin(self, variable: tf.Variable) -> tf.Variable:
        """The distributed variable that one of this replica's is a copy of."""
        found = self._origins.get(id(variable))
        return self._strategy.extended.value_container(variable) if found is None else found

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, Keras's variables are this replica's copies, and there is no strategy."""
        if self.team is None and self._strategy.num_replicas_in_sync > 1:
            self.team = Team(self._strategy, self._id, leads=not self._place)
        with contextlib.ExitStack() as stack:
            distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
            stack.callback(distribute_lib._pop_per_thread_mode)
            stack.enter_context(keras_internals.holding(self._variables, self._own))
            stack.enter_context(
                keras_internals.under_strategy(self._model.optimizer, tf.distribute.get_strategy())
            )
            if self.team:
                stack.enter_context(_rounding_alike())
            stack.callback(tf_ops.current_team.reset, tf_ops.current_team.set(self.team))
            yield

    def call(self, function: Callable[..., Any], *arguments: Any, xla: bool = False) -> Any:
        """Call this inside `alone`."""

        def body(*arguments: Any) -> Any:
            result = function(*arguments)
            first = tf.equal(self._id % len(self._strategy.extended.worker_devices), 0)
            for own, shared in zip(self._own, self._shared, strict=True):
                if _is_summed(shared):
                    own.assign(tf.where(first, own, tf.zeros_like(own)))
            return result

        if is_tpu(self._strategy):
            return body(*arguments)
        # Sums find each other by the names of the loops around them, which inlining would change.
        attributes = {"_noinline": True}
        return tf.function(
            body, autograph=False, jit_compile=xla, experimental_attributes=attributes
        )(*arguments)


def in_stock_fit(
    model: keras.Model, step: Callable[[Any], Any], batch: Any, rows: int | None
) -> Any:
    """Runs a step that needs the whole batch, from the part that `model.fit` gave this replica."""
    if not tf.distribute.has_strategy():
        return step(batch)
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync > 1:
        batch = tf_data.map_tensors(
            lambda t: tf.ensure_shape(context.all_gather(t, axis=0), [rows, *t.shape[1:]]), batch
        )
    replica = Replica(model, keras_internals.state_of(model))
    with replica.alone():
        return replica.call(step, batch)


def from_chief(strategy: Any, content: bytes) -> bytes:
    """The chief's bytes, on every worker. All of them must ask together."""
    if workers(strategy) == 1:
        return content
    keys = _by_devices.setdefault("workers", _Keys())

    def total(words: np.ndarray) -> np.ndarray:
        keys.unused += 1
        with tf.device("CPU:0"), noticing_losses(strategy):
            mine, size = tf.constant(words * is_chief(strategy)), workers(strategy)
            return _collective_sum(mine, size, 1 << 23, keys.unused, _timeout(strategy)).numpy()

    (length,) = total(np.array([len(content)], np.int64))
    padded = content[:length].ljust(length // 8 * 8 + 8, b"\0")
    return total(np.frombuffer(padded, np.int64)).tobytes()[:length]
