"""The all-reduce and the gather that replicas perform inside a step."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ....compat.layers import copy_mask_and_logits
from ...types import Strategy, Tensor
from .. import tensors
from .workers import FIRST_KEY, collective_sum

# Tensors with fewer entries than this are joined, to be summed in one exchange.
_JOINED_BELOW = 1 << 16


def is_tpu(strategy: Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy)


@dataclass
class _Keys:
    """Numbers the collective operations of one set of devices, alike on every replica.

    Attributes:
        first: The first key of the program that is being traced.
        unused: The lowest key that no program has.
    """

    first: int = FIRST_KEY
    unused: int = FIRST_KEY


_keys_by_devices: dict[str, _Keys] = {}


class Collectives:
    """`protocol.ReplicaGroup`. It also has the parts of a `ReplicaContext` that our layers use.

    Args:
        is_first: Whether this is the first replica of its process.
    """

    def __init__(self, strategy: Strategy, replica_id: Tensor, is_first: bool) -> None:
        self._strategy, self.replica_id_in_sync_group = strategy, replica_id
        self.num_replicas_in_sync = self.size = strategy.num_replicas_in_sync
        devices = [tf.DeviceSpec.from_string(d) for d in strategy.extended.worker_devices]
        names = repr([self.size, *((d.device_type, d.device_index) for d in devices)])
        self._group = FIRST_KEY + zlib.crc32(names.encode()) % (1 << 30)
        self._keys = _keys_by_devices.setdefault(names, _Keys())
        # The replicas of one call are traced in turn, from the first.
        if is_first:
            self._keys.first = self._keys.unused
        self._key = self._keys.first

    def _sum(self, value: Tensor) -> Tensor:
        @tf.custom_gradient
        def summed(value: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            if is_tpu(self._strategy):
                everyone = [list(range(self.size))]
                return tf.raw_ops.CrossReplicaSum(input=value, group_assignment=everyone), self._sum
            return self._sum_without_gradient(value), self._sum

        return summed(tensors.to_dense(value))

    def _sum_without_gradient(self, value: Tensor) -> Tensor:
        """A key stands for one shape, so a tensor of unknown size is padded to a power of two."""
        fixed, key = value.shape.is_fully_defined(), self._key
        self._key += 1 if fixed else 32
        self._keys.unused = max(self._keys.unused, self._key)
        if fixed:
            return collective_sum(self._strategy, value, self.size, self._group, key)
        size, powers = tf.size(value), 2 ** np.arange(31, dtype=np.int32)
        order = tf.reduce_sum(tf.cast(powers < size, tf.int32))
        padded = tf.pad(tf.reshape(value, [-1]), [[0, tf.gather(powers, order) - size]])
        total = collective_sum(self._strategy, padded, self.size, self._group, key + order)
        return tf.ensure_shape(tf.reshape(total[:size], tf.shape(value)), value.shape)

    def all_reduce(self, operation: str, values: Sequence[Tensor | None]) -> list[Tensor | None]:
        dense = {i: tensors.to_dense(value) for i, value in enumerate(values) if value is not None}
        wide = tf.float64 if any(v.dtype == tf.float64 for v in dense.values()) else tf.float32
        sizes = {i: value.shape.num_elements() for i, value in dense.items()}
        small = [i for i, size in sizes.items() if size is not None and size < _JOINED_BELOW]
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

    def dividing_rows(self) -> AbstractContextManager[None]:
        return tensors.tracing_with(rows_are_divided=True)

    def gather_rows(self, part: Tensor, rows: Tensor) -> Tensor:
        def gather(t: Tensor) -> Tensor:
            with self.dividing_rows():
                (stacked,) = tensors.stack_over_replicas([t])
            whole = tf.reshape(stacked, tf.concat([[-1], tf.shape(t)[1:]], 0))[:rows]
            return tf.ensure_shape(whole, [rows if isinstance(rows, int) else None, *t.shape[1:]])

        # Keras takes a cross-entropy from the logits, where it can find them behind the output.
        activation = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}.get(part.op.type)
        whole = activation(gather(part.op.inputs[0])) if activation else gather(part)
        copy_mask_and_logits(part, whole, gather, logits=whole.op.inputs[0] if activation else None)
        return whole
