"""Finds a column's categories or labels, and gives each row the number of its own.

A category is named by its loose key, so that `Oslo` becomes `oslo`. Only where two categories
share a key, as `AA` and `Aa` do, is each named by its spelling. A *literal* column is one that the
recipe lists under `categorical`: all its spellings are categories, and `NA` is not a blank.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...support.errors import InputError
from ..columns import Column
from . import words
from .reading import Table, Text

MAX_CATEGORIES = 1000

# A second spelling with this share of a category's rows is no slip of the pen.
_COMMON_SHARE = 0.15


def _loose_keys(spelled: pa.Array, literal: bool) -> pa.Array:
    return words.loose_keys(spelled, ("",) if literal else words.BLANKS)


class Categories:
    """The categories of a training table's column.

    Attributes:
        names: Their names, in alphabetical order.
        typed: The commonest spelling of each.
        of_row: The position in `names` of each row's category.
    """

    def __init__(self, table: Table, key: str, literal: bool) -> None:
        self._column_name = table.name(key)
        self._literal = literal
        self._text = values, codes = table.text(key)
        rows_of_value = np.bincount(codes, minlength=len(values))
        encoded = words.spellings(values).dictionary_encode()
        spelled, spelling_of_value = encoded.dictionary, encoded.indices.to_numpy()
        names = _loose_keys(spelled, literal)
        groups = names.dictionary_encode().indices.to_numpy()
        if literal:
            names = pc.if_else(np.bincount(groups)[groups] > 1, spelled, names)
        elif not set(names.unique()[:6].to_pylist()) <= {"", "yes", "no", "true", "false"}:
            counts = np.bincount(spelling_of_value, rows_of_value)
            counts[pc.equal(names, "").to_numpy(zero_copy_only=False)] = 0
            self._refuse_rival_spellings(spelled, groups, counts)
        self.names = names.unique().sort()
        self._of_value = pc.index_in(names, self.names).to_numpy()[spelling_of_value]
        self.of_row = self._of_value[codes]
        commonest_first = np.argsort(rows_of_value, kind="stable")[::-1]
        firsts = np.unique(self._of_value[commonest_first], return_index=True)[1]
        self.typed = spelled.take(spelling_of_value[commonest_first[firsts]])

    def _refuse_rival_spellings(
        self, spelled: pa.Array, groups: np.ndarray, counts: np.ndarray
    ) -> None:
        """A stray spelling joins the common one, but two common ones may mean different things."""
        fewest_rows = np.clip(counts.sum() / 100, 3, 30)
        group_rows = np.bincount(groups, counts)[groups]
        is_common = (counts >= fewest_rows) & (counts >= _COMMON_SHARE * group_rows)
        has_rival = is_common & (np.bincount(groups, is_common)[groups] > 1)
        if has_rival.any():
            rivals = spelled.filter(is_common & (groups == groups[has_rival.argmax()])).to_pylist()
            raise InputError(
                f"the column '{self._column_name}' has {' and '.join(map(repr, rivals)):.200}, "
                "each in many rows. If they mean different things, list the column under "
                "`categorical`. If not, spell them alike."
            )

    def fit(self, training_rows: np.ndarray) -> tuple[Column | None, np.ndarray]:
        """Keeps the commonest categories of the training rows, among which a blank is one.

        Returns the column if it varies, and for each of `names` its number in it, or 0.
        """
        counts = np.bincount(self.of_row[training_rows], minlength=len(self.names))
        commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        kept = np.sort(commonest[counts[commonest] > 0])
        numbers = np.zeros(len(self.names), int)
        numbers[kept] = np.arange(1, len(kept) + 1)
        if len(kept) < 2:
            return None, numbers
        names = self.names.take(kept).to_pylist()
        trained = np.unique(self._text.codes[training_rows])
        spellings = {}
        for value in trained[numbers[self._of_value[trained]] > 0]:
            cell, number = self._text.values[value].as_py(), int(numbers[self._of_value[value]])
            if not (cell.isascii() and cell.lower() == names[number - 1]):
                spellings[cell] = number
        # A category that was not kept must not pass for another spelling of one that was.
        keys = _loose_keys(self.names, self._literal)
        is_lookalike = pc.and_(pc.is_in(keys, keys.take(kept)), pa.array(numbers == 0))
        spellings |= dict.fromkeys(self.names.filter(is_lookalike).to_pylist(), 0)
        column = Column(
            self._column_name,
            "category",
            categories=names,
            shares=(counts[kept] / counts[kept].sum()).tolist(),
            literal=self._literal,
            spellings=spellings,
        )
        return column, numbers

    def labels(self) -> dict[str, Any]:
        """Returns each class's label by name: a whole number, or the text as it was typed."""
        typed = dict(zip(self.names.to_pylist(), self.typed.to_pylist(), strict=True))
        typed.pop("", None)
        if not all(name.removeprefix("-").isdecimal() and len(name) < 16 for name in typed):
            return typed
        typed = {name: typed[name] for name in sorted(typed, key=int)}
        if self._literal:
            are_integers = all(text == str(int(name)) for name, text in typed.items())
        else:  # Here 1.0 is the class 1, but 01 stays text.
            are_integers = all(text.startswith(name) for name, text in typed.items())
        return {name: int(name) for name in typed} if are_integers else typed


def numbered(names: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names, 1)}


def look_up(text: Text, known: Mapping[str, int], literal: bool) -> np.ndarray:
    """Returns each row's number in `known`, or 0.

    A cell that is not known as it is spelt matches by its loose key, if only one number has that.
    """
    known_spellings = words.spellings(pa.array(list(known), pa.string()))
    numbers_by_key = collections.defaultdict(set)
    known_keys = _loose_keys(known_spellings, literal).to_pylist()
    for key, number in zip(known_keys, known.values(), strict=True):
        numbers_by_key[key].add(number)
    loose = {key: numbers.pop() for key, numbers in numbers_by_key.items() if len(numbers) == 1}

    spelled = words.spellings(text.values)
    exact_numbers = pa.array(list(known.values())).take(pc.index_in(spelled, known_spellings))
    positions = pc.index_in(_loose_keys(spelled, literal), pa.array(list(loose), pa.string()))
    loose_numbers = pa.array(list(loose.values()), pa.int64()).take(positions)
    return pc.coalesce(exact_numbers, loose_numbers, 0).to_numpy()[text.codes]
