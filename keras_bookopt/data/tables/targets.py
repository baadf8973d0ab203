"""A table's target columns."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...support.errors import InputError
from ...support.words import count_of
from .. import dataset
from . import categories
from .reading import Form, Table

_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[-+]?\d+)?")


class Targets:
    """Numbers, or labels. The first table that is read decides which labels there are.

    Args:
        literal: The keys of the columns that the recipe lists under `categorical`.
    """

    def __init__(
        self, keys: Sequence[str], classify: bool, literal: Sequence[str], skip_blanks: bool
    ) -> None:
        self.keys = keys
        self.forms: dict[str, Form] = dict.fromkeys(keys, "text" if classify else "number")
        self._classify = classify
        self._literal = literal
        self._skip_blanks = skip_blanks
        self._labels: dict[str, dict[str, Any]] = {}

    @property
    def classes(self) -> list[Any] | None:
        """The labels of one target, a list of them for several, or None for numbers."""
        if not self._classify:
            return None
        classes = [list(labels.values()) for labels in self._labels.values()]
        return classes if len(classes) > 1 else classes[0]

    def read(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Returns the targets of all rows, and the positions of the rows that have them all."""
        is_first_table = not self._labels
        read = self._read_labels if self._classify else Table.take_numbers
        y = np.stack([read(table, key) for key in self.keys], axis=1)
        is_blank = np.isnan(y).any(axis=1)
        if is_blank.all() or (is_blank.any() and not self._skip_blanks):
            row, column = np.argwhere(np.isnan(y))[0]
            problem = (
                f"the target is blank or infinite in {count_of(int(is_blank.sum()), 'row')}. Fill "
                "it in, or leave such rows out with `skip_blank_targets: true`."
            )
            if self._classify:
                problem += " If a label such as NA is meant, list the target under `categorical`."
            raise table.error(self.keys[column], row, problem)
        if self._classify:
            if is_first_table:
                self._check_labels(table)
            y = np.nan_to_num(y).astype(np.int32)
            y = y if y.shape[1] > 1 else y[:, 0]
        return y, np.flatnonzero(~is_blank)

    def _read_labels(self, table: Table, key: str) -> np.ndarray:
        """Returns each row's class counted from 0, or NaN for a blank."""
        text, literal = table.text(key), key in self._literal
        if key not in self._labels:
            self._labels[key] = categories.Categories(table, key, literal).labels()
        numbers = categories.look_up(text, categories.numbered(["", *self._labels[key]]), literal)
        if not numbers.all():
            row = int(numbers.argmin())
            label = text.values[text.codes[row]].as_py()
            raise table.error(key, row, f"no training row has the label {label!r:.60}.")
        return np.where(numbers == 1, np.nan, numbers - 2)

    def _check_labels(self, table: Table) -> None:
        for key, labels in self._labels.items():
            numeric = key not in self._literal and all(map(_NUMBER.fullmatch, labels))
            whole = all(name.removeprefix("-").isdecimal() for name in labels)
            dataset.check_classes(list(labels.values()), table.rows, numeric and not whole)
            if len(self.keys) > 1 and len(labels) != 2:
                raise InputError(
                    f"several targets must have two labels each, but '{table.name(key)}' has "
                    f"{len(labels)}. Train a model for each target.",
                    ("data", "target"),
                )
