"""Opens a `tf.data.Dataset`, a generator or a `PyDataset` through Keras's own readers."""

import contextlib
import copy
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import keras
import numpy as np

from ..compat import data_adapters
from . import batches
from .types import Batch, Spec

# How many batches a pass reads ahead if it starts before their size is known.
_FIRST_AHEAD = 4


def _copied(batch: Any) -> Any:
    """A generator may refill one array for each batch, while we still hold the earlier batches."""
    return keras.tree.map_structure(lambda a: a.copy() if isinstance(a, np.ndarray) else a, batch)


class BatchStream:
    """The batches of a dataset, as tensors.

    Args:
        shuffle: Whether a `PyDataset` gives its batches in a new order in each epoch.

    Attributes:
        length: The number of batches in one pass, if the dataset knows it.
        is_generator: Whether it can be read only once.
        wraps_generator: Whether it is a dataset that reads a generator, which may not start anew.
        first: A batch to look at. Training still gets it.
        spec: One that every batch fits, or on JAX that of the first batch.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        shuffle: bool = False,
    ) -> None:
        self._is_py_dataset = isinstance(x, keras.utils.PyDataset)
        self.is_generator = isinstance(x, Iterator) and not self._is_py_dataset
        self.wraps_generator = data_adapters.wraps_generator(x)
        self._preview_copy: Iterator[Any] = iter(())
        self._generator_pass: Iterator[Batch] | None = None
        if self.is_generator:
            training_copy, self._preview_copy = itertools.tee(map(_copied, x))
            x = (batch for batch in training_copy)  # Keras takes only a true generator.
        # Keras warns if it is asked to shuffle anything but a PyDataset.
        self._adapter = data_adapters.data_adapter(
            x, y, sample_weight, class_weight=class_weight, shuffle=shuffle and self._is_py_dataset
        )
        if self._is_py_dataset:
            data_adapters.transform_batches(self._adapter, _copied)
        self._reader = batches.stream_reader(self._adapter)
        self._first_pass: Iterator[Batch] | None = None
        if self.wraps_generator:
            self._first_pass, self._preview_copy = itertools.tee(self._reader.iterate(_FIRST_AHEAD))
        elif not self.is_generator and not self._is_py_dataset:
            # Each pass moves a dataset on to its next shuffle, so all the previews share one.
            (self._preview_copy,) = itertools.tee(self._reader.iterate(0), 1)
        self.length: int | None = self._adapter.num_batches
        with contextlib.closing(self.preview()) as preview:
            self.first: Batch = next(preview, None)
        if self.first is None:
            raise ValueError("The dataset has no batches.")
        self.spec: Spec = self._reader.spec or batches.spec_of(self.first)

    def preview(self, anew: bool = False) -> Generator[Batch, None, None]:
        """Yields batches from the start, without using them up or starting a dataset's workers.

        Call it before `iterate`. What it reads stays in memory until then.

        Args:
            anew: Whether a `tf.data.Dataset` starts another pass for it.
        """
        if self._is_py_dataset:
            raw = data_adapters.batches_in_index_order(self._adapter)
        elif self.is_generator:
            raw = copy.copy(self._preview_copy)
        else:
            yield from self._reader.iterate(0) if anew else copy.copy(self._preview_copy)
            return
        yield from map(batches.from_stream, raw)

    def iterate(self, ahead: int) -> Iterator[Batch]:
        """Starts a pass, or goes on with a generator, reading `ahead` batches in the background."""
        # The copy for previews would otherwise keep every batch in memory.
        self._preview_copy = iter(())
        if self._first_pass is not None:
            first_pass, self._first_pass = self._first_pass, None
            return first_pass
        if self.is_generator:
            # Keras's reader would start each pass with the first batches again.
            self._generator_pass = self._generator_pass or self._reader.iterate(ahead)
            return self._generator_pass
        # Workers read ahead by themselves, and a second reader would wait for them for ever.
        return self._reader.iterate(0 if self._workers else ahead)

    def one_pass(self) -> Iterator[Batch]:
        """Yields all the batches, as one epoch."""
        self.begin_epoch()
        try:
            yield from self.iterate(1)
        finally:
            self.end_epoch()

    @property
    def _workers(self) -> Any:
        return self._adapter.enqueuer if self._is_py_dataset else None

    def begin_epoch(self) -> None:
        self._adapter.on_epoch_begin()

    def end_epoch(self) -> None:
        self._adapter.on_epoch_end()

    def stop_workers(self) -> None:
        """Ends the threads or processes of a `PyDataset` whose epoch will not be finished."""
        if self._workers:
            self._workers.stop()
