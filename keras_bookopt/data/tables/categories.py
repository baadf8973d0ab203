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


def _named(table: Table, key: str, literal: bool) -> tuple[pa.Array, np.ndarray]:
    """Returns the categories in alphabetical order, and the one that each distinct cell is in."""
    values, codes = table.text(key)
    spelled = words.spellings(values).dictionary_encode()
    spelling_of_value = spelled.indices.to_numpy()
    names = _loose_keys(spelled.dictionary, literal)
    groups = names.dictionary_encode().indices.to_numpy()
    if literal:
        names = pc.if_else(np.bincount(groups)[groups] > 1, spelled.dictionary, names)
    elif not set(names.unique()[:20].to_pylist()) <= {"", "yes", "no", "true", "false"}:
        counts = np.bincount(spelling_of_value[codes], minlength=len(groups))
        counts[pc.equal(names, "").to_numpy(zero_copy_only=False)] = 0
        _refuse_rival_spellings(table, key, spelled.dictionary, groups, counts)
    in_order = names.unique().sort()
    return in_order, pc.index_in(names, in_order).to_numpy()[spelling_of_value]


def _refuse_rival_spellings(
    table: Table, key: str, spelled: pa.Array, groups: np.ndarray, counts: np.ndarray
) -> None:
    """A stray spelling joins the common one, but two common ones may mean different things."""
    fewest_rows = np.clip(table.rows / 100, 3, 30)
    group_rows = np.bincount(groups, counts)[groups]
    is_common = (counts >= fewest_rows) & (counts >= _COMMON_SHARE * group_rows)
    has_rival = is_common & (np.bincount(groups, is_common)[groups] > 1)
    if has_rival.any():
        rivals = spelled.filter(is_common & (groups == groups[has_rival.argmax()])).to_pylist()
        raise InputError(
            f"the column '{table.name(key)}' has {' and '.join(map(repr, rivals)):.200}, each in "
            "many rows. If they mean different things, list the column under `categorical`. If "
            "not, spell them alike."
        )


def fit(table: Table, key: str, training_rows: np.ndarray, literal: bool) -> Column | None:
    """Keeps the commonest categories of the training rows. A blank is a category too."""
    values, codes = table.text(key)
    all_names, category_of_value = _named(table, key, literal)
    counts = np.bincount(category_of_value[codes[training_rows]], minlength=len(all_names))
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(MAX_CATEGORIES, (counts > 0).sum())])
    if len(kept) < 2:
        return None
    names = all_names.take(kept).to_pylist()
    number_of_category = np.zeros(len(all_names), int)
    number_of_category[kept] = np.arange(1, len(kept) + 1)
    number_of_value = number_of_category[category_of_value]

    spellings = {}
    trained = np.unique(codes[training_rows])
    for value in trained[number_of_value[trained] > 0]:
        cell, number = values[value].as_py(), int(number_of_value[value])
        if not (cell.isascii() and cell.lower() == names[number - 1]):
            spellings[cell] = number
    # A category that was not kept must not pass for another spelling of one that was.
    dropped = all_names.filter(number_of_category == 0)
    is_lookalike = pc.is_in(_loose_keys(dropped, literal), _loose_keys(pa.array(names), literal))
    spellings |= dict.fromkeys(dropped.filter(is_lookalike).to_pylist(), 0)

    shares = (counts[kept] / counts[kept].sum()).tolist()
    name = table.name(key)
    return Column(
        name, "category", categories=names, shares=shares, literal=literal, spellings=spellings
    )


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


def as_typed(table: Table, key: str, literal: bool) -> dict[str, str]:
    """Returns the commonest spelling of each category, by name, in alphabetical order."""
    values, codes = table.text(key)
    names, category_of_value = _named(table, key, literal)
    commonest_first = np.argsort(np.bincount(codes, minlength=len(values)), kind="stable")[::-1]
    _, firsts = np.unique(category_of_value[commonest_first], return_index=True)
    spelled = words.spellings(values.take(commonest_first[firsts]))
    return dict(zip(names.to_pylist(), spelled.to_pylist(), strict=True))


def labels(table: Table, key: str, literal: bool) -> dict[str, Any]:
    """Returns each class's label by name: a whole number, or the text as it was typed."""
    typed = as_typed(table, key, literal)
    typed.pop("", None)
    if not all(name.removeprefix("-").isdecimal() and len(name) < 16 for name in typed):
        return typed
    typed = {name: typed[name] for name in sorted(typed, key=int)}
    if literal:
        are_integers = all(text == str(int(name)) for name, text in typed.items())
    else:  # Here 1.0 is the class 1, but 01 stays text.
        are_integers = all(text.startswith(name) for name, text in typed.items())
    return {name: int(name) for name in typed} if are_integers else typed
