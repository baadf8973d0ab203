"""A `tf.data.Dataset`, a generator or a `PyDataset` as blocks of steps."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from .. import backend
from ..backend.streams import BatchStream
from ..backend.types import Batch
from .sources import Block, Source, warn_of_short_epoch

# Batches are joined into blocks of at most this many bytes and batches.
_BLOCK_BYTES = 8 << 20
_BLOCK_BATCHES = 64

# Each shape of batch is compiled for itself, up to this many. One graph serves all the others.
_COMPILED_SHAPES = 3


class StreamSource(Source):
    """A stream, read a few batches ahead and in its own order.

    A `PyDataset`'s hooks are called when `Model.fit` would call them.

    Args:
        steps: The most batches in an epoch. The next epoch then goes on where it ended.
    """

    def __init__(self, stream: BatchStream, steps: int | None) -> None:
        self.stream, self.limit = stream, steps
        self.spec, self.steps = stream.spec, steps or stream.length
        self._iterator: Iterator[Batch] | None = None
        self._read_in_pass, self._was_cut_short = 0, False
        self._compiled_shapes: list[Any] = []
        self._batches_per_block = 1

    def example(self) -> Batch:
        return self.stream.first

    def first_block(self) -> Block:
        batch = self.example()
        return next(self._blocks(self._shape_of(batch), iter([batch]), read_ahead=True))

    def epoch(
        self, number: int, seed: int = 0, read_ahead: bool = True, skip: int = 0
    ) -> Generator[Block, None, None]:
        if self._was_cut_short:
            self.reset()
        try:
            self.stream.begin_epoch()
            self._was_cut_short = True
            for shape, alike in itertools.groupby(self._batches(), self._shape_of):
                yield from self._blocks(shape, alike, read_ahead)
            self._was_cut_short = False
            self.stream.end_epoch()
        finally:
            self.stream.stop_workers()

    def skip_epochs(self, count: int) -> None:
        for _ in range(count):
            self.stream.begin_epoch()
            if self.limit and self.limit != self.stream.length:
                for _ in self._batches():
                    pass
            else:
                # Reading one batch is enough to move a dataset on to its next shuffle.
                next(self._start_pass(), None)
                self._iterator = None
            self.stream.end_epoch()

    def reset(self) -> None:
        # Keras ends an epoch before the first one, and that is where most datasets shuffle.
        self._iterator, self._was_cut_short = None, False
        self.stream.end_epoch()

    def _start_pass(self) -> Iterator[Batch]:
        self._iterator, self._read_in_pass = self.stream.iterate(self._batches_per_block), 0
        return self._iterator

    def _batches(self) -> Iterator[Batch]:
        """Yields an epoch's batches. A pass that turns out to be over is started again."""
        first = None if self._iterator is None else next(self._iterator, None)
        first = next(self._start_pass(), None) if first is None else first
        if first is None or self._iterator is None:
            raise ValueError(
                "The data have no more batches. A generator can be read only once: make it endless "
                "and give the number of steps, or use a `tf.data.Dataset`."
            )
        count = 0
        for batch in itertools.islice(itertools.chain([first], self._iterator), self.limit):
            count += 1
            yield batch
        self._read_in_pass += count
        if count != self.limit or self._read_in_pass == self.stream.length:
            self._iterator = None
        if self.limit and count < self.limit:
            warn_of_short_epoch(self.limit)
        self.steps = self.steps or count

    def _shape_of(self, batch: Batch) -> Any:
        """Returns the batch's shapes if they are to be compiled for, and otherwise None."""
        if not backend.batches.is_dense(batch):
            return None
        shape = [tuple(leaf.shape) for leaf in backend.batches.leaves(batch)]
        if shape not in self._compiled_shapes and len(self._compiled_shapes) < _COMPILED_SHAPES:
            self._compiled_shapes.append(shape)
        return shape if shape in self._compiled_shapes else None

    def _blocks(self, shape: Any, batches: Iterator[Batch], read_ahead: bool) -> Iterator[Block]:
        if shape is None and read_ahead and backend.batches.can_pack(self.spec):
            return map(self._packed, _groups(batches))
        if shape is None:
            return (Block(batch, loose_spec=self.spec) for batch in batches)
        row_counts = {sizes[0] if sizes else 0 for sizes in shape}
        can_join = len(row_counts) == 1 and 0 not in row_counts
        if read_ahead and can_join and shape == self._compiled_shapes[0]:
            return self._joined(batches, row_counts.pop())
        return map(Block, batches)

    def _joined(self, batches: Iterator[Batch], batch_size: int) -> Iterator[Block]:
        for first in batches:
            fitting = _BLOCK_BYTES // max(backend.batches.size_in_bytes(first), 1)
            self._batches_per_block = count = max(1, min(fitting, _BLOCK_BATCHES))
            group = [first, *itertools.islice(batches, count - 1)]
            # Padding gives every block one shape, and so one compilation.
            data = backend.batches.concatenate(group + [first] * (count - len(group)))
            rows = np.arange(count * batch_size, dtype=np.int64).reshape(count, -1)
            yield Block(data, backend.batches.to_device(rows), 0, len(group))

    def _packed(self, group: list[Batch]) -> Block:
        data, spec = backend.batches.pack(group)
        rows = np.arange(_BLOCK_BATCHES, dtype=np.int64)[:, None]
        return Block(data, backend.batches.to_device(rows), 0, len(group), spec, self.spec)


def _groups(batches: Iterator[Batch]) -> Iterator[list[Batch]]:
    """Yields lists that each fit in a block, with their batches padded to the largest of them."""
    group: list[Batch] = []
    largest = 0
    for batch in batches:
        size = backend.batches.size_in_bytes(batch)
        count, largest = len(group) + 1, max(largest, size)
        if group and (count > _BLOCK_BATCHES or count * largest > _BLOCK_BYTES):
            yield group
            group, largest = [], size
        group.append(batch)
    yield group
