"""Turns what `Model.fit` accepts into blocks of steps for the compiled loop."""

import itertools
import math
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import backend, keras_internals, seeds
from ..backend import Tensor

DEFAULT_BATCH_SIZE = 32

# A stream's batches are joined into blocks of at most this many bytes and batches.
_BLOCK_BYTES = 8 << 20
_BLOCK_BATCHES = 64

# Each shape of batch is compiled for itself, up to this many; one graph serves all others.
_COMPILED_SHAPES = 3


@dataclass(frozen=True)
class Block:
    """Steps `start` to `stop`. Step `i` takes `rows[i]` of `data`, or all of it if `rows` is None.

    `loose_spec` is set when `data` has a shape that is not worth compiling for. If `packed` is
    set, it is the spec of batches of several shapes, each of which is one row of `data`.
    """

    data: Any
    rows: Tensor = None
    start: int = 0
    stop: int = 1
    loose_spec: Any = None
    packed: Any = None

    def part(self, start: int, stop: int) -> "Block":
        return replace(self, start=start, stop=stop)

    def batch(self, step: int) -> Any:
        if self.rows is None:
            return self.data
        ops = backend.compiler().data
        rows = ops.take_rows(self.data, self.rows[step])
        return rows if self.packed is None else ops.unpack(rows, self.packed)


def _warn_of_short_epoch(wanted: int) -> None:
    warnings.warn(
        f"The data ran out before the epoch's {wanted} steps, so the epoch is shorter. "
        "Lower the number of steps, or repeat the dataset.",
        stacklevel=2,
    )


