"""Tells what kind of values a column holds, where the recipe does not say."""

import re

import numpy as np
import pyarrow.compute as pc

from ...support.errors import InputError
from ..columns import CellType, Kind
from . import numbers, words
from .dates import Dates
from .reading import Table

_SAMPLE_VALUES = 2000
# Text with more distinct values than this must look like categories to be taken for them.
_FEW_VALUES = 20
_NUMBER_WITH_UNIT = r"^\D{0,4}\d[\d.,:]* ?\D{0,8}$"
_THREE_SHORT_NUMBERS = r"\d\d?[-/. ]\d\d?[-/. ]\d\d?$"
_NO_ROOM_FOR_A_YEAR = r"(\d[-/ ]|(0|[1-9]\d?)\.)\d\d?.\d$"
_VERSION_OR_DATE = r"([1-9]|1[0-2])\.[1-9]\d?\.\d\d$"


def kind_of(table: Table, key: str) -> Kind:
    if table.form(key) != "text":
        _refuse_possible_serial_dates(table, key)
        return "number"
    if _holds_dates(table, key):
        return "date"
    values = table.text(key).values
    keys = words.loose_keys(words.spellings(values), words.BLANKS_AMONG_NUMBERS)
    distinct = keys.unique()
    found = set(distinct[: _FEW_VALUES + 1].to_pylist()) - {"", "0", "1"}
    # An initial counts only beside its own opposite, or T, N and F would be truth values.
    initials = {word for word in found if len(word) == 1}
    if found <= words.TRUTH.keys() and any(initials <= pair for pair in words.OPPOSITES):
        return "boolean"
    if len(distinct) > _FEW_VALUES:
        example = values.filter(pc.not_equal(keys, ""))[0].as_py()
        if len(distinct) > table.rows / 2:
            raise InputError(
                f"the column '{table.name(key)}' has {len(distinct):,} different texts in "
                f"{table.rows:,} rows, such as {example!r:.40}. Give it as `id`, or list it under "
                "`ignore` or `categorical`."
            )
        if pc.mean(pc.match_substring_regex(distinct, _NUMBER_WITH_UNIT)).as_py() > 0.9:
            raise InputError(
                f"the column '{table.name(key)}' has numbers with text, such as {example!r:.40}. "
                "If that is a unit, remove it. If they are codes, list it under `categorical`."
            )
    return "category"


def cell_type(table: Table, key: str, kind: Kind) -> CellType:
    """Returns what pandas would read the column as, which is what an export takes."""
    if kind == "number" or not table.has_text(key):
        return "number"
    values = table.text(key).values
    if kind == "boolean":
        spelled = set(pc.utf8_lower(values).to_pylist()) - set(words.BLANKS)
        return "number" if spelled <= {"true", "false"} else "text"
    are_numbers = numbers.parse_plain(values.filter(pc.not_equal(values, ""))) is not None
    return "number" if are_numbers and not table.grid.has_schema else "text"


def _holds_dates(table: Table, key: str) -> bool:
    """Most cells must have the form of a date, and not be version numbers such as 1.10.2."""
    values, codes = table.text(key)
    counts = np.bincount(codes, minlength=len(values))[:_SAMPLE_VALUES]
    dates = Dates(values[:_SAMPLE_VALUES])
    if counts[dates.shaped].sum() <= counts[~dates.blank].sum() / 2:
        return False
    days = [day for day in dates.days if day]
    if not all(re.match(_THREE_SHORT_NUMBERS, day) for day in days):
        return True
    if not table.hints.date_order and all(re.match(_VERSION_OR_DATE, day) for day in days):
        raise InputError(
            f"the column '{table.name(key)}' may hold dates or versions, such as {days[0]}. List "
            "it under `dates` or `categorical`."
        )
    return not dates.any_day_matches(_NO_ROOM_FOR_A_YEAR)


def _refuse_possible_serial_dates(table: Table, key: str) -> None:
    """A spreadsheet saves a date that has lost its format as the number of days since 1900."""
    name_parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", table.name(key))
    if table.form(key) == "number" and {"date", "datum", "dob"} & set(map(str.lower, name_parts)):
        values = table.numbers(key)
        values = values[~np.isnan(values)]
        if len(values) and 10_000 <= values.min() < values.max() < 80_000:
            raise InputError(
                f"the column '{table.name(key)}' has numbers such as {values[0]:g}, which may be "
                "a spreadsheet's dates. List it under `dates` or `numbers`."
            )
