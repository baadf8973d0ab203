"""Finds what would flatter or spoil a score: row counters, copied rows and rows of totals."""

import re
from collections.abc import Sequence

import numpy as np

from ...support.errors import InputError
from ..sources import Rows
from .reading import Table

_INDEX_NAME = re.compile(r"index|level_0|row_?(id|no|num|number|names?)?")
_TIME_WORDS = {"t", "time", "age", "year", "month", "week", "day", "hour", "minute", "second"}
_FEWEST_COUNTED_ROWS = 10
# With fewer copies than this, a score hardly changes.
_SHARE_OF_COPIES = 0.05
_FEWEST_GROUPS = 30


def is_row_counter(table: Table, key: str) -> bool:
    """Whether a column only numbers the rows. In a sorted file, that gives the target away."""
    if table.form(key) != "number" or table.rows < _FEWEST_COUNTED_ROWS:
        return False
    if _INDEX_NAME.fullmatch(key):
        values = table.numbers(key)
        return bool((values % 1 == 0).all()) and _count_distinct(values) == table.rows
    if _TIME_WORDS.intersection(key.split("_")):
        return False
    start = table.first_numbers(key)
    # A count that starts elsewhere, such as at 1950, is a measurement.
    if not (start[0] in (0, 1) or key.endswith("id")) or (np.diff(start) != 1).any():
        return False
    return bool((np.diff(table.numbers(key)) == 1).all())


def group_copies(
    table: Table, inputs: Sequence[str], y: np.ndarray, rows: np.ndarray
) -> np.ndarray | None:
    """Numbers `rows` so that copies share a number. Returns None if they need not stay together.

    Rows that are alike by nature, as in a table with a few categories, are separate observations.
    They give themselves away by having only common values, or different targets for the same
    inputs.
    """

    def values_of(key: str) -> np.ndarray:
        is_number = table.form(key) == "number"
        return (table.numbers(key) if is_number else table.text(key).codes)[rows]

    hashes = np.zeros(len(rows), np.uint64)
    for key in inputs:
        hashes = _hash_in(hashes, values_of(key))
        if _count_distinct(hashes) > (1 - _SHARE_OF_COPIES) * len(rows):
            return None
    distinct_inputs = _count_distinct(hashes)
    for target in y[rows].reshape(len(rows), -1).T:
        hashes = _hash_in(hashes, target)
    _, first_rows, groups, sizes = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if distinct_inputs < max(0.9 * len(sizes), _FEWEST_GROUPS):
        return None
    twins_by_chance = np.full(len(sizes), float(len(rows)))
    for key in inputs:
        _, codes, counts = np.unique(values_of(key), return_inverse=True, return_counts=True)
        twins_by_chance *= (counts[codes[first_rows]] - sizes) / len(rows)
    if (sizes - 1)[twins_by_chance < 0.001].sum() < _SHARE_OF_COPIES * len(rows):
        return None
    return np.argsort(np.argsort(first_rows))[groups]  # In the order of the file.


def are_same_rows(one: Rows, other: Rows) -> bool:
    """Whether both hold the same inputs and targets, in any order."""

    def sorted_hashes(rows: Rows) -> np.ndarray:
        hashes = np.zeros(len(rows.x), np.uint64)
        for column in (*rows.x.T, *rows.y.reshape(len(rows.y), -1).T):
            hashes = _hash_in(hashes, column)
        return np.sort(hashes)

    return len(one.x) == len(other.x) and np.array_equal(sorted_hashes(one), sorted_hashes(other))


def _hash_in(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Mixes one more column into each row's hash."""
    hashes = hashes ^ values.astype(np.float64).view(np.uint64)
    hashes ^= hashes >> np.uint64(32)
    return hashes * np.uint64(0x9E3779B97F4A7C15)


def _count_distinct(values: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(values))))


def refuse_totals(table: Table) -> None:
    """Refuses a row of totals. Its numbers must show it, since "total" may be a category."""
    named = table.rows_named_total
    suspects = np.array([*named[-1000:], table.rows - 1])
    filled, sums, means = np.zeros((3, len(suspects)), int)
    most_terms = 0
    for key in table.number_keys()[-3:]:
        values = table.numbers(key)
        others = np.delete(values, named or [-1])
        others = others[~np.isnan(others)]
        if len(others) > 2 and np.ptp(others) and others.sum():
            filled += ~np.isnan(values[suspects])
            sums += np.isclose(values[suspects], others.sum(), rtol=1e-4, atol=0)
            means += np.isclose(values[suspects], others.mean(), rtol=1e-3, atol=0)
            most_terms = max(most_terms, int(np.count_nonzero(others)))
    # By chance, a row equals the sum of a few others, and one of many "average" rows the mean.
    is_named = np.isin(suspects, named)
    is_named_total = is_named & (sums > 0) & (most_terms > 2)
    is_named_mean = is_named & (means > 0) & (len(named) <= 3)
    is_bare_total = (sums > 0) & (sums == filled) & (most_terms >= 8)
    found = suspects[is_named_total | is_named_mean | is_bare_total]
    if len(found):
        raise InputError(f"{table.place(found[0])}: this is a row of totals. Remove all such rows.")
