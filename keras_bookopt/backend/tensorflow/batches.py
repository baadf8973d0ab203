"""`protocol.Batches` on TensorFlow."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ..types import Batch, Spec, Tensor
from .index_checks import TRUSTED
from .streams import Chunks

_LARGE = 1 << 20
_ALIGNMENT = 64


def map_tensors(function: Callable[..., Any], *batches: Batch) -> Batch:
    return tf.nest.map_structure(lambda *ts: None if ts[0] is None else function(*ts), *batches)


def leaves(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]


def to_device(arrays: Any) -> Any:
    return _to_device(arrays) if isinstance(arrays, np.ndarray) else map_tensors(_to_device, arrays)


def _to_device(array: Any) -> Tensor:
    if isinstance(array, tf.SparseTensor | tf.RaggedTensor):
        return array
    if hasattr(array, "tocoo"):
        entries = array.tocoo()
        indices = np.stack([entries.row, entries.col], axis=1)
        return tf.sparse.reorder(tf.SparseTensor(indices, entries.data, entries.shape))
    if isinstance(array, np.ndarray) and array.dtype.kind in "fiu" and array.nbytes > _LARGE:
        # `convert_to_tensor` holds two copies for a moment. TensorFlow adopts one that is aligned.
        memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][: array.nbytes]
        copy = aligned.view(array.dtype.newbyteorder("=")).reshape(array.shape)
        copy[...] = array
        return tf.identity(tf.experimental.dlpack.from_dlpack(copy.__dlpack__()))
    return tf.convert_to_tensor(array)


def is_dense(batch: Batch) -> bool:
    return all(isinstance(leaf, tf.Tensor) for leaf in leaves(batch))


def is_numeric(leaf: Tensor) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string


def to_numpy(leaf: Tensor) -> list[np.ndarray]:
    return [np.asarray(part.numpy()) for part in tf.nest.flatten(leaf, expand_composites=True)]


def spec_of(batch: Batch) -> Any:
    return map_tensors(tf.type_spec_from_value, batch)


def loose_spec_of(batch: Batch) -> Any:
    return map_tensors(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), batch)


def size_in_bytes(batch: Batch) -> int:
    return sum((leaf.shape.num_elements() or 0) * leaf.dtype.size for leaf in leaves(batch))


def concatenate(batches: list[Any]) -> Any:
    return map_tensors(lambda *parts: tf.concat(parts, axis=0), *batches)


def can_pack(spec: Spec) -> bool:
    return all(isinstance(s, tf.TensorSpec) and s.dtype != tf.string for s in leaves(spec))


def pack(batches: list[Any]) -> tuple[Any, Any]:
    """Each tensor gets a table of its flattened and padded values, and one of its shapes."""
    tables = []
    for parts in zip(*([t.numpy() for t in leaves(batch)] for batch in batches), strict=True):
        values = np.zeros((len(parts), max(part.size for part in parts)), parts[0].dtype)
        for row, part in zip(values, parts, strict=True):
            row[: part.size] = part.ravel()
        tables.append(to_device((values, np.array([part.shape for part in parts], np.int32))))
    return tables, [(tf.TensorSpec([None, None], v.dtype), loose_spec_of(s)) for v, s in tables]


def unpack(row: Any, spec: Spec) -> Any:
    tables = iter(row)

    def tensor(like: tf.TensorSpec) -> Tensor:
        values, shape = (table[0] for table in next(tables))
        return tf.ensure_shape(tf.reshape(values[: tf.reduce_prod(shape)], shape), like.shape)

    return map_tensors(tensor, spec)


def take_rows(data: Batch, rows: Tensor) -> Any:

    def take(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, tf.SparseTensor):
            return tf.gather(tensor, rows, name=TRUSTED)
        # A sparse tensor lists its entries row by row, so each row is one range of them.
        starts, ends = (
            tf.searchsorted(tensor.indices[:, 0], tf.cast(rows, tf.int64), side)
            for side in ("left", "right")
        )
        entries = tf.ragged.range(starts, ends)
        columns = tf.gather(tensor.indices, entries.values)[:, 1:]
        return tf.SparseTensor(
            tf.concat([entries.value_rowids()[:, None], columns], axis=1),
            tf.gather(tensor.values, entries.values),
            [rows.shape[0], *tensor.shape[1:]],
        )

    return map_tensors(take, data)


def first_non_finite(batch: Batch) -> int | None:
    for leaf in filter(is_numeric, leaves(batch)):
        # The sum is a quick test that needs no array of booleans.
        if leaf.dtype.is_floating and not np.isfinite(tf.reduce_sum(leaf)):
            bad = tf.where(~tf.math.is_finite(leaf))
            if len(bad):
                return int(bad[0, 0])
    return None


def from_stream(batch: Any) -> Batch:
    return map_tensors(_to_device, batch)


class DatasetReader:
    """`protocol.StreamReader`. Keras's datasets hold an empty `Optional` for an input of None."""

    def __init__(self, adapter: Any) -> None:
        self._dataset = adapter.get_tf_dataset()
        specs = self._dataset.element_spec
        self._has_optional = any(isinstance(spec, tf.OptionalSpec) for spec in leaves(specs))
        # Of the specs that stand for None, neither Keras's nor a dataset's own has a dtype.
        self.spec: Spec = map_tensors(lambda s: s if hasattr(s, "dtype") else None, specs)

    def iterate(self, ahead: int) -> Iterator[Batch]:
        iterator = iter(self._dataset.prefetch(ahead) if ahead else self._dataset)
        if not self._has_optional:
            return iterator
        return (
            map_tensors(lambda t: None if isinstance(t, tf.experimental.Optional) else t, batch)
            for batch in iterator
        )


def stream_reader(adapter: Any) -> DatasetReader:
    return DatasetReader(adapter)


def chunks_of(dataset: Any) -> Chunks:
    return Chunks(dataset)
