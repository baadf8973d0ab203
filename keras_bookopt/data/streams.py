"""Data that do not fit in memory, from a `python` source that returns `tf.data` datasets."""

import collections
import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import backend
from ..support import precision, seeds
from ..support.errors import InputError
from . import dataset
from .scaling import Scaling, Tally
from .sources import Rows

_SAMPLE_ROWS = 1024
_NAMES = {"train": "train", "validation": "val", "test": "test"}


def named(returned: Any) -> dict[str, Any]:
    """The datasets by split, or nothing if the function gave arrays."""
    if not isinstance(returned, dict):
        several = returned if isinstance(returned, tuple | list) else [returned]
        returned = dict(zip(_NAMES, several, strict=False))
    streams = [hasattr(value, "element_spec") for value in returned.values()]
    if not any(streams):
        return {}
    if not (all(streams) and {"train"} <= returned.keys() <= _NAMES.keys()):
        raise InputError(
            "name the datasets train, validation and test, or give them in that order."
        )
    return {_NAMES[name]: value for name, value in returned.items()}


@dataclass(frozen=True)
class _Part:
    """The rows of a stream whose lot, a number from 0 to 1, is from `start` up to `stop`.

    The lot is a hash of the row, so a stream that shuffles itself is split the same each time.
    """

    chunks: Any
    classify: bool
    seed: int
    start: float = 0.0
    stop: float = 1.0

    def lots(self, x: np.ndarray) -> np.ndarray:
        h = np.array([zlib.crc32(row) for row in np.ascontiguousarray(x)], np.uint64)
        h = (h + np.uint64(self.seed)) * np.uint64(0x9E3779B97F4A7C15)
        return ((h ^ h >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(11)) / 2**53

    def checked(self, x: np.ndarray, y: np.ndarray, first_row: int = 0) -> Rows:
        y = np.char.decode(y.astype(bytes)) if y.dtype == object else y
        return dataset.checked(Rows(x, y), self.classify, "", first_row)

    def own(self, rows: Rows) -> Rows:
        if (self.start, self.stop) == (0, 1):
            return rows
        lots = self.lots(rows.x)
        kept = (self.start <= lots) & (lots < self.stop)
        return Rows(rows.x[kept], rows.y[kept])

    def whole_stream(self) -> Iterator[Rows]:
        done = 0
        for x, y in self.chunks:
            yield self.checked(x, y, done)
            done += len(x)


@dataclass(frozen=True)
class Streams(dataset.Dataset):
    """Its `train`, `validation` and `test` hold only the first rows."""

    parts: dict[str, _Part] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    scalings: tuple[Any, ...] = ()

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
        """A summary that does not depend on the order of the rows."""
        summary = np.frombuffer(json.dumps([self.counts, self.classes]).encode(), np.uint8)
        return [summary, *(a for s in self.scalings for a in dataclasses.astuple(s))]

    def feed(
        self, split: str, targets: Callable[[np.ndarray], np.ndarray], size: int, seed: int | None
    ) -> tuple[Any, ...]:
        part, floatx = self.parts[split], precision.floatx()
        classes = np.array(self.classes)

        def for_model(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
            y = targets(rows.y)
            return rows.x, y.astype(floatx) if y.dtype.kind == "f" else y

        def change(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = part.own(part.checked(x, y))
            return for_model(_numbered(rows, classes) if self.classes else rows)

        return (part.chunks.batches(change, for_model(self.splits[split]), size, seed), None)


def _numbered(rows: Rows, classes: np.ndarray) -> Rows:
    return rows._replace(y=dataset.positions(rows.y, classes))


def _rounded(scaling: Scaling) -> Scaling:
    """Without the last digits, which depend on the order of the rows."""
    spread = scaling.spread.astype(np.float32).astype(float)
    mean = np.round(scaling.mean / spread * 2**20) * spread / 2**20
    return dataclasses.replace(scaling, mean=mean, spread=spread)


def prepare(given: dict[str, Any], classify: bool, settings: Any, seed: int) -> Streams:
    """Reads each split once, to check it and to count it. `settings` is a recipe's `data`."""
    if settings.split == "ordered":
        raise InputError("a stream is not split by order. Return a dataset for each split.")
    if settings.test and "test" in given:
        raise InputError("this source has its own test rows. Remove `test`.", ("data", "test"))
    try:
        parts = {
            name: _Part(backend.batches.chunks_of(d), classify, seeds.derive(seed, "lots"))
            for name, d in given.items()
        }
        validation = 0 if "val" in given else settings.validation * (1 - settings.test)
        whole, start = parts["train"], 0.0
        for name, share in (("test", settings.test), ("val", validation)):
            if share:
                parts[name] = dataclasses.replace(whole, start=start, stop=(start := start + share))
        parts["train"] = dataclasses.replace(whole, start=start)
        return _scanned({name: parts[name] for name in _NAMES.values() if name in parts})
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the dataset can't be used: {error}") from error


def _scanned(parts: dict[str, _Part]) -> Streams:
    classify = parts["train"].classify
    counts: dict[str, int] = collections.Counter()
    samples: dict[str, list[Rows]] = {name: [] for name in parts}
    labels: dict[str, set[Any]] = {name: set() for name in parts}
    tallies, checksums = [Tally(-1), Tally(-1)], set()
    for name, part in parts.items():
        checksum, shared = 0, (part.start, part.stop) != (0, 1)
        for chunk in part.whole_stream():
            checksum += int((part.lots(chunk.x) * 2**32).astype(np.int64).sum()) if shared else 0
            rows = part.own(chunk)
            samples[name] += [rows] * (counts[name] < _SAMPLE_ROWS)
            counts[name] += len(rows.x)
            if classify and len(labels[name]) <= dataset.MAX_CLASSES:
                labels[name].update(np.unique(rows.y).tolist())
            if name == "train":
                for tally, array in zip(tallies, rows[: 2 - classify], strict=False):
                    tally.add(array)
        checksums |= {checksum} if shared else set()
        if not counts[name]:
            raise InputError(f"the {name} split has no rows. Change its share.")
        if len(checksums) > 1:
            raise InputError(
                "the dataset gave other rows on a second pass, so it can't be split without a "
                "leak. Return `(train, validation)`, or set `validation: 0`."
            )
    first = {
        name: Rows(*(np.concatenate(arrays)[:_SAMPLE_ROWS] for arrays in zip(*some, strict=True)))
        for name, some in samples.items()
    }
    if len({(rows.x.shape[1:], rows.y.shape[1:]) for rows in first.values()}) > 1:
        raise InputError("the held-out rows have another shape than the training rows.")
    if "val" in parts and parts["val"].chunks is not parts["train"].chunks:
        _refuse_overlap(parts["train"], first["val"])
    classes = np.array(sorted(labels["train"]))
    if classify:
        dataset.check_classes(classes.tolist(), counts["train"], dataset.are_fractions(classes))
        dataset.positions(np.array(list(set().union(*labels.values()))), classes)
        first = {name: _numbered(rows, classes) for name, rows in first.items()}
    return Streams(
        first["train"],
        first.get("val"),
        first.get("test"),
        classes.tolist() if classify else None,
        -1,
        parts,
        dict(counts),
        tuple(_rounded(tally.scaling()) for tally in tallies[: 2 - classify]),
    )


def _refuse_overlap(training: _Part, validation: Rows) -> None:
    """`shuffle` before `take` and `skip` deals the rows anew in each pass."""
    lots = np.unique(training.lots(validation.x))
    met = np.zeros(len(lots), bool)
    for chunk in training.whole_stream():
        met |= np.isin(lots, training.lots(training.own(chunk).x))
    # Where the validation rows repeat among themselves, meeting them in training is no surprise.
    if met.mean() > 0.5 and len(lots) == len(validation.x) > 10:
        raise InputError(
            "most validation rows are training rows too. Split before you `shuffle`, or return "
            "one dataset and set `validation` to a share."
        )
