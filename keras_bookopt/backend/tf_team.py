"""What the replicas and the workers of a `tf.distribute` strategy exchange."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from .. import keras_internals
from ..errors import WorkerError
from . import tf_ops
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
    patience = max(keras_internals.collective_timeout(strategy), LEAST_PATIENCE)
    return patience if workers(strategy) > 1 else 0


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


def _sum_over_workers(strategy: Any, words: np.ndarray) -> np.ndarray:
    """All of them must ask together."""
    keys = _by_devices.setdefault("workers", _Keys())
    # A key stands for one shape, and single numbers come often enough to keep theirs.
    keys.unused += words.size > 1
    key = keys.unused if words.size > 1 else keys.first
    with tf.device("CPU:0"), noticing_losses(strategy):
        size, timeout = workers(strategy), _timeout(strategy)
        return _collective_sum(tf.constant(words, tf.int64), size, 1 << 23, key, timeout).numpy()


def all_have(strategy: Any, number: int) -> bool:
    """Whether every worker gave the same number."""
    count = workers(strategy)
    return count == 1 or _sum_over_workers(strategy, np.array([number]))[0] == count * number


def from_chief(strategy: Any, content: bytes) -> bytes:
    """The chief's bytes, on every worker."""
    if workers(strategy) == 1:
        return content
    content = content if is_chief(strategy) else b""
    (length,) = _sum_over_workers(strategy, np.array([len(content)]))
    padded = np.frombuffer(content.ljust(length // 8 * 8 + 8, b"\0"), np.int64)
    return _sum_over_workers(strategy, padded).tobytes()[:length]
