"""Reads a grid's columns as numbers or as text, a batch at a time."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...support.errors import InputError, suggestion
from . import numbers, table_files, words
from .dates import Dates

Form = Literal["number", "text", "either"]

_UNNAMED = re.compile(r"|unnamed:_[\d.]+|_index_level_\d+_|\.\.\.\d+")
_TOTAL = r"^\s*((grand|sub) ?)?(totals?|sum|summe|gesamt(ergebnis|summe)?|average)( \d{4})?:?\s*$"
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


class Hints(NamedTuple):
    """What the user says of a file, in place of what its cells suggest."""

    sheet: str | None = None
    decimal: str | None = None
    date_order: str | None = None


class Text(NamedTuple):
    """A column's different cells, and which of them each row has."""

    values: pa.Array
    codes: np.ndarray


def is_unnamed(key: str) -> bool:
    """As the row numbers that pandas and R write are."""
    return bool(_UNNAMED.fullmatch(key))


def find(grid: table_files.Grid, names: Sequence[str]) -> list[str]:
    """The keys of columns that must be there."""
    known = {words.name_key(name): name for name in grid.header}
    missing = [name for name in names if words.name_key(name) not in known]
    if missing:
        spare = [n for key, n in known.items() if n and key not in map(words.name_key, names)]
        listed = ", ".join(f"'{name}'" for name in missing[:20])
        way_out = suggestion(missing[0], spare[:100]) if spare else "Add it, blank if need be."
        raise InputError(f"{grid.name} has no column {listed}. {way_out}")
    return list(map(words.name_key, names))


@dataclass
class _Column:
    name: str
    place: int
    form: Form
    chunks: list[pa.Array]


