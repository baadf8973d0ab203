"""Inputs in batches, for the passes that only run a model forward."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from .. import backend
from ..backend.streams import BatchStream
from ..compat.data_adapters import are_arrays, arrays_of, data_adapter

# What `tf.data.Dataset.cardinality` returns for a dataset that never ends.
_INFINITE_CARDINALITY = -1


class InputBatches:
    """The inputs of arrays or of a finite dataset, in batches. Each iteration is one pass.

    Args:
        x: Arrays, or a dataset whose targets, if any, are dropped.
        batch_size: The number of rows in a batch of arrays.

    Attributes:
        is_one_batch: Whether the inputs are arrays that fit in one batch.
    """

    def __init__(self, x: Any, batch_size: int) -> None:
        self._batch_size = batch_size
        self._stream: BatchStream | None = None
        self._passes = 0
        self.is_one_batch = False
        if are_arrays(x):
            self._arrays = backend.batches.to_device(arrays_of(data_adapter(x, None, None)))
            self._rows = backend.batches.leaves(self._arrays)[0].shape[0]
            if not self._rows:
                raise ValueError("The arrays have no rows.")
            self.is_one_batch = self._rows <= batch_size
        elif hasattr(x, "cardinality") and x.cardinality() == _INFINITE_CARDINALITY:
            raise ValueError("The dataset never ends. Pass `dataset.take(n)`.")
        else:
            self._stream = BatchStream(x)

    def __iter__(self) -> Iterator[Any]:
        stream = self._stream
        for batch in self._array_batches() if stream is None else self._stream_batches(stream):
            yield keras.utils.unpack_x_y_sample_weight(batch)[0]

    def _array_batches(self) -> Iterator[Any]:
        for start in range(0, self._rows, self._batch_size):
            rows = np.arange(start, min(start + self._batch_size, self._rows))
            yield backend.batches.take_rows(self._arrays, rows)

    def _stream_batches(self, stream: BatchStream) -> Iterator[Any]:
        self._passes += 1
        if stream.is_generator and self._passes > 1:
            raise ValueError(
                "This needs several passes over the inputs, and a generator can be read only once. "
                "Give arrays, a `tf.data.Dataset` or a `PyDataset`."
            )
        return stream.one_pass()
