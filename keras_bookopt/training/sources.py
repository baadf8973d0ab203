"""Turns what `Model.fit` accepts into blocks of steps for the compiled loop."""

import abc
import math
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import backend
from ..backend.types import Batch, Spec, Tensor
from ..support import seeds

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Block:
    """Data on the device, and the consecutive steps to take on them.

    Attributes:
        data: The tensors.
        rows: A table whose row `i` lists the rows of `data` for step `i`. With None, each step
            takes all of `data`.
        start, stop: The range of the steps.
        loose_spec: Set if `data` has a shape that is not worth compiling for.
        packed_spec: Set if each row of `data` is a whole batch, packed, of this spec.
    """

    data: Batch
    rows: Tensor = None
    start: int = 0
    stop: int = 1
    loose_spec: Spec = None
    packed_spec: Spec = None

    def split(self, steps: int) -> tuple["Block", "Block"]:
        """Returns a block of the first so many steps, and one of the rest."""
        middle = self.start + steps
        return replace(self, stop=middle), replace(self, start=middle)

    def batch(self, step: int) -> Batch:
        """Returns the batch of one step."""
        if self.rows is None:
            return self.data
        rows = backend.batches.take_rows(self.data, self.rows[step])
        return rows if self.packed_spec is None else backend.batches.unpack(rows, self.packed_spec)


class Source(abc.ABC):
    """The batches of training or of validation, epoch by epoch.

    Attributes:
        spec: One that the batches fit.
        steps: How many an epoch has, once that is known.
        is_one_batch: Whether every epoch is the one batch `example()`.
        resumes_mid_epoch: Whether `epoch` can skip steps.
    """

    spec: Spec
    steps: int | None
    is_one_batch = False
    resumes_mid_epoch = False

    @abc.abstractmethod
    def example(self) -> Batch:
        """Returns a batch to look at, without using it up."""

    @abc.abstractmethod
    def epoch(
        self, number: int, seed: int = 0, read_ahead: bool = True, skip: int = 0
    ) -> Generator[Block, None, None]:
        """Yields an epoch's steps after the first `skip`.

        Args:
            seed: With the epoch's number, it decides the order of an array's rows.
            read_ahead: If False, a stream is read no further than the step that is about to run.
        """

    def first_block(self) -> Block:
        """Returns a block like the first of an epoch, without using up its batches."""
        return next(self.epoch(0))

    def blocks_of_each_shape(self) -> list[Block]:
        """Returns blocks that every epoch is sure to have, so that they can be compiled early."""
        return []

    def reset(self) -> None:  # noqa: B027 (only a stream has a position)
        """Goes to the start, as `Model.fit` does before training and before each validation."""

    def skip_epochs(self, count: int) -> None:  # noqa: B027 (only a stream has a position)
        """Moves to where the source would be after so many epochs."""


def warn_of_short_epoch(steps: int) -> None:
    warnings.warn(
        f"The data ran out before the epoch's {steps:,} steps, so the epoch is shorter. "
        "Lower the number of steps, or repeat the dataset.",
        stacklevel=2,
    )


class NoData(Source):
    """Epochs of one step that takes no batch, for a function that holds its own data."""

    spec, steps, is_one_batch = (), 1, True

    def example(self) -> Batch:
        return ()

    def epoch(
        self, number: int, seed: int = 0, read_ahead: bool = True, skip: int = 0
    ) -> Generator[Block, None, None]:
        yield Block(())


class ArraySource(Source):
    """Arrays that stay on the device. Their order is a function of the seed and the pass."""

    resumes_mid_epoch = True
    steps: int

    def __init__(self, arrays: Batch, batch_size: int | None, steps: int | None, shuffle: Any):
        self.data = backend.batches.to_device(arrays)
        self.rows: int = backend.batches.leaves(self.data)[0].shape[0]
        if not self.rows:
            raise ValueError("The arrays have no rows.")
        batch_size = batch_size or (math.ceil(self.rows / steps) if steps else DEFAULT_BATCH_SIZE)
        self.batch_size = min(batch_size, self.rows)
        self._batches = math.ceil(self.rows / self.batch_size)
        self.steps, self._shuffle = steps or self._batches, shuffle
        self.is_dense = backend.batches.is_dense(self.data)
        self.is_one_batch = self.is_dense and self.steps == self._batches == 1
        self.spec = backend.batches.spec_of(self.example())

    def example(self) -> Batch:
        if self.is_one_batch:
            return self.data
        return backend.batches.take_rows(self.data, np.arange(self.batch_size))

    def blocks_of_each_shape(self) -> list[Block]:
        return list(self.epoch(0)) if self.is_dense and self.steps == self._batches else []

    def epoch(
        self, number: int, seed: int = 0, read_ahead: bool = True, skip: int = 0
    ) -> Generator[Block, None, None]:
        # Epochs that are shorter than the data share one pass over them, as in Keras.
        pass_number, part = divmod(number, math.ceil(self._batches / self.steps))
        start = part * self.steps
        stop = min(start + self.steps, self._batches)
        if stop - start < self.steps:
            warn_of_short_epoch(self.steps)
        if self.is_one_batch:
            yield Block(self.data)
            return
        full = self.rows // self.batch_size
        table, short_batch = np.split(self._order(seed, pass_number), [full * self.batch_size])
        yield from self._blocks(table.reshape(full, -1), start + skip, min(stop, full))
        if stop > max(full, start + skip):
            yield from self._blocks(short_batch[None], 0, 1)

    def _blocks(self, table: np.ndarray, start: int, stop: int) -> Iterator[Block]:
        if not self.is_dense:
            for rows in table[start:stop]:
                batch = backend.batches.take_rows(self.data, rows)
                yield Block(batch, loose_spec=backend.batches.spec_of(batch))
        elif start < stop:
            yield Block(self.data, backend.batches.to_device(table), start, stop)

    def _order(self, seed: int, pass_number: int) -> np.ndarray:
        order = np.arange(self.rows, dtype=np.int64)
        rng = np.random.default_rng(seeds.derive(seed, "rows", pass_number))
        if self._shuffle == "batch":
            return np.lexsort((rng.random(self.rows), order // self.batch_size))
        return rng.permutation(order) if self._shuffle else order
