"""A user's `tf.data.Dataset` of rows or batches, worked on in chunks with NumPy."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

_CHUNK_VALUES = 1 << 20
_SHUFFLED_ROWS = 10_000

Pair = tuple[np.ndarray, np.ndarray]


class Chunks:
    """Raises ValueError for a dataset that is not a finite one of `(x, y)`."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        spec = dataset.element_spec
        if not (
            isinstance(spec, tuple)
            and len(spec) == 2
            and all(isinstance(s, tf.TensorSpec) and s.shape.rank is not None for s in spec)
        ):
            raise ValueError(f"its elements must be (x, y), each with a known shape, not {spec}.")
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("it never ends. Remove `repeat`: an epoch is one pass.")
        x, y = (s.shape for s in spec)
        batched = x.rank and y.rank and x[0] is None and y[0] is None
        if x.rank > 1 and y.rank and x[0] == y[0] and not batched:
            raise ValueError(
                f"x and y both start with an axis of {x[0]}, so its elements may be rows or "
                "batches. End it with `batch(n)`, without `drop_remainder`."
            )
        size = (x[1:] if batched else x).num_elements()
        if size is None:
            raise ValueError(f"its rows must all have one known shape, but x has {x}.")
        rows = max(1, min(_CHUNK_VALUES // max(size, 1), 4096))
        self._dataset = dataset.rebatch(rows) if batched else dataset.batch(rows)
        self._buffer = min(_SHUFFLED_ROWS, 64 * rows)

    def __iter__(self) -> Iterator[Pair]:
        try:
            yield from self._dataset.prefetch(1).as_numpy_iterator()
        except tf.errors.OpError as error:
            raise ValueError(f"it failed: {error.message.split('Traceback')[0].strip()}") from error

    def batches(
        self, change: Callable[..., Pair], like: Pair, size: int, seed: int | None
    ) -> tf.data.Dataset:
        """Of `change(x, y)`, whose rows are `like` these. A seed shuffles nearby rows."""

        def changed(*chunk: Any) -> tuple[Any, ...]:
            parts = tf.numpy_function(change, chunk, [tf.as_dtype(a.dtype) for a in like])
            shapes = [(None, *array.shape[1:]) for array in like]
            return tuple(map(tf.ensure_shape, parts, shapes))

        dataset = self._dataset.map(tf.autograph.experimental.do_not_convert(changed)).prefetch(1)
        if seed is None:
            return dataset.rebatch(size)
        # One order for all epochs, because a resumed run could not find its place in several.
        return dataset.unbatch().shuffle(self._buffer, seed, False).batch(size)
