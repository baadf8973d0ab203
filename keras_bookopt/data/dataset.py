"""A source's rows, checked and split."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import seeds
from ..errors import InputError
from ..hashing import digest
from .sources import Contents, Rows
from .splits import split

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Dataset:
    """Targets are positions in `classes`, or if that is None a matrix with a row per example."""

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

    def sha256(self) -> str:
        return digest(array for rows in self.splits.values() for array in rows)


def prepare(
    contents: Contents, classify: bool, validation: float, test: float, seed: int
) -> Dataset:
    if test and contents.test is not None:
        raise InputError("this source has its own test rows. Remove `test`.", ("data", "test"))
    rows = _checked(contents.rows, classify, "")
    held = None if contents.test is None else _checked(contents.test, classify, "_test")
    if held is not None and [a.shape[1:] for a in held] != [a.shape[1:] for a in rows]:
        raise InputError("the test rows have another shape than the training rows.")
    classes = None
    if classify:
        classes = _classes(rows.y)
        rows = rows._replace(y=_positions(rows.y, classes))
        held = held and held._replace(y=_positions(held.y, classes))
    if test:
        rows, held = _divided(rows, test, seeds.derive(seed, "test"), classify)
    train, validated = _divided(rows, validation, seeds.derive(seed, "validation"), classify)
    grey = contents.images and rows.x.ndim <= 3
    labels = None if classes is None else classes.tolist()
    return Dataset(train, validated, held, labels, None if grey else -1)


def _divided(rows: Rows, share: float, seed: int, stratified: bool) -> tuple[Rows, Rows | None]:
    if not share:
        return rows, None
    kept, held = split(len(rows.x), share, seed, rows.y if stratified else None)
    if not len(kept):
        raise InputError(f"holding out {share:g} of {len(rows.x)} rows leaves none to train on.")
    return Rows(rows.x[kept], rows.y[kept]), Rows(rows.x[held], rows.y[held])


def _checked(rows: Rows, classify: bool, suffix: str) -> Rows:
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
            raise InputError(
                f"{name}{suffix}[{', '.join(map(str, index))}] is {array[index]}. "
                "Fill it in, or remove the row."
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


def _classes(y: np.ndarray) -> np.ndarray:
    classes = np.unique(y)
    fractional = y.dtype.kind == "f" and (classes % 1).any()
    if fractional or len(classes) > min(MAX_CLASSES, max(len(y) // 3, 20)):
        raise InputError(
            f"the targets take {len(classes):,} values in {len(y):,} rows, and do not look like "
            "classes. Use `task: regression`.",
            ("task",),
        )
    if len(classes) < 2:
        raise InputError(f"every row has the label {classes[0]}, so there is nothing to learn.")
    return classes


def _positions(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    unseen = ~np.isin(y, classes)
    if unseen.any():
        raise InputError(f"the test rows have the label {y[unseen][0]}, which no training row has.")
    return np.searchsorted(classes, y).astype(np.int32)
