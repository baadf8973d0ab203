"""Dates and times as people and spreadsheets write them, as seconds since 1970 in UTC."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import words

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in (3, 4, len(name))
}
_MONTH = f"{'|'.join(_MONTH_NUMBERS)}"
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>\d{{4}}|\d\d?|{_MONTH})(?:st|nd|rd|th)?(?P<mark>[-/. ]) ?"
    rf"(?P<b>\d\d?|{_MONTH})(?:st|nd|rd|th)?[-/., ] ?(?P<c>\d{{4}}|\d\d?)"
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<east>[-+])(?P<zone>\d\d):?(?P<rest>\d\d)?)?)?$"
)


class Dates:
    """Some cells, taken apart."""

    def __init__(self, cells: pa.Array) -> None:
        text = pc.utf8_lower(words.tidied(cells))
        self.blank = _numpy(pc.is_in(text, pa.array(words.BLANKS_AMONG_NUMBERS)))
        # A month stands for its first day.
        text = pc.replace_substring_regex(text, r"^(\d{4}-\d\d)$", r"\1-01")
        self._parts = pc.extract_regex(text, _PATTERN)
        self.shaped = _numpy(self._parts.is_valid())
        """Which cells have the form of a date, though perhaps of 31 February."""

    def _text(self, name: str) -> pa.Array:
        return pc.struct_field(self._parts, name).fill_null("")

    def _is(self, name: str, pattern: str) -> np.ndarray:
        return _numpy(pc.match_substring_regex(self._text(name), pattern))

    def _number(self, name: str) -> np.ndarray:
        coded = self._text(name).dictionary_encode()
        values = [_MONTH_NUMBERS.get(w) or int(w or 0) for w in coded.dictionary.to_pylist()]
        return np.array(values, np.int64)[_numpy(coded.indices)]

    def seconds(self, order: str) -> np.ndarray:
        """NaN where a cell is no date. `order` settles the cells that do not show their own."""
        a, b, c = map(self._number, "abc")
        long_a, long_c = self._is("a", r"^\d{4}"), self._is("c", r"^\d{4}")
        named_a, named_b = self._is("a", "^[a-z]"), self._is("b", "^[a-z]")
        year_first = long_a | ((order == "ymd") & ~long_c & ~named_a)
        month_first = named_a | ((order == "mdy") & ~named_b & ~year_first)
        year, month = np.where(year_first, a, c), np.where(month_first, a, b)
        day = np.where(year_first, c, np.where(month_first, b, a))
        year = np.where(long_a | long_c, year, year + np.where(year < 69, 2000, 1900))
        start = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        date = start.astype("datetime64[D]") + (day - 1)
        hour, minute, second, zone, rest = map(
            self._number, ("hour", "minute", "second", "zone", "rest")
        )
        valid = self.shaped & (month >= 1) & (month <= 12) & (date.astype(start.dtype) == start)
        valid &= (hour <= 24) & (minute < 60) & (second <= 60) & ~(long_a & long_c)
        hour = np.where(self._is("half", "m"), hour % 12 + 12 * self._is("half", "p"), hour)
        ahead = np.where(self._is("east", "-"), -1, 1) * (zone * 60 + rest)
        time = (hour * 60 + minute - ahead) * 60 + second
        return np.where(valid, date.astype(np.int64) * 86400 + time, np.nan)

    def read(
        self, given: str | None, usual: str | None
    ) -> tuple[np.ndarray, str | None, int | None]:
        """The seconds, the order that had to be chosen, and a cell that can be read two ways.

        An order that is `given` binds. The `usual` one decides among those that fit.
        """
        # Only hyphens follow a short year, and nobody writes a point after the month.
        orders = ["dmy"] + ["mdy"] * (usual == "mdy" or not self._is("mark", r"\.").any())
        short = self._is("mark", "-") & self._is("b", r"^\d") & self._is("a", r"^\d\d$")
        orders += ["ymd"] * bool(usual == "ymd" or short.any())
        readings = {order: self.seconds(order) for order in ([given] if given else orders)}
        fewest = min(np.isnan(seconds).sum() for seconds in readings.values())
        fitting = [order for order, s in readings.items() if np.isnan(s).sum() == fewest]
        best = usual if usual in fitting else fitting[0]
        seconds = readings[best]
        differing = [np.isfinite(seconds) & (readings[order] != seconds) for order in fitting]
        doubts = np.flatnonzero(np.any(differing, axis=0) & (best != usual))
        chosen = (
            best
            if (self.shaped & self._is("a", r"^\d\d?$") & self._is("b", r"^\d")).any()
            else None
        )
        return seconds, chosen, int(doubts[0]) if len(doubts) else None


def _numpy(array: Any) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
