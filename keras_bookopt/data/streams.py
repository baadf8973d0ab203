"""Data that need not fit in memory, from a `python` source that returns `tf.data` datasets."""

import dataclasses
import functools
import heapq
import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from .. import backend
from ..support import precision, seeds
from ..support.errors import InputError, KeyPath
from . import dataset, stream_mixing
from .dataset import Feed, TargetEncoder
from .scaling import RunningStatistics, Scaling
from .sources import Rows
from .stream_mixing import EpochOrder

_SAMPLE_ROWS = 1024
_SPLIT_NAMES = {"train": "train", "validation": "val", "test": "test"}


def by_split(returned: Any) -> dict[str, Any]:
    """Returns the datasets that a user's function gave, or nothing if it gave arrays."""
    if not isinstance(returned, dict):
        several = returned if isinstance(returned, tuple | list) else [returned]
        names = [*_SPLIT_NAMES, *range(len(several))]
        returned = dict(zip(names, several, strict=False))
    are_streams = [hasattr(value, "element_spec") for value in returned.values()]
    if not any(are_streams):
        return {}
    if not (all(are_streams) and {"train"} <= returned.keys() <= _SPLIT_NAMES.keys()):
        raise InputError(
            "name the datasets train, validation and test, or give them in that order."
        )
    return {_SPLIT_NAMES[name]: value for name, value in returned.items()}


@dataclass(frozen=True)
class _StreamSplit:
    """The rows of a stream whose key, a number from 0 to 1, is from `start` up to `stop`.

    The key is a hash of the row's inputs, so a stream that shuffles itself is always split alike.
    """

    chunks: Any
    classify: bool
    seed: int
    start: float = 0.0
    stop: float = 1.0

    @property
    def is_whole_stream(self) -> bool:
        return (self.start, self.stop) == (0, 1)

    def keys(self, x: np.ndarray) -> np.ndarray:
        checksums = np.array([zlib.crc32(row) for row in np.ascontiguousarray(x)], np.uint64)
        return (stream_mixing.scrambled(checksums + np.uint64(self.seed)) >> np.uint64(11)) / 2**53

    def checked(self, x: np.ndarray, y: np.ndarray, first_row: int = 0) -> Rows:
        y = np.char.decode(y.astype(bytes)) if y.dtype == object else y
        return dataset.checked(Rows(x, y), self.classify, "", first_row)

    def select(self, rows: Rows) -> Rows:
        """Returns those of the rows that belong to this split."""
        if self.is_whole_stream:
            return rows
        keys = self.keys(rows.x)
        kept = (self.start <= keys) & (keys < self.stop)
        return Rows(rows.x[kept], rows.y[kept])

    def read_stream(self) -> Iterator[Rows]:
        """Yields the whole stream in chunks, with the rows of other splits."""
        rows_read = 0
        for x, y in self.chunks:
            yield self.checked(x, y, rows_read)
            rows_read += len(x)


class _SplitScan:
    """What one pass over a split finds out. None of it depends on the order of the rows.

    Attributes:
        checksum: Of the split's inputs and targets.
        source_checksum: Of the inputs of the whole stream that it is a share of.
    """

    def __init__(self, split: _StreamSplit, measures_scaling: bool) -> None:
        self.count = self.checksum = self.source_checksum = 0
        self.labels: set[Any] = set()
        self.inputs, self.targets = RunningStatistics(-1), RunningStatistics(-1)
        self._sample: list[tuple[int, int, np.ndarray, np.ndarray]] = []
        for chunk in split.read_stream():
            if not split.is_whole_stream:
                self.source_checksum += int((split.keys(chunk.x) * 2**32).astype(np.int64).sum())
            rows = split.select(chunk)
            hashes = stream_mixing.row_hashes(*rows)
            self._add_to_sample(rows, hashes)
            self.count += len(rows.x)
            self.checksum = (self.checksum + int(hashes.sum())) % 2**64
            if split.classify and len(self.labels) <= dataset.MAX_CLASSES:
                self.labels.update(np.unique(rows.y).tolist())
            if measures_scaling:
                self.inputs.add(rows.x)
                if not split.classify:
                    self.targets.add(rows.y)

    def _add_to_sample(self, rows: Rows, hashes: np.ndarray) -> None:
        """Keeps the rows with the highest hashes: a fair sample, even of a sorted stream."""
        lowest_kept = self._sample[0][0] if len(self._sample) == _SAMPLE_ROWS else 0
        for i in np.flatnonzero(hashes >= np.uint64(lowest_kept)):
            entry = (int(hashes[i]), self.count + int(i), np.array(rows.x[i]), np.array(rows.y[i]))
            heapq.heappush(self._sample, entry)
            if len(self._sample) > _SAMPLE_ROWS:
                heapq.heappop(self._sample)

    def sample(self) -> Rows:
        _, _, x, y = zip(*sorted(self._sample), strict=True)
        return Rows(np.stack(x), np.stack(y))


