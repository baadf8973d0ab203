"""Stock layers that take a table's columns by name, as the table holds them."""

import keyword
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pyarrow as pa
from keras import layers, ops

from ...data.columns import DAY, SERIAL_OF_1970, Column
from ...data.tables import categories, numbers, words
from ...data.tables.reading import Text
from ...support import precision

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

# A date's characters become codes: digits stand for themselves, and the rest are negative.
_MARKS = {"-": -1, ":": -2, "T": -3, " ": -3, ".": -4, "+": -5, "Z": -6}
_END, _OTHER = -7, -8
_LAYOUT = "YYYY-MM-DD hh:mm:ss.fffffffff"
_WIDTH = len(_LAYOUT) + len("+01:00") + 1


def matrix(columns: Sequence[Column]) -> tuple[dict[str, keras.KerasTensor], keras.KerasTensor]:
    """Returns the inputs by column name, and the matrix that the trained model takes.

    Each input has the type that pandas gives the training table's column.
    """
    inputs, features = {}, []
    for column, name in zip(columns, _identifiers(columns), strict=True):
        is_text = _takes_text(column)
        x = keras.Input((), dtype="string" if is_text else "float64", name=name)
        inputs[column.name] = x
        if column.kind == "category":
            x = _category_of_text(x, column) if is_text else _category_of_code(x, column)
        elif column.kind == "date":
            x = _seconds(x, column) if is_text else ops.round((x - SERIAL_OF_1970) * DAY)
        elif is_text:
            x = _truth(x, column)
        features += column.features(x, ops)
    return inputs, ops.cast(ops.stack(features, axis=1), precision.floatx())


