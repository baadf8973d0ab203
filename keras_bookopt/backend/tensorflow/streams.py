"""A user's `tf.data.Dataset` of rows or batches, worked on in chunks with NumPy."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

_CHUNK_VALUES = 1 << 20

Pair = tuple[np.ndarray, np.ndarray]


class Chunks:
    """Reads a dataset in chunks of rows, whatever the size of its own batches.

    Raises:
        ValueError: If the dataset is not a finite one of `(x, y)`.
    """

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

    def __iter__(self) -> Iterator[Pair]:
        try:
            yield from self._dataset.prefetch(1).as_numpy_iterator()
        except tf.errors.OpError as error:
            raise ValueError(f"it failed: {error.message.split('Traceback')[0].strip()}") from error

    def batches(
        self,
        convert: Callable[[np.ndarray, np.ndarray], Pair],
        example: Pair,
        size: int,
        order_of: Callable[[int, np.ndarray, np.ndarray], np.ndarray] | None,
        window_rows: int,
    ) -> tf.data.Dataset:
        """Returns a dataset of batches of `size` rows.

        Args:
            convert: Turns a chunk's `x` and `y` into those that the model takes.
            example: Rows with the dtypes and shapes that `convert` returns.
            order_of: Takes the number, the `x` and the `y` of a window of `window_rows` rows, and
                returns their positions in a new order. None keeps the order.
        """

        @tf.autograph.experimental.do_not_convert
        def converted(*chunk: Any) -> tuple[Any, ...]:
            parts = tf.numpy_function(convert, chunk, [tf.as_dtype(a.dtype) for a in example])
            shapes = [(None, *array.shape[1:]) for array in example]
            return tuple(map(tf.ensure_shape, parts, shapes))

        @tf.autograph.experimental.do_not_convert
        def reordered(number: Any, window: tuple[Any, Any]) -> tuple[Any, ...]:
            order = tf.numpy_function(order_of, [number, *window], tf.int64)
            return tuple(tf.gather(part, tf.ensure_shape(order, [None])) for part in window)

        dataset = self._dataset.map(converted).prefetch(1)
        if order_of is not None:
            dataset = dataset.rebatch(window_rows).enumerate().map(reordered)
        return dataset.rebatch(size)
