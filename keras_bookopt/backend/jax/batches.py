"""`protocol.Batches` on JAX."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import sparse

from ...support import precision
from ...support.errors import InputError
from ..types import Batch, Spec, Tensor


def map_tensors(function: Callable[..., Any], *batches: Batch) -> Batch:
    return keras.tree.map_structure(lambda *ts: None if ts[0] is None else function(*ts), *batches)


def leaves(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]


def _is_sparse(array: Any) -> bool:
    """Sparse data stay in SciPy's form, and only each batch of them is made dense."""
    return hasattr(array, "tocsr")


def _to_device(array: Any) -> Tensor:
    if _is_sparse(array):
        return array.tocsr()
    return array.todense() if isinstance(array, sparse.JAXSparse) else jnp.array(array)


def to_device(arrays: Batch) -> Batch:
    return map_tensors(_to_device, arrays)


def is_dense(batch: Batch) -> bool:
    return not any(map(_is_sparse, leaves(batch)))


def is_numeric(leaf: Tensor) -> bool:
    return not _is_sparse(leaf)


def to_numpy(leaf: Tensor) -> list[np.ndarray]:
    return [leaf.data, leaf.indices, leaf.indptr] if _is_sparse(leaf) else [np.asarray(leaf)]


def spec_of(batch: Batch) -> Spec:
    return map_tensors(lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype), batch)


def loose_spec_of(batch: Batch) -> Spec:
    """JAX compiles for each shape in any case."""
    return spec_of(batch)


def size_in_bytes(batch: Batch) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves(batch))


def concatenate(batches: list[Batch]) -> Batch:
    return map_tensors(lambda *parts: jnp.asarray(np.concatenate(parts)), *batches)


def take_rows(data: Batch, rows: Tensor) -> Batch:
    def take(array: Any) -> Tensor:
        if _is_sparse(array):
            return jnp.asarray(array[np.asarray(rows)].toarray())
        return jnp.take(array, rows, axis=0, mode="clip")

    return map_tensors(take, data)


def first_non_finite(batch: Batch) -> int | None:
    for leaf in filter(is_numeric, leaves(batch)):
        if not _all_finite(leaf):
            return int(np.argwhere(~np.isfinite(leaf))[0, 0])
    return None


@jax.jit
def _all_finite(values: Tensor) -> Tensor:
    return jnp.isfinite(values).all()


def can_pack(spec: Spec) -> bool:
    """Compiled code can't take its shapes from its data here."""
    return False


def pack(batches: list[Batch]) -> tuple[Batch, Spec]:
    raise NotImplementedError("JAX can't pack batches.")


def unpack(row: Batch, spec: Spec) -> Batch:
    raise NotImplementedError("JAX can't pack batches.")


def from_stream(batch: Batch) -> Batch:
    def converted(array: Any) -> np.ndarray:
        array = array.toarray() if _is_sparse(array) else np.asarray(array)
        return array.astype(precision.floatx()) if array.dtype == np.float64 else array

    return map_tensors(converted, batch)


class NumpyReader:
    """`protocol.StreamReader`."""

    spec: Spec = None

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter

    def iterate(self, ahead: int) -> Iterator[Batch]:
        return map(from_stream, self._adapter.get_numpy_iterator())


def stream_reader(adapter: Any) -> NumpyReader:
    return NumpyReader(adapter)


def chunks_of(dataset: Any) -> Any:
    raise InputError("A stream in a recipe needs KERAS_BACKEND=tensorflow.")
