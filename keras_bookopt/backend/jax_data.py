"""Batches as JAX holds them."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from .types import Tensor


def map_tensors(function: Any, *nests: Any) -> Any:
    return keras.tree.map_structure(lambda *ts: None if ts[0] is None else function(*ts), *nests)


def leaves(nest: Any) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]


def to_device(arrays: Any) -> Any:
    return map_tensors(jnp.asarray, arrays)


def is_dense(batch: Any) -> bool:
    return True


def is_numeric(leaf: Tensor) -> bool:
    return True


def spec_of(batch: Any) -> Any:
    return map_tensors(lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype), batch)


loose_spec_of = spec_of
"""JAX compiles for each shape in any case."""


def size_in_bytes(batch: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves(batch))


def concatenate(batches: list[Any]) -> Any:
    return map_tensors(lambda *parts: jnp.asarray(np.concatenate(parts)), *batches)


def can_pack(spec: Any) -> bool:
    """Compiled code can't take shapes from its data here."""
    return False


def take_rows(data: Any, rows: Tensor) -> Any:
    return map_tensors(lambda t: jnp.take(t, rows, axis=0, mode="clip"), data)


def first_non_finite(batch: Any) -> tuple[int, int] | None:
    """Which of `leaves(batch)` holds a NaN or an infinity, and in which row."""
    for position, leaf in enumerate(leaves(batch)):
        if not _all_finite(leaf):
            return position, int(np.argwhere(~np.isfinite(leaf))[0, 0])
    return None


@jax.jit
def _all_finite(values: Tensor) -> Tensor:
    return jnp.isfinite(values).all()


class Batches:
    """The batches of one of Keras's data adapters."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        self.spec = spec_of(self.first())

    def first(self) -> Any:
        """Keras keeps a generator's first batches, so this uses none up."""
        return next(self.iterate(0), None)

    def iterate(self, ahead: int) -> Iterator[Any]:
        return (map_tensors(_in_floatx, batch) for batch in self._adapter.get_numpy_iterator())


def _in_floatx(array: np.ndarray) -> np.ndarray:
    return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array
