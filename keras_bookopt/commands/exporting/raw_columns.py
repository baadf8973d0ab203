"""Stock layers that take a table's columns by name, as the table holds them."""

import functools
import keyword
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from ...data.columns import DAY, Column
from ...data.tables.words import BLANKS
from ...support import precision

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_ISO = "YYYY-MM-DD hh:mm:ss"


def matrix(columns: Sequence[Column]) -> tuple[dict[str, keras.KerasTensor], keras.KerasTensor]:
    """The inputs by column name, and the matrix that the trained model takes."""
    inputs, features = {}, []
    for column, name in zip(columns, _identifiers(columns), strict=True):
        text = column.kind in ("category", "date")
        x = inputs[column.name] = keras.Input((), dtype="string" if text else "float64", name=name)
        if text:
            x = _category(x, column) if column.kind == "category" else _seconds(x)
        features += column.features(x, ops)
    return inputs, ops.cast(ops.stack(features, axis=1), precision.floatx())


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


def _looked_up(
    text: Any, values: Mapping[str, float], blank: float, other: float, **how: Any
) -> Any:
    words = layers.TextVectorization(vocabulary=list(values), **how)(text)
    return ops.take(np.array([blank, other, *values.values()], np.float64), words)


def _category(text: Any, column: Column) -> Any:
    """The layer lowers only ASCII letters, so the usual cases of the others are listed."""
    numbers = {cell.translate(_ASCII_LOWER): n for cell, n in column.spellings.items() if cell}
    for number, key in enumerate(column.categories, 1):
        spellings = [key, key.upper(), key.title(), key.capitalize()]
        if key.isdecimal():
            spellings += [f"{key}.0", *(key.zfill(n) for n in range(2, 11))]
        if not key and not column.literal:
            spellings = list(BLANKS)
        for spelling in filter(None, spellings):
            numbers.setdefault(spelling.translate(_ASCII_LOWER), number)
    blank = column.categories.index("") + 1 if "" in column.categories else 0
    how = {"standardize": "lower", "split": None, "output_sequence_length": 1}
    return _looked_up(ops.expand_dims(text, 1), numbers, blank, 0, **how)[:, 0]


def _seconds(text: Any) -> Any:
    """From ISO 8601. Empty text gives NaN, a blank. Any other form raises an error."""
    marks = {str(digit): digit for digit in range(10)} | {"-": -1, ":": -2, "T": -3, " ": -3}
    how = {"standardize": None, "split": "character", "output_sequence_length": len(_ISO) + 1}
    c = _looked_up(text, marks, -4, -5, **how)

    @functools.cache
    def number(letter: str) -> Any:
        places = [i for i, mark in enumerate(_ISO) if mark == letter]
        powers = 10.0 ** np.arange(len(places))[::-1]
        return ops.sum(ops.relu(ops.take(c, np.array(places), axis=1)) * powers, axis=1)

    # Years that start in March end with the leap day.
    month = number("M")
    year, month = number("Y") - ops.cast(month < 3, "float64"), ops.mod(month + 9, 12.0)
    days = 365 * year + ops.floor((153 * month + 2) / 5) + number("D") - 719469
    days += ops.floor(year / 4) - ops.floor(year / 100) + ops.floor(year / 400)
    seconds = days * DAY + number("h") * 3600 + number("m") * 60 + number("s")
    shapes = [[marks.get(mark, 0) for mark in _ISO[:n]] + [-4] * (20 - n) for n in (0, 10, 16, 19)]
    fits = ops.all(ops.equal(ops.expand_dims(ops.minimum(c, 0), 1), np.array(shapes, float)), 2)
    length = ops.take(
        np.array([31.0, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31, 29]), ops.cast(month, "int32")
    )
    bounds = {"M": (1, 12), "D": (1, length), "h": (0, 24), "m": (0, 59), "s": (0, 60)}
    sound = ops.any(fits, axis=1)
    for letter, (low, high) in bounds.items():
        sound = sound & (number(letter) >= low) & (number(letter) <= high)
    # Stock layers have no assertion but this one.
    refusal = layers.IntegerLookup(vocabulary=[1], num_oov_indices=0)
    seconds += ops.cast(refusal(ops.cast(sound | fits[:, 0], "int64")), "float64")
    return ops.where(fits[:, 0], np.nan, seconds)