class Arrays:
    """Arrays that stay on the device. The order of their rows is a function of (seed, pass)."""

    def __init__(
        self, data: Any, batch_size: int | None, steps: int | None, shuffle: Any, seed: int
    ) -> None:
        self._ops = backend.compiler().data
        self.data = self._ops.to_device(data)
        self.rows = self._ops.leaves(self.data)[0].shape[0]
        if not self.rows:
            raise ValueError("The arrays have no rows.")
        batch_size = batch_size or (math.ceil(self.rows / steps) if steps else DEFAULT_BATCH_SIZE)
        self.batch_size = min(batch_size, self.rows)
        self._batches = math.ceil(self.rows / self.batch_size)
        self.steps = steps or self._batches
        self._shuffle, self._seed = shuffle, seed
        self.dense = self._ops.is_dense(self.data)
        self.whole = self.dense and self.steps == self._batches == 1
        self.spec = self._ops.spec_of(self.example())

    def example(self) -> Any:
        return (
            self.data if self.whole else self._ops.take_rows(self.data, np.arange(self.batch_size))
        )

    def first_block(self) -> Block:
        return next(self.epoch(0))

    def kinds_of_block(self) -> list[Block]:
        """One of each shape, if every epoch has them all."""
        return list(self.epoch(0)) if self.dense and self.steps == self._batches else []

    def epoch(self, epoch: int, joined: bool = True, skip: int = 0) -> Generator[Block, None, None]:
        """The epoch's steps after the first `skip`."""
        # Epochs shorter than the data share one pass over it, as in Keras.
        lap, place = divmod(epoch, math.ceil(self._batches / self.steps))
        start = place * self.steps
        stop = min(start + self.steps, self._batches)
        if stop - start < self.steps:
            _warn_of_short_epoch(self.steps)
        if self.whole:
            yield Block(self.data)
            return
        full = self.rows // self.batch_size
        table, tail = np.split(self._order(lap), [full * self.batch_size])
        yield from self._blocks(table.reshape(full, -1), start + skip, min(stop, full))
        if stop > max(full, start + skip):
            yield from self._blocks(tail[None], 0, 1)

    def _blocks(self, table: np.ndarray, start: int, stop: int) -> Iterator[Block]:
        if not self.dense:
            for rows in table[start:stop]:
                batch = self._ops.take_rows(self.data, rows)
                yield Block(batch, loose_spec=self._ops.spec_of(batch))
        elif start < stop:
            yield Block(self.data, self._ops.to_device(table), start, stop)

    def _order(self, lap: int) -> np.ndarray:
        order = np.arange(self.rows, dtype=np.int64)
        rng = np.random.default_rng(seeds.derive(self._seed, "rows", lap))
        if self._shuffle == "batch":
            return np.lexsort((rng.random(self.rows), order // self.batch_size))
        return rng.permutation(order) if self._shuffle else order


class Stream:
    """A dataset, generator or `PyDataset`, read a few batches ahead and in its own order."""

    whole = False

    def __init__(self, adapter: Any, steps: int | None, restarts: bool, once: bool) -> None:
        self._ops = backend.compiler().data
        self._adapter, self._limit, self._restarts, self._once = adapter, steps, restarts, once
        self._source = self._ops.Batches(adapter)
        self.spec = self._source.spec
        self.steps = steps or adapter.num_batches
        self._iterator: Iterator[Any] | None = None
        self._seen, self._spent = 0, False
        self._shapes: list[Any] = []
        self._per_block = 1

    def example(self) -> Any:
        if (batch := self._source.first()) is None:
            raise ValueError("The dataset has no batches.")
        return batch

    def first_block(self) -> Block:
        batch = self.example()
        return next(self._blocks(self._shape_of(batch), iter([batch]), True))

    def _batches(self) -> Iterator[Any]:
        """An epoch's batches. A pass that has just run out is started again."""
        for _ in range(2):
            if self._iterator is None and not self._spent:
                self._adapter.on_epoch_begin()
                self._iterator, self._seen = self._source.iterate(self._per_block), 0
            for first in self._iterator or ():
                return itertools.islice(itertools.chain([first], self._iterator or ()), self._limit)
            self._close(ran_out=True)
        raise ValueError(
            "The data have no more batches. A generator can be read only once: make it endless "
            "and give the number of steps, or use a `tf.data.Dataset`."
        )

    def _close(self, ran_out: bool) -> None:
        self._iterator, self._spent = None, self._once and ran_out
        self._adapter.on_epoch_end()

    def epoch(self, epoch: int, joined: bool = True, skip: int = 0) -> Generator[Block, None, None]:
        """`joined=False` reads no further ahead than the step that is about to run."""
        taken, batches = 0, self._batches()
        try:
            for shape, alike in itertools.groupby(batches, self._shape_of):
                for block in self._blocks(shape, alike, joined):
                    taken += block.stop
                    yield block
        finally:
            self._seen += taken
            ran_out = not self._limit or taken < self._limit
            if ran_out or self._restarts or self._seen == self._adapter.num_batches:
                self._close(ran_out)
        if self._limit and taken < self._limit:
            _warn_of_short_epoch(self._limit)
        self.steps = self.steps or taken

    def _shape_of(self, batch: Any) -> Any:
        if not self._ops.is_dense(batch):
            return None
        shape = [tuple(leaf.shape) for leaf in self._ops.leaves(batch)]
        if shape not in self._shapes and len(self._shapes) < _COMPILED_SHAPES:
            self._shapes.append(shape)
        return shape if shape in self._shapes else None

    def _blocks(self, shape: Any, batches: Iterator[Any], joined: bool) -> Iterator[Block]:
        if shape is None:
            if joined and self._ops.can_pack(self.spec):
                yield from map(self._packed, self._groups(batches))
            else:
                yield from (Block(batch, loose_spec=self.spec) for batch in batches)
            return
        sizes = {leaf[0] if leaf else 0 for leaf in shape}
        if not joined or shape != self._shapes[0] or len(sizes) > 1 or 0 in sizes:
            yield from map(Block, batches)
            return
        for first in batches:
            fitting = _BLOCK_BYTES // max(self._ops.size_in_bytes(first), 1)
            self._per_block = count = max(1, min(fitting, _BLOCK_BATCHES))
            group = [first, *itertools.islice(batches, count - 1)]
            # Padding gives every block one shape, and so one compilation.
            data = self._ops.concatenate(group + [first] * (count - len(group)))
            rows = np.arange(count * shape[0][0], dtype=np.int64).reshape(count, -1)
            yield Block(data, self._ops.to_device(rows), 0, len(group))

    def _groups(self, batches: Iterator[Any]) -> Iterator[list[Any]]:
        """Each fits in a block, with its batches padded to the largest of them."""
        group: list[Any] = []
        largest = 0
        for batch in batches:
            size = self._ops.size_in_bytes(batch)
            count, largest = len(group) + 1, max(largest, size)
            if group and (count > _BLOCK_BATCHES or count * largest > _BLOCK_BYTES):
                yield group
                group, largest = [], size
            group.append(batch)
        yield group

    def _packed(self, group: list[Any]) -> Block:
        data, spec = self._ops.pack(group)
        rows = np.arange(_BLOCK_BATCHES, dtype=np.int64)[:, None]
        return Block(data, self._ops.to_device(rows), 0, len(group), spec, self.spec)


Source = Arrays | Stream


def open_source(
    x: Any,
    y: Any,
    sample_weight: Any,
    *,
    batch_size: int | None,
    steps: int | None = None,
    class_weight: Any = None,
    shuffle: Any = False,
    seed: int = 0,
    restarts: bool = False,
    full_batch: bool = False,
) -> Source:
    """Opens arrays or a stream.

    Args:
        restarts: Each epoch of a stream begins at its first batch, as in validation.
        full_batch: Arrays are one batch, unless `batch_size` or `steps` says otherwise.
    """
    steps = None if steps == -1 else steps
    if keras_internals.are_arrays((x, y, sample_weight)):
        adapter = keras_internals.data_adapter(x, y, sample_weight, class_weight=class_weight)
        steps = steps or (1 if full_batch and not batch_size else None)
        return Arrays(keras_internals.arrays_of(adapter), batch_size, steps, shuffle, seed)
    # Only a PyDataset can be shuffled from outside; Keras warns if asked to shuffle the others.
    adapter = keras_internals.data_adapter(
        x,
        y,
        sample_weight,
        class_weight=class_weight,
        shuffle=bool(shuffle) and hasattr(x, "on_epoch_end"),
    )
    return Stream(adapter, steps, restarts, once=isinstance(x, Iterator))
