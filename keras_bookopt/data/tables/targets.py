"""A table's target columns."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...support.errors import InputError
from .. import dataset
from . import categories
from .reading import Table

_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[-+]?\d+)?")


class Targets:
    """Numbers, or labels numbered by the first table that is read.

    Args:
        literal: The keys of columns in which "NA" is a label.
    """

    def __init__(
        self, keys: Sequence[str], classify: bool, literal: Sequence[str], skip_blanks: bool
    ) -> None:
        self.keys, self.classify, self._literal = keys, classify, literal
        self._skip_blanks = skip_blanks
        self._known: dict[str, tuple[list[str], list[Any]]] = {}

    @property
    def classes(self) -> list[Any] | None:
        labels = [shown for _, shown in self._known.values()]
        return (labels if len(labels) > 1 else labels[0]) if labels else None

    def read(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """The targets of all rows, and the positions of the rows that have them all."""
        first = not self._known
        read = self._labels if self.classify else Table.take_numbers
        y = np.stack([read(table, key) for key in self.keys], axis=1)
        blank = np.isnan(y)
        if blank.any() and (not self._skip_blanks or blank.any(axis=1).all()):
            row, column = np.argwhere(blank)[0]
            raise table.error(
                self.keys[column],
                row,
                f"the target is blank or infinite, as in {blank.any(axis=1).sum():,} rows. Fill it "
                "in, or leave such rows out with `skip_blank_targets: true`."
                + " If a label such as NA is meant, list the target under `categorical`."
                * self.classify,
            )
        if self.classify:
            if first:
                self._check_labels(table)
            y = np.nan_to_num(y).astype(np.int32)
            y = y if y.shape[1] > 1 else y[:, 0]
        return y, np.flatnonzero(~blank.any(axis=1))

    def _labels(self, table: Table, key: str) -> np.ndarray:
        text, literal = table.text(key), key in self._literal
        if key not in self._known:
            self._known[key] = categories.labels(text, literal)
        numbers = categories.numbered(text, ["", *self._known[key][0]], literal)
        if not numbers.all():
            row = int(numbers.argmin())
            label = text.values[text.codes[row]].as_py()
            raise table.error(key, row, f"no training row has the label {label!r:.60}.")
        return np.where(numbers == 1, np.nan, numbers - 2)

    def _check_labels(self, table: Table) -> None:
        for key, (keys, shown) in self._known.items():
            numeric = key not in self._literal and all(map(_NUMBER.fullmatch, keys))
            whole = all(k.removeprefix("-").isdecimal() for k in keys)
            dataset.check_classes(shown, table.rows, numeric and not whole)
            if len(self.keys) > 1 and len(keys) != 2:
                raise InputError(
                    f"several targets must have two labels each, but '{table.name(key)}' has "
                    f"{len(keys)}. Train a model for each target.",
                    ("data", "target"),
                )
