"""Dates and times as people and spreadsheets write them, as seconds since 1970 in UTC."""

import datetime
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..columns import DAY, LATEST_YEAR, SERIAL_OF_1970
from . import words
from .reading import Table

_SERIAL = r"^[1-7]\d{4}([.,]\d+)?$"  # A spreadsheet's day number, from 1927 to 2119.
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in (3, 4, len(name))
}
_FIELD = rf"(?:\d\d?|{'|'.join(_MONTH_NUMBERS)})(?:st|nd|rd|th)?"
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<day>(?:\d{{4}}|{_FIELD})[-/. ] ?{_FIELD}[-/., ] ?(?:\d{{4}}|\d\d?))"
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d{1,6})?)\d*)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<zone_sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)


class DateColumn(NamedTuple):
    """Each row's time, and what had to be chosen to read it, if anything."""

    seconds: np.ndarray
    order: str | None
    latest_year: int | None


class Dates:
    """Cells taken apart into a day and a time of day.

    Attributes:
        blank: Which cells are blank.
        shaped: Which cells have the form of a date, though perhaps of 31 February.
        days: The distinct days as they are written. They are few enough to read one by one.
    """

    def __init__(self, cells: pa.Array) -> None:
        text = pc.utf8_lower(words.trimmed(cells))
        self.blank = _numpy(pc.is_in(text, pa.array(words.BLANKS_AMONG_NUMBERS)))
        self._serials = _floats(pc.if_else(pc.match_substring_regex(text, _SERIAL), text, None))
        # A month stands for its first day.
        text = pc.replace_substring_regex(text, r"^(\d{4}-\d\d)$", r"\1-01")
        self._parts = pc.extract_regex(text, _PATTERN)
        self.shaped = _numpy(self._parts.is_valid())
        days = self._part("day").dictionary_encode()
        self.days: list[str] = days.dictionary.to_pylist()
        self._day_codes = _numpy(days.indices)
        self._time_of_day = self._read_time_of_day()

    def any_day_matches(self, pattern: str) -> bool:
        return any(re.match(pattern, day) for day in self.days)

    def seconds(self, order: str, latest_year: int = LATEST_YEAR) -> np.ndarray:
        """Returns NaN where a cell is no date. `order` is for cells that do not show their own."""
        days = np.array([_days_since_1970(day, order, latest_year) for day in self.days])
        written = days[self._day_codes] * DAY + self._time_of_day
        return np.where(self.shaped, written, np.round((self._serials - SERIAL_OF_1970) * DAY))

    def short_years(self, order: str) -> np.ndarray:
        """Returns each cell's year if it is written without its century, and otherwise NaN."""
        years = [_year_month_day(day, order)[0] if day else "" for day in self.days]
        return np.array([int(y) if len(y) in (1, 2) else np.nan for y in years])[self._day_codes]

    def _part(self, name: str) -> pa.Array:
        return pc.struct_field(self._parts, name).fill_null("")

    def _number(self, name: str) -> np.ndarray:
        return _floats(pc.utf8_lpad(self._part(name), 1, "0"))

    def _read_time_of_day(self) -> np.ndarray:
        hour, minute, second = map(self._number, ("hour", "minute", "second"))
        is_valid = (hour <= 24) & (minute < 60) & (second < 61)
        is_am, is_pm = (_numpy(pc.equal(self._part("half"), half)) for half in ("am", "pm"))
        hour = np.select([is_am, is_pm], [hour % 12, hour % 12 + 12], hour)
        zone = self._number("zone_hour") * 60 + self._number("zone_minute")
        zone[_numpy(pc.equal(self._part("zone_sign"), "-"))] *= -1
        return np.where(is_valid, (hour * 60 + minute - zone) * 60 + second, np.nan)


def _year_month_day(written: str, order: str) -> tuple[str, str, str]:
    first, second, third = re.findall(r"\d+|[a-z]{3,}", written)
    if first.isdigit() and (len(first) == 4 or (order == "ymd" and len(third) < 4)):
        return first, second, third
    if first.isalpha() or (order == "mdy" and second.isdigit()):
        return third, first, second
    return third, second, first


def _days_since_1970(written: str, order: str, latest_year: int) -> float:
    try:
        year, month, day = _year_month_day(written, order)
        full_year = int(year) if len(year) == 4 else latest_year - (latest_year - int(year)) % 100
        date = datetime.date(full_year, _MONTH_NUMBERS.get(month) or int(month), int(day))
    except ValueError:
        return np.nan
    return (date - datetime.date(1970, 1, 1)).days


def read(
    table: Table, key: str, usual_order: str | None = None, usual_year: int | None = None
) -> DateColumn:
    """Reads a column of dates. The usual values are a trained column's, and settle any doubt."""
    values, codes = table.text(key)
    dates = Dates(values)
    latest_year = table.hints.latest_year or usual_year or LATEST_YEAR
    given_order = table.hints.date_order
    orders = [given_order] if given_order else _possible_orders(dates, usual_order)
    readings = {order: dates.seconds(order, latest_year) for order in orders}
    misfits = {order: np.isnan(seconds).sum() for order, seconds in readings.items()}
    fitting = [order for order in orders if misfits[order] == min(misfits.values())]
    order = usual_order if usual_order in fitting else fitting[0]
    seconds = readings[order]
    table.refuse_values(
        key,
        np.isnan(seconds) & ~dates.blank,
        "is not a date like the others. Write it as 2024-12-31 or leave it blank. If the column "
        "holds codes, list it under `categorical`.",
    )
    if order != usual_order:
        differs = np.any([readings[other] != seconds for other in fitting], axis=0) & ~dates.blank
        problem = "can be read in two ways. Give `date_order` as dmy, mdy or ymd."
        table.refuse_values(key, differs, problem)
    years = dates.short_years(order)
    if not (table.hints.latest_year or usual_year):
        # The years 40 to 68 lie ahead only in a column that runs on from the present.
        runs_ahead = (years <= 30).any() and not (years > 68).any()
        problem = "may be in either of two centuries. Give `latest_year`, such as 2025 for births."
        table.refuse_values(key, (years >= 40) & (years <= 68) & (not runs_ahead), problem)
    needs_order = dates.any_day_matches(r"\d\d?[a-z]*[-/. ]+\d")
    return DateColumn(
        seconds[codes],
        order if needs_order else None,
        latest_year if np.isfinite(years).any() else table.hints.latest_year,
    )


def _possible_orders(dates: Dates, usual_order: str | None) -> list[str]:
    orders = ["dmy"]
    if usual_order == "mdy" or not dates.any_day_matches(r"\w+\."):  # Nobody writes 12.31.2024.
        orders.append("mdy")
    if usual_order == "ymd" or dates.any_day_matches(r"\d\d-\d"):  # As in 24-12-31.
        orders.append("ymd")
    return orders


def _floats(text: pa.Array) -> np.ndarray:
    return np.array(_numpy(pc.replace_substring(text, ",", ".").cast(pa.float64())))


def _numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