@dataclass(frozen=True)
class StreamedDataset(dataset.Dataset):
    """Rows that are read again in each epoch. `train`, `validation` and `test` are only samples.

    Attributes:
        scalings: That of the inputs, and for a regression that of the targets.
    """

    streams: dict[str, _StreamSplit] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    scalings: tuple[Scaling, ...] = ()
    checksum: str = ""

    @property
    def sizes(self) -> dict[str, int]:
        return self.counts

    @functools.cached_property
    def input_scaling(self) -> Scaling:
        return self.scalings[0]

    @functools.cached_property
    def target_scaling(self) -> Scaling:
        return self.scalings[1]

    def contents(self) -> list[np.ndarray]:
        """Returns what the model is built from. `stream_checksum` stands for the rows."""
        summary = np.frombuffer(json.dumps([self.counts, self.classes]).encode(), np.uint8)
        return [summary, *(array for s in self.scalings for array in dataclasses.astuple(s))]

    def stream_checksum(self) -> str:
        return self.checksum

    def given_splits(self) -> list[str]:
        return [name for name, split in self.streams.items() if split.is_whole_stream]

    def random_split_method(self) -> str:
        return "at random"

    def suits_linear_model(self) -> bool:
        return False

    def check_training(self, needs_all_rows: bool, shuffle: bool, key: KeyPath) -> None:
        if needs_all_rows:
            raise InputError(
                "a stream needs a number as `batch_size`, and allows no `early_stopping.then`.", key
            )
        if shuffle and self._is_too_sorted_to_mix:
            raise InputError(
                f"the stream is sorted by its targets, and only {self._window_rows:,} of its "
                f"{self.counts['train']:,} training rows can be shuffled at a time. Mix it at the "
                "source, as by interleaving its files, or set `shuffle: false` to keep its order.",
                ("data", "python"),
            )

    @property
    def _window_rows(self) -> int:
        """How many rows are shuffled together. The windows are equal, so that none is tiny."""
        rows, row_bytes = self.counts["train"], sum(array[:1].nbytes for array in self.train)
        windows = math.ceil(rows * row_bytes / stream_mixing.WINDOW_BYTES)
        return math.ceil(rows / windows)

    @functools.cached_property
    def _is_too_sorted_to_mix(self) -> bool:
        if self._window_rows >= self.counts["train"]:
            return False
        split = self.streams["train"]
        targets = (split.select(chunk).y for chunk in split.read_stream())
        if self.classes:
            classes = np.array(self.classes)
            labels, kinds = (dataset.positions(y, classes) for y in targets), len(classes)
        else:
            # The label of a regression's row is how many of its targets are above their mean.
            mean = self.target_scaling.mean
            labels, kinds = ((y > mean).sum(axis=1) for y in targets), len(mean) + 1
        return stream_mixing.differs_between_windows(labels, kinds, self._window_rows)

    def feed(self, split: str, targets: TargetEncoder, size: int, seed: int | None) -> Feed:
        return self._batches(split, targets, size, None if seed is None else EpochOrder(seed))

    def training_feed(
        self, targets: TargetEncoder, size: int, seed: int | None
    ) -> tuple[Feed, list[keras.callbacks.Callback]]:
        order = None if seed is None else EpochOrder(seed)
        return self._batches("train", targets, size, order), [] if order is None else [order]

    def _batches(
        self, name: str, targets: TargetEncoder, size: int, order: EpochOrder | None
    ) -> Feed:
        split, floatx, classes = self.streams[name], precision.floatx(), np.array(self.classes)

        def for_model(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
            y = targets(rows.y)
            return rows.x, y.astype(floatx) if y.dtype.kind == "f" else y

        def convert(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = split.select(split.checked(x, y))
            return for_model(dataset.with_positions(rows, classes) if self.classes else rows)

        example = for_model(Rows(*(array[:1] for array in self.splits[name])))
        order_of = None if order is None else order.of_window
        return split.chunks.batches(convert, example, size, order_of, self._window_rows), None


def prepare(given: dict[str, Any], classify: bool, settings: Any, seed: int) -> StreamedDataset:
    """Reads each split once, to check it and to count it.

    Args:
        given: What `by_split` returned.
        settings: The recipe's `data`.
    """
    if settings.split == "ordered":
        raise InputError("a stream is not split by order. Return a dataset for each split.")
    if settings.test and "test" in given:
        raise InputError("this source has its own test rows. Remove `test`.", ("data", "test"))
    try:
        split_seed = seeds.derive(seed, "lots")
        splits = {
            name: _StreamSplit(backend.batches.chunks_of(stream), classify, split_seed)
            for name, stream in given.items()
        }
        validation = 0 if "val" in given else settings.validation * (1 - settings.test)
        whole, start = splits["train"], 0.0
        for name, share in (("test", settings.test), ("val", validation)):
            if share:
                splits[name] = dataclasses.replace(whole, start=start, stop=start + share)
                start += share
        splits["train"] = dataclasses.replace(whole, start=start)
        return _scan({name: splits[name] for name in _SPLIT_NAMES.values() if name in splits})
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the dataset can't be used: {error}") from error


def _scan(splits: dict[str, _StreamSplit]) -> StreamedDataset:
    scans = {name: _SplitScan(split, name == "train") for name, split in splits.items()}
    for name, scan in scans.items():
        if not scan.count:
            raise InputError(f"the {name} split has no rows. Change its share.")
    shares = [scans[name] for name, split in splits.items() if not split.is_whole_stream]
    if len({scan.source_checksum for scan in shares}) > 1:
        raise InputError(
            "the dataset gave other rows on a second pass, so it can't be split without a "
            "leak. Return `(train, validation)`, or set `validation: 0`."
        )
    samples = {name: scan.sample() for name, scan in scans.items()}
    if len({(rows.x.shape[1:], rows.y.shape[1:]) for rows in samples.values()}) > 1:
        raise InputError("the held-out rows have another shape than the training rows.")
    if "val" in splits and splits["val"].is_whole_stream:
        _refuse_overlap(splits["train"], samples["val"])
    training, labels = scans["train"], None
    statistics = [training.inputs]
    if splits["train"].classify:
        classes = np.array(sorted(training.labels))
        labels = classes.tolist()
        dataset.check_classes(labels, training.count, dataset.are_fractions(classes))
        for scan in scans.values():
            dataset.positions(np.array(list(scan.labels)), classes)
        samples = {name: dataset.with_positions(rows, classes) for name, rows in samples.items()}
    else:
        statistics.append(training.targets)
    return StreamedDataset(
        train=samples["train"],
        validation=samples.get("val"),
        test=samples.get("test"),
        classes=labels,
        feature_axis=-1,
        streams=splits,
        counts={name: scan.count for name, scan in scans.items()},
        scalings=tuple(_rounded(each.scaling()) for each in statistics),
        checksum="".join(f"{scan.checksum:016x}" for scan in scans.values()),
    )


def _rounded(scaling: Scaling) -> Scaling:
    """Drops the last digits, which depend on the order of the rows."""
    spread = scaling.spread.astype(np.float32).astype(float)
    mean = np.round(scaling.mean / spread * 2**20) * spread / 2**20
    return dataclasses.replace(scaling, mean=mean, spread=spread)


def _refuse_overlap(training: _StreamSplit, validation: Rows) -> None:
    """Catches a `shuffle` before `take` and `skip`, which deals the rows anew in each pass."""
    keys = np.unique(training.keys(validation.x))
    seen_in_training = np.zeros(len(keys), bool)
    for chunk in training.read_stream():
        seen_in_training |= np.isin(keys, training.keys(training.select(chunk).x))
    # Where the validation rows repeat among themselves, meeting them in training is no surprise.
    if seen_in_training.mean() > 0.5 and len(keys) == len(validation.x) > 10:
        raise InputError(
            "most validation rows are training rows too. Split before you `shuffle`, or return "
            "one dataset and set `validation` to a share."
        )