def example_cells(column: Column, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Makes up cells of every sort for an input of `matrix`."""
    is_text = _takes_text(column)
    if column.kind == "category":
        if is_text:
            cells = np.array([*column.categories, *column.spellings, "", "not a category"], object)
        else:
            cells = np.array([*_codes(column), np.nan, -0.123])
        return rng.permutation(np.resize(cells, rows))
    values = np.clip(rng.normal(column.fill, column.spread, rows), column.low, column.high)
    if column.kind == "boolean":
        values = np.where(values > 0.5, "Yes", "no") if is_text else values.round()
    elif column.kind == "date" and is_text:
        values = (values * 1e3).astype("datetime64[ms]").astype(str)
    elif column.kind == "date":
        values = values.round() / DAY + SERIAL_OF_1970
    blank = rng.random(rows) < 0.05
    return (
        np.where(blank, "", values).astype(object) if is_text else np.where(blank, np.nan, values)
    )


def _takes_text(column: Column) -> bool:
    if column.is_from_first_release:
        return column.kind in ("category", "date")
    if column.kind == "category" and column.cell_type == "number":
        return not _codes(column)
    return column.cell_type == "text"


def _identifiers(columns: Sequence[Column]) -> list[str]:
    """TensorFlow's names allow few characters, and a signature ignores their case."""
    names: dict[str, str] = {}
    for column in columns:
        name = re.sub(r"\W+", "_", column.name, flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"column_{name}"
        while name.lower() in (*names, "self", *map(str.lower, keyword.kwlist)):
            name += "_"
        names[name.lower()] = name
    return list(names.values())


def _look_up(text: Any, values: Mapping[str, float], blank: float, other: float, **how: Any) -> Any:
    positions = layers.TextVectorization(vocabulary=list(values), **how)(text)
    return ops.take(np.array([blank, other, *values.values()], np.float64), positions)


def _look_up_cells(
    text: Any, values: Mapping[str, float], blank: float, other: float, any_case: bool = True
) -> Any:
    how = {"standardize": "lower" if any_case else None, "split": None, "output_sequence_length": 1}
    return _look_up(ops.expand_dims(text, 1), values, blank, other, **how)[:, 0]


def _checked(values: Any, is_valid: Any, problem: str) -> Any:
    """Returns `values`, or makes the model fail with `problem` in its message.

    The one assertion among the stock layers is that of a lookup, which quotes what it can't find.
    """
    to_text = layers.StringLookup(vocabulary=[problem, "ok"], num_oov_indices=0, invert=True)
    zero_if_ok = layers.StringLookup(vocabulary=["ok"], num_oov_indices=0)
    return values + ops.cast(zero_if_ok(to_text(ops.cast(is_valid, "int64"))), "float64")


def _category_numbers(cells: Sequence[str], column: Column) -> list[int]:
    """Returns what `predict` makes of each cell."""
    known = categories.numbered(column.categories) | column.spellings
    text = Text(pa.array(cells), np.arange(len(cells)))
    return categories.look_up(text, known, column.literal).tolist()


def _category_of_text(text: Any, column: Column) -> Any:
    """A stock layer can't match spellings as `predict` does, so it gets a list of the likely."""
    cells = [*column.spellings, *words.BLANKS]
    for name in column.categories:
        cells += [name, name.upper(), name.title(), name.capitalize()]
        if name.isdecimal():
            cells += [f"{name}.0", *(name.zfill(width) for width in range(2, 11))]
    by_cell = dict(zip(cells, _category_numbers(cells, column), strict=True))
    blank = by_cell.pop("")
    by_lower = {cell.translate(_ASCII_LOWER): number for cell, number in by_cell.items()}
    any_case = all(by_lower[cell.translate(_ASCII_LOWER)] == n for cell, n in by_cell.items())
    return _look_up_cells(text, by_lower if any_case else by_cell, blank, 0, any_case)


def _codes(column: Column) -> list[float]:
    """Returns the categories as numbers, or nothing if a float64 can't tell them all apart."""
    parsed = numbers.parse_plain(pa.array([name for name in column.categories if name]))
    if parsed is None or parsed.null_count or 0 in column.spellings.values():
        return []
    codes = parsed.to_pylist()
    return codes if len(set(codes)) == len(codes) and max(map(abs, codes)) < 2**53 else []


def _category_of_code(x: Any, column: Column) -> Any:
    codes = np.array(_codes(column))
    known = categories.numbered(column.categories)
    blank = known.pop("", 0)
    matches = ops.equal(ops.expand_dims(x, 1), codes)
    # Keras's `predict` rounds its inputs to float32.
    rounded = codes.astype(np.float32).astype(np.float64)
    if (rounded != codes).any() and len(set(rounded)) == len(codes):
        matches = ops.logical_or(matches, ops.equal(ops.expand_dims(x, 1), rounded))
    number = ops.sum(ops.cast(matches, "float64") * np.array(list(known.values()), float), axis=1)
    return ops.where(ops.isnan(x), float(blank), number)


def _truth(text: Any, column: Column) -> Any:
    blanks = dict.fromkeys(filter(None, words.BLANKS_AMONG_NUMBERS), -1.0)
    value = _look_up_cells(text, words.TRUTH | {"1": 1.0, "0": 0.0} | blanks, -1, -2)
    problem = f"The column {column.name} takes yes, no, true, false or an empty text"
    return ops.where(value < 0, np.nan, _checked(value, value > -2, problem))


def _seconds(text: Any, column: Column) -> Any:
    """Reads ISO 8601 as seconds since 1970. Empty text gives NaN, which is a blank."""
    codes = {str(digit): digit for digit in range(10)} | _MARKS
    how = {"standardize": None, "split": "character", "output_sequence_length": _WIDTH}
    characters = _look_up(text, codes, _END, _OTHER, **how)
    is_blank = ops.equal(characters[:, 0], _END)
    characters, length, zone_seconds = _without_zone(characters)
    digits = ops.relu(characters)

    def field(letter: str) -> Any:
        positions = [i for i, mark in enumerate(_LAYOUT) if mark == letter][:6]
        weights = np.zeros(_WIDTH)
        weights[positions] = 10.0 ** np.arange(len(positions))[::-1]
        return ops.sum(digits * weights, axis=1)

    year, month, day, hour, minute, second, microsecond = map(field, "YMDhmsf")
    # Years that start in March end with the leap day.
    year = year - ops.cast(month < 3, "float64")
    since_march = ops.mod(month + 9, 12.0)
    leap_days = ops.floor(year / 4) - ops.floor(year / 100) + ops.floor(year / 400)
    days = 365 * year + leap_days + ops.floor((153 * since_march + 2) / 5) + day - 719469
    seconds = days * DAY + hour * 3600 + minute * 60 + second + microsecond / 1e6 - zone_seconds

    layout = np.array([_MARKS.get(mark, 0) for mark in _LAYOUT.ljust(_WIDTH, "Z")], float)
    fits_layout = ops.equal(ops.minimum(characters, 0), layout) | ops.equal(characters, _END)
    lengths = np.array([10, 16, 19, *range(21, len(_LAYOUT) + 1)], float)
    is_valid = ops.all(fits_layout, axis=1) & ops.any(ops.equal(length, lengths), axis=1)
    month_lengths = np.array([31.0, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31, 29])
    last_day = ops.take(month_lengths, ops.cast(since_march, "int32"))
    is_valid = is_valid & (month >= 1) & (month <= 12) & (day >= 1) & (day <= last_day)
    is_valid = is_valid & (hour <= 24) & (minute < 60) & (second <= 60)
    problem = f"The column {column.name} takes dates as 2024-12-31 or 2024-12-31T23:59:59"
    return ops.where(is_blank, np.nan, _checked(seconds, is_valid | is_blank, problem))


def _without_zone(characters: Any) -> tuple[Any, Any, Any]:
    """Cuts off a final Z or +01:00. Returns the rest, its length, and the zone in seconds."""
    positions = np.arange(_WIDTH, dtype=float)
    length = ops.sum(ops.cast(ops.not_equal(characters, _END), "float64"), axis=1, keepdims=True)
    last_six = ops.cast(ops.maximum(length - np.arange(6.0, 0, -1), 0), "int32")
    tail = ops.take_along_axis(characters, last_six, axis=1)
    shape = ops.minimum(tail, 0)
    east, west = (
        ops.cast(ops.all(ops.equal(shape, [_MARKS[sign], 0, 0, _MARKS[":"], 0, 0]), 1), "float64")
        for sign in "+-"
    )
    zone_seconds = (east - west) * ops.sum(tail * np.array([0.0, 36000, 3600, 0, 600, 60]), axis=1)
    zone_length = 6 * (east + west) + ops.cast(ops.equal(tail[:, 5], _MARKS["Z"]), "float64")
    length = length - ops.expand_dims(zone_length, 1)
    return ops.where(ops.greater(length, positions), characters, float(_END)), length, zone_seconds