class Table:
    """The columns that `forms` lists by key. A file's empty rows are left out."""

    def __init__(self, grid: table_files.Grid, forms: Mapping[str, Form], hints: Hints) -> None:
        self._grid, self._hints = grid, hints
        self.decimal = hints.decimal
        self.date_orders: dict[str, str] = {}
        self._columns: dict[str, _Column] = {}
        for place, name in enumerate(grid.header):
            if (key := words.name_key(name)) in self._columns:
                raise InputError(f"{grid.name} has two columns named '{name}'. Rename one.")
            if key in forms:
                self._columns[key] = _Column(name, place, forms[key], [])
        self._positions: list[np.ndarray] = []
        self._totals: list[int] = []
        self.rows = done = 0
        for batch in grid.batches:
            size = len(batch[0])
            kept = np.arange(size) if grid.typed else _filled_rows(batch)
            self._positions.append(done + kept)
            done += size
            if len(kept):
                batch = batch if len(kept) == size else [cells.take(kept) for cells in batch]
                self._look_for_strays(batch)
                self._add(batch)
                self.rows += len(kept)
        if not self.rows:
            raise InputError(f"{grid.name} has no rows below its header.")

    def empty_rows(self) -> int:
        """How many were left out between the first row and the last."""
        positions = np.concatenate(self._positions)
        return int(np.ptp(positions)) + 1 - self.rows

    def error(self, key: str, row: int, problem: str) -> InputError:
        return InputError(f"{self.place(row)}, column '{self.name(key)}': {problem}")

    def place(self, row: int) -> str:
        position = int(np.concatenate(self._positions)[row])
        return f"{self._grid.name}, row {self._grid.row_number(position)}"

    def name(self, key: str) -> str:
        return self._columns[key].name

    def form(self, key: str) -> Form:
        """It is "either" only for a column that is all blank."""
        return self._columns[key].form

    def _add(self, batch: table_files.Batch) -> None:
        cells = {key: self._typed(key, batch[c.place]) for key, c in self._columns.items()}
        texts = [key for key in cells if self.form(key) == "number" and _is_text(cells[key])]
        self.decimal = self.decimal or self._decimal_mark([cells[key] for key in texts])
        for key, column in self._columns.items():
            chunk = cells[key]
            if column.form == "number":
                # Earlier batches had nothing but blanks.
                if column.chunks and column.chunks[0].type != pa.float64():
                    column.chunks = [pa.nulls(self.rows, pa.float64())]
                column.chunks.append(self._numbers(key, chunk))
            else:
                column.chunks.append(chunk.fill_null("").dictionary_encode())

    def _typed(self, key: str, cells: pa.Array) -> pa.Array:
        """Numbers or text. The first cells that are not blank decide a column's form."""
        column = self._columns[key]
        if pa.types.is_duration(cells.type):
            cells = pc.divide(cells.cast(pa.int64()), _PER_SECOND[cells.type.unit])
        if pa.types.is_floating(cells.type) and column.form == "text":
            # A column of codes turns into floats as soon as it has a blank.
            with contextlib.suppress(pa.ArrowInvalid):
                cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
        numeric = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
        if numeric and column.form != "text":
            column.form = "number"
            return cells
        try:
            cells = cells.cast(pa.string())
        except pa.ArrowException:
            raise self.error(
                key, self.rows, f"cells of type {cells.type} can't be used. List it under `ignore`."
            ) from None
        if column.form == "either" and (share := numbers.share(cells)) is not None:
            column.form = "number" if share > 0.5 else "text"
        return cells

    def _decimal_mark(self, columns: list[pa.Array]) -> str | None:
        points = commas = 0
        doubtful = None
        for cells in columns:
            point, comma, either = numbers.evidence(cells)
            points, commas, doubtful = points + point, commas + comma, doubtful or either
            if abs(points - commas) > 1000:
                break
        if points or commas:
            return "." if points >= commas else ","
        if doubtful is None:
            return None
        mark = "." if "." in doubtful else ","
        if (self._grid.separator, mark) in ((",", "."), ("", "."), (None, "."), (";", ",")):
            return mark
        raise InputError(
            f"{self._grid.name}: the '{mark}' in {doubtful} may mark decimals or thousands, and no "
            "other cell tells. Give `decimal` as point or comma."
        )

    def _numbers(self, key: str, cells: pa.Array) -> pa.Array:
        if not _is_text(cells):
            return cells.cast(pa.float64(), safe=False)
        values, misfit = numbers.parse(cells, self.decimal or ".")
        if misfit is None:
            return values
        cell = cells[misfit].as_py()
        if numbers.share(cells[misfit : misfit + 1]):
            way_out = f"The file's decimal mark is '{self.decimal or '.'}'. Use it here too."
        else:
            way_out = "Mend it or leave it blank, or list the column under `categorical`."
        raise self.error(key, self.rows + misfit, f"{cell!r:.60} is not a number. {way_out}")

    def _look_for_strays(self, batch: table_files.Batch) -> None:
        """Refuses a second header, and notes the rows whose first cells read like "Total"."""
        header, texts = self._grid.header, [i for i, cells in enumerate(batch) if _is_text(cells)]
        named = [i for i in texts if header[i]][:3]
        if len(named) > 1:
            same = functools.reduce(pc.and_, (pc.equal(batch[i], header[i]) for i in named))
            if (row := pc.index(same, True).as_py()) >= 0:
                raise InputError(f"{self.place(self.rows + row)}: remove this second header.")
        for cells in (batch[i] for i in texts[:3]):
            if words.holds(cells, b"ota", b"OTA", b"um", b"UM", b"esa", b"ESA", b"era", b"ERA"):
                found = pc.match_substring_regex(cells, _TOTAL, ignore_case=True)
                self._totals += [self.rows + i for i in pc.indices_nonzero(found).to_pylist()]

    def refuse_totals(self) -> None:
        """A row is known as one by its numbers: by itself, "total" may be a category."""
        columns = [c for c in self._columns.values() if c.form == "number" and c.chunks]
        rows = np.array([*self._totals[-1000:], self.rows - 1])
        tried, fitting = np.zeros(len(rows), int), np.zeros(len(rows), int)
        for column in columns[-3:]:
            values = pa.chunked_array(column.chunks).to_numpy()
            others = np.delete(values, self._totals or [-1])
            others = others[np.isfinite(others)]
            if len(others) > 2 and np.ptp(others):
                total = np.isclose(values[rows], others.sum(), 1e-4, 0)
                mean = np.isclose(values[rows], others.mean(), 1e-3, 0) & np.isin(
                    rows, self._totals
                )
                tried += np.isfinite(values[rows])
                fitting += total | mean
        # Without the word, a short table may add up by chance.
        enough = np.isin(rows, self._totals) | ((fitting == tried) & (self.rows > 8))
        for row in rows[(fitting > 0) & enough][:1]:
            raise InputError(f"{self.place(row)}: this is a row of totals. Remove all such rows.")

    def take_numbers(self, key: str) -> np.ndarray:
        """NaN where blank or infinite. The table lets go of the column."""
        column = self._columns[key]
        if column.form == "either":
            return np.full(self.rows, np.nan)
        values = np.concatenate([c.to_numpy(zero_copy_only=False) for c in column.chunks])
        values[np.isinf(values)] = np.nan
        column.chunks = []
        pa.default_memory_pool().release_unused()
        return values

    def text(self, key: str) -> Text:
        column = self._columns[key]
        if len(column.chunks) > 1:
            column.chunks = [pa.chunked_array(column.chunks).unify_dictionaries().combine_chunks()]
        return Text(column.chunks[0].dictionary, column.chunks[0].indices.to_numpy())

    def _refuse(self, key: str, misfits: np.ndarray, problem: str) -> None:
        """`misfits` marks some of a text column's values."""
        if misfits.any():
            values, codes = self.text(key)
            row = int(misfits[codes].argmax())
            raise self.error(key, row, f"{values[codes[row]].as_py()!r:.60} {problem}")

    def dates(self, key: str, usual_order: str | None = None) -> np.ndarray:
        values, codes = self.text(key)
        parts = Dates(values)
        seconds, order, doubt = parts.read(self._hints.date_order, usual_order)
        self._refuse(
            key,
            np.isnan(seconds) & ~parts.blank,
            "is not a date like the others. Write it as 2024-12-31, or leave it blank.",
        )
        self._refuse(
            key,
            np.arange(len(values)) == doubt,
            "can be read in two ways. Give `date_order` as dmy, mdy or ymd.",
        )
        if order:
            self.date_orders[key] = order
        return seconds[codes]

    def truths(self, key: str) -> np.ndarray:
        values, codes = self.text(key)
        known = words.TRUTH | {"1": 1.0, "0": 0.0, "": np.nan}
        keys = words.keys(values, words.BLANKS_AMONG_NUMBERS).to_pylist()
        self._refuse(key, np.array([k not in known for k in keys]), "is neither true nor false.")
        return np.array([known[k] for k in keys])[codes]


def _is_text(cells: pa.Array) -> bool:
    return cells.type == pa.string()


def _filled_rows(batch: table_files.Batch) -> np.ndarray:
    empty = np.arange(len(batch[0]))
    for cells in batch:
        cells = cells if len(empty) == len(cells) else cells.take(empty)
        blank = cells.is_null(nan_is_null=True)
        if _is_text(cells):
            blank = pc.or_kleene(blank, pc.utf8_is_space(cells))
        empty = empty[blank.to_numpy(zero_copy_only=False)]
        if not len(empty):
            break
    return np.delete(np.arange(len(batch[0])), empty)
