"""Tells dates, truth values and categories apart, and numbers the categories and labels."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...support.errors import InputError
from ..columns import Column, Kind
from . import words
from .dates import Dates
from .reading import Table, Text

MAX_CATEGORIES = 1000

# So many values that are nearly all different, or numbers with a unit, are no categories.
_FEW = 20
_WITH_UNIT = r"^\D{0,4}\d[\d.,:]* ?\D{0,8}$"


def keyed(text: Text, literal: bool) -> Text:
    """With the spellings of one category merged, in alphabetical order."""
    keys = words.keys(text.values, ("",) if literal else words.BLANKS)
    merged = keys.unique().sort()
    return Text(merged, pc.index_in(keys, merged).to_numpy()[text.codes])


def kind_of(table: Table, key: str) -> Kind:
    """Of a column that the recipe leaves to us."""
    if table.form(key) != "text":
        return "number"
    values, codes = table.text(key)
    counts = np.bincount(codes, minlength=len(values))[:2000]
    dates = Dates(values[:2000])
    if counts[dates.shaped].sum() > counts[~dates.blank].sum() / 2:
        return "date"
    keys = words.keys(values, words.BLANKS_AMONG_NUMBERS).unique()
    found = set(keys[: _FEW + 1].to_pylist()) - {"", "0", "1"}
    # An initial counts only beside its own opposite, or T, N and F would be truth values.
    initials = {word for word in found if len(word) == 1}
    if found <= words.TRUTH.keys() and any(initials <= pair for pair in words.PAIRS):
        return "boolean"
    if len(keys) > _FEW:
        example = f"such as {values[int(dates.blank.argmin())].as_py()!r:.40}"
        if len(keys) > table.rows / 2:
            raise InputError(
                f"the column '{table.name(key)}' has {len(keys):,} different texts in "
                f"{table.rows:,} rows, {example}. Give it as `id`, or list it under `ignore` or "
                "`categorical`."
            )
        if pc.mean(pc.match_substring_regex(keys, _WITH_UNIT)).as_py() > 0.9:
            raise InputError(
                f"the column '{table.name(key)}' has numbers with text, {example}. If that is a "
                "unit, remove it. If they are codes, list the column under `categorical`."
            )
    return "category"


def fitted(name: str, text: Text, training: np.ndarray, literal: bool) -> Column | None:
    """The commonest categories of the training rows. A blank is a category too."""
    values, codes = keyed(text, literal)
    counts = np.bincount(codes[training], minlength=len(values))
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(MAX_CATEGORIES, (counts > 0).sum())])
    if len(kept) < 2:
        return None
    shares = (counts[kept] / counts[kept].sum()).tolist()
    names = values.take(kept).to_pylist()
    cells = text.values.take(np.unique(text.codes[training]))
    numbers = numbered(Text(cells, np.arange(len(cells))), names, literal).tolist()
    spellings = {
        cell: number
        for cell, number in zip(cells.to_pylist(), numbers, strict=True)
        if number and not (cell.isascii() and cell.lower() == names[number - 1])
    }
    return Column(
        name, "category", categories=names, shares=shares, literal=literal, spellings=spellings
    )


def numbered(text: Text, known: list[str], literal: bool) -> np.ndarray:
    """Each row's place in `known` counted from 1, or 0."""
    keys = words.keys(text.values, ("",) if literal else words.BLANKS)
    return (pc.index_in(keys, pa.array(known)).fill_null(-1).to_numpy() + 1)[text.codes]


def labels(text: Text, literal: bool) -> tuple[list[str], list[Any]]:
    """The classes' keys, and how each is shown: as a number, or in its commonest spelling."""
    values, codes = keyed(text, literal)
    keys = [key for key in values.to_pylist() if key]
    if all(key.removeprefix("-").isdecimal() and len(key) < 16 for key in keys):
        keys.sort(key=int)
    of_value = np.zeros(len(text.values), int)
    of_value[text.codes] = codes
    spellings, all_keys = words.tidied(text.values).to_pylist(), values.to_pylist()
    # Later entries win, and those are the commoner ones.
    order = np.argsort(np.bincount(text.codes, minlength=len(spellings)), kind="stable")
    shown = {all_keys[of_value[i]]: spellings[i] for i in order}
    if all(
        key.removeprefix("-").isdecimal() and len(key) < 16 and shown[key].startswith(key)
        for key in keys
    ):
        return keys, list(map(int, keys))
    return keys, [shown[key] for key in keys]
