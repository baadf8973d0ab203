"""A source's rows, checked and split."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from ..support.errors import InputError, KeyPath
from .scaling import Scaling
from .sources import Rows, SourceData
from .splits import divide

MAX_CLASSES = 100_000

Feed = tuple[Any, Any]
"""The `x` and `y` of `fit`: two arrays, or a stream of batches and None."""

TargetEncoder = Callable[[np.ndarray], np.ndarray]
"""Turns a dataset's targets into the form that the loss takes, such as one-hot rows."""


@dataclass(frozen=True)
class Dataset:
    """A recipe's data, split and in memory. Subclasses are for tables and for streams.

    Targets are positions in `classes`, or if that is None a matrix with a row per example. With
    several yes-or-no targets they are a matrix of 0 and 1, and `classes` has a pair for each.
    """

    train: Rows
    validation: Rows | None
    test: Rows | None
    classes: list[Any] | None
    feature_axis: int | None
    """The axis whose entries are scaled separately: columns or channels. None for grey images."""
    has_given_validation: bool = field(default=False, kw_only=True)
    """Whether the source set the validation rows apart by itself."""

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
        """Returns the layers that go in front of the hidden ones."""
        return [self.input_scaling.layer("scaling")] if scale else []

    def inputs(self) -> dict[str, Any]:
        """Returns what `predict` must know of the inputs, as JSON."""
        return {"low": self.input_scaling.low.tolist(), "high": self.input_scaling.high.tolist()}

    def contents(self) -> list[np.ndarray]:
        """Returns the arrays that a result depends on, for hashing."""
        return [array for rows in self.splits.values() for array in rows]

    def details(self) -> list[str]:
        """Returns lines about how the source was read."""
        return []

    def stream_checksum(self) -> str | None:
        """Returns a checksum of the rows that are not in memory, if there are any."""
        return None

    def given_splits(self) -> list[str]:
        """Returns the splits for which the recipe's share was not used."""
        return ["val"] if self.has_given_validation else []

    def random_split_method(self) -> str:
        return "at random, stratified" if self.train.y.ndim == 1 else "at random"

    def suits_linear_model(self) -> bool:
        """Returns whether a linear baseline can be fitted: the inputs are columns in memory."""
        return self.feature_axis == -1 and self.train.x.ndim == 2

    def check_training(self, needs_all_rows: bool, shuffle: bool, key: KeyPath) -> None:
        """Raises InputError if the phase at `key` can't train on these data.

        Args:
            needs_all_rows: Whether the phase holds all the rows at once, as a full batch does.
            shuffle: Whether it wants the rows in a new order in each epoch.
        """

    def feed(self, split: str, targets: TargetEncoder, size: int, seed: int | None) -> Feed:
        """Returns a split as `fit` takes it.

        Args:
            size: The batch size, for data that make their own batches.
            seed: What such data shuffle their rows with. None keeps the order.
        """
        rows = self.splits[split]
        return rows.x, targets(rows.y)

    def training_feed(
        self, targets: TargetEncoder, size: int, seed: int | None
    ) -> tuple[Feed, list[keras.callbacks.Callback]]:
        """Returns the training rows, and any callbacks that `fit` must be given with them."""
        return self.feed("train", targets, size, seed), []


def prepare(
    source: SourceData, classify: bool, validation: float, test: float, seed: int, ordered: bool
) -> Dataset:
    """Checks a source's rows, and holds out the shares `validation` and `test` of them."""
    if test and source.test is not None:
        raise InputError("this source has its own test rows. Remove `test`.", ("data", "test"))
    rows, given = checked(source.rows, classify, ""), {}
    for name, held_out in (("val", source.validation), ("test", source.test)):
        if held_out is not None:
            given[name] = checked(held_out, classify, f"_{name}")
            if [a.shape[1:] for a in given[name]] != [a.shape[1:] for a in rows]:
                raise InputError(
                    f"`x_{name}` or `y_{name}` has rows of another shape than the training rows."
                )
    labels = None
    if classify:
        classes = np.unique(rows.y)
        labels = classes.tolist()
        check_classes(labels, len(rows.y), are_fractions(classes))
        rows = with_positions(rows, classes)
        given = {name: with_positions(held_out, classes) for name, held_out in given.items()}
    validation = 0 if "val" in given else validation
    parts = divide(len(rows.x), validation, test, seed, rows.y if classify else None, ordered)
    splits = given | {
        name: rows if len(part) == len(rows.x) else Rows(rows.x[part], rows.y[part])
        for name, part in parts.items()
    }
    check_labels_are_trained(splits, labels)
    return Dataset(
        splits["train"],
        splits.get("val"),
        splits.get("test"),
        labels,
        feature_axis=None if source.images and rows.x.ndim <= 3 else -1,
        has_given_validation="val" in given,
    )


def checked(rows: Rows, classify: bool, suffix: str, first_row: int = 0) -> Rows:
    """Returns the rows with numeric targets as a matrix, or with labels as a vector.

    Args:
        suffix: What follows `x` and `y` in the user's names for the arrays, such as "_test".
        first_row: The number of the first row, if these are a chunk of a stream.
    """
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
            untrained = np.setdiff1d(rows.y, splits["train"].y)
            if len(untrained):
                raise InputError(
                    f"the label {classes[untrained[0]]} is only in rows that are held out. Hold "
                    "out fewer, or split at random if the rows are sorted by label."
                )


def with_positions(rows: Rows, classes: np.ndarray) -> Rows:
    return Rows(rows.x, positions(rows.y, classes))


def positions(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns the position of each label in the sorted `classes`."""
    unseen = ~np.isin(y, classes)
    if unseen.any():
        raise InputError(
            f"the held-out rows have the label {y[unseen][0]}, which no training row has."
        )
    return np.searchsorted(classes, y).astype(np.int32)
