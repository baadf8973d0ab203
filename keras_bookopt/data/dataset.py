"""A source's rows, checked and split."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from ..support.errors import InputError
from .scaling import Scaling
from .sources import Contents, Rows
from .splits import divide

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Dataset:
    """Rows in memory.

    Targets are positions in `classes`, or if that is None a matrix with a row per example. With
    several yes-or-no targets they are a matrix of 0 and 1, and `classes` has a pair for each.
    """

    train: Rows
    validation: Rows | None
    test: Rows | None
    classes: list[Any] | None
    feature_axis: int | None
    """The axis whose entries are scaled separately: columns or channels. None for grey images."""

    @property
    def splits(self) -> dict[str, Rows]:
        named = {"train": self.train, "val": self.validation, "test": self.test}
        return {name: rows for name, rows in named.items() if rows is not None}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(rows.x) for name, rows in self.splits.items()}

    @functools.cached_property
    def input_scaling(self) -> Scaling:
        return Scaling.of(self.train.x, self.feature_axis)

    @functools.cached_property
    def target_scaling(self) -> Scaling:
        return Scaling.of(self.train.y, axis=-1)

    def input_layers(self, scale: bool) -> list[keras.Layer]:
        """What goes in front of the hidden layers."""
        return [self.input_scaling.layer("scaling")] if scale else []

    def inputs(self) -> dict[str, Any]:
        """What `predict` must know of the inputs, as JSON."""
        return {"low": self.input_scaling.low.tolist(), "high": self.input_scaling.high.tolist()}

    def contents(self) -> list[np.ndarray]:
        """All that a result depends on."""
        return [array for rows in self.splits.values() for array in rows]

    def details(self) -> list[str]:
        """How the source was read."""
        return []

    def feed(
        self, split: str, targets: Callable[[np.ndarray], np.ndarray], size: int, seed: int | None
    ) -> tuple[Any, ...]:
        """The `x` and `y` of `fit`. Only a stream needs the batch size and the order's seed."""
        rows = self.splits[split]
        return rows.x, targets(rows.y)


def prepare(
    contents: Contents, classify: bool, validation: float, test: float, seed: int, ordered: bool
) -> Dataset:
    if test and contents.test is not None:
        raise InputError("this source has its own test rows. Remove `test`.", ("data", "test"))
    rows = checked(contents.rows, classify, "")
    held = None if contents.test is None else checked(contents.test, classify, "_test")
    if held is not None and [a.shape[1:] for a in held] != [a.shape[1:] for a in rows]:
        raise InputError("the test rows have another shape than the training rows.")
    labels = None
    if classify:
        classes = np.unique(rows.y)
        check_classes(labels := classes.tolist(), len(rows.y), are_fractions(classes))
        rows = rows._replace(y=positions(rows.y, classes))
        held = held and held._replace(y=positions(held.y, classes))
    parts = divide(len(rows.x), validation, test, seed, rows.y if classify else None, ordered)
    split = {
        name: rows if len(part) == len(rows.x) else Rows(rows.x[part], rows.y[part])
        for name, part in parts.items()
    }
    check_labels_are_trained(split, labels)
    axis = None if contents.images and rows.x.ndim <= 3 else -1
    return Dataset(split["train"], split.get("val"), split.get("test", held), labels, axis)


def checked(rows: Rows, classify: bool, suffix: str, first_row: int = 0) -> Rows:
    x, y = rows
    if not (x.ndim and y.ndim and x.size and y.size and len(x) == len(y)):
        raise InputError(
            f"`x{suffix}` and `y{suffix}` must have one row for each example, but their shapes "
            f"are {x.shape} and {y.shape}."
        )
    for name, array, kinds in (("x", x, "biuf"), ("y", y, "biufUS" if classify else "biuf")):
        if array.dtype.kind not in kinds:
            raise InputError(f"`{name}{suffix}` must hold numbers, but holds {array.dtype}.")
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            index = np.unravel_index(finite.argmin(), array.shape)
            place = ", ".join(map(str, (first_row + index[0], *index[1:])))
            raise InputError(
                f"{name}{suffix}[{place}] is {array[index]}. Fill it in, or remove the row."
            )
    x, y = x[:, None] if x.ndim == 1 else x, y.reshape(len(y), -1)
    if not classify:
        return Rows(x, y.astype(np.float64))
    if y.shape[1] == 1:
        return Rows(x, y[:, 0].astype(str) if y.dtype.kind == "S" else y[:, 0])
    if not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
        raise InputError(
            f"`y{suffix}` must have one label in each row, or be one-hot, but has shape {y.shape}. "
            "For several numeric targets, use `task: regression`."
        )
    return Rows(x, y.argmax(axis=1))


def are_fractions(classes: np.ndarray) -> bool:
    return classes.dtype.kind == "f" and bool((classes % 1).any())


def check_classes(classes: Sequence[Any], rows: int, fractional: bool) -> None:
    if fractional or len(classes) > min(MAX_CLASSES, max(rows // 3, 20)):
        raise InputError(
            f"the targets take {len(classes):,} values in {rows:,} rows, and do not look like "
            "classes. Use `task: regression`.",
            ("task",),
        )
    if len(classes) < 2:
        label = f"the label {classes[0]}" if classes else "a blank label"
        raise InputError(f"every row has {label}, so there is nothing to learn.")


def check_labels_are_trained(splits: dict[str, Rows], classes: list[Any] | None) -> None:
    if classes is not None and splits["train"].y.ndim == 1:
        for rows in splits.values():
            for label in np.setdiff1d(rows.y, splits["train"].y)[:1]:
                raise InputError(
                    f"the label {classes[label]} is only in rows that are held out. Hold out "
                    "fewer, or split at random if the rows are sorted by label."
                )


def positions(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    unseen = ~np.isin(y, classes)
    if unseen.any():
        raise InputError(
            f"the held-out rows have the label {y[unseen][0]}, which no training row has."
        )
    return np.searchsorted(classes, y).astype(np.int32)
