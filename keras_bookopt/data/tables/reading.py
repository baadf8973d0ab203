"""Reads a grid's columns as numbers or as text, a batch at a time."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...support.errors import InputError
from . import numbers, words
from .grid import Cells, Grid
from .table_files import Hints

Form = Literal["number", "text", "either"]
"""How a column is stored. With "either", its first cells that are not blank decide."""

_TOTAL = r"^\s*((grand|sub) ?)?(totals?|sum|summe|gesamt(ergebnis|summe)?|average)( \d{4})?:?\s*$"
_PIECES_OF_TOTAL = (b"ota", b"OTA", b"um", b"UM", b"esa", b"ESA", b"era", b"ERA")


class Text(NamedTuple):
    """A column's distinct cells, and the position among them of each row's cell."""

    values: pa.Array
    codes: np.ndarray


@dataclass
class _ColumnBuffer:
    name: str
    position: int
    form: Form
    chunks: list[pa.Array] = field(default_factory=list)
    has_text: bool = False


class Table:
    """The columns that `forms` lists, by their `words.name_key`. Empty rows are left out.

    Attributes:
        rows: How many rows there are.
        decimal: The file's decimal mark, if any cell has one.
        rows_named_total: The rows that start with a word such as "Total".
    """

    def __init__(self, grid: Grid, forms: Mapping[str, Form], hints: Hints) -> None:
        self.grid = grid
        self.hints = hints
        self.rows = 0
        self.decimal = hints.decimal
        self.rows_named_total: list[int] = []
        self._columns: dict[str, _ColumnBuffer] = {}
        for position, name in enumerate(grid.header):
            key = words.name_key(name)
            if key in self._columns:
                raise InputError(f"{grid.name} has two columns named '{name}'. Rename one.")
            if key in forms:
                self._columns[key] = _ColumnBuffer(name, position, forms[key])
        self._kept_positions: list[np.ndarray] = []
        rows_seen = 0
        for batch in grid.batches:
            size = len(batch[0].text)
            kept = np.arange(size) if grid.has_schema else _filled_rows(batch)
            self._kept_positions.append(rows_seen + kept)
            rows_seen += size
            if len(kept) < size:
                batch = [cells.take(kept) for cells in batch]
            if len(kept):
                self._look_for_stray_rows(batch)
                self._add(batch)
                self.rows += len(kept)
        if not self.rows:
            raise InputError(f"{grid.name} has no rows below its header.")

    def name(self, key: str) -> str:
        return self._columns[key].name

    def form(self, key: str) -> Form:
        """Returns "either" only for a column that is all blank."""
        return self._columns[key].form

    def has_text(self, key: str) -> bool:
        """Returns whether the file stores any of the column's cells as other than a number."""
        return self._columns[key].has_text

    def number_keys(self) -> list[str]:
        return [key for key in self._columns if self.form(key) == "number"]

    def numbers(self, key: str) -> np.ndarray:
        """Returns a column that is not text, with NaN where a cell is blank or infinite."""
        if self.form(key) == "either":
            return np.full(self.rows, np.nan)
        values = np.concatenate(
            [c.to_numpy(zero_copy_only=False) for c in self._columns[key].chunks]
        )
        values[np.isinf(values)] = np.nan
        return values

    def first_numbers(self, key: str) -> np.ndarray:
        """Returns the start of a column of numbers, without the cost of joining it all."""
        return self._columns[key].chunks[0][:100].to_numpy(zero_copy_only=False)

    def take_numbers(self, key: str) -> np.ndarray:
        """Returns `numbers(key)`, and frees the table's own copy."""
        values = self.numbers(key)
        self._columns[key].chunks = []
        pa.default_memory_pool().release_unused()
        return values

    def text(self, key: str) -> Text:
        column = self._columns[key]
        if len(column.chunks) > 1:
            column.chunks = [pa.chunked_array(column.chunks).unify_dictionaries().combine_chunks()]
        return Text(column.chunks[0].dictionary, column.chunks[0].indices.to_numpy())

    def empty_rows(self) -> int:
        """Returns how many rows were left out between the first row and the last."""
        return int(np.ptp(np.concatenate(self._kept_positions))) + 1 - self.rows

    def place(self, row: int) -> str:
        """Names a row as the user's spreadsheet numbers it."""
        position = int(np.concatenate(self._kept_positions)[row])
        return f"{self.grid.name}, row {self.grid.row_number(position)}"

    def error(self, key: str, row: int, problem: str) -> InputError:
        return InputError(f"{self.place(row)}, column '{self.name(key)}': {problem}")

    def refuse_values(self, key: str, is_bad: np.ndarray, problem: str) -> None:
        """Raises an error for the first row with one of the distinct cells that `is_bad` marks."""
        if is_bad.any():
            values, codes = self.text(key)
            row = int(is_bad[codes].argmax())
            raise self.error(key, row, f"{values[codes[row]].as_py()!r:.60} {problem}")

    def _add(self, batch: list[Cells]) -> None:
        for key, column in self._columns.items():
            cells = batch[column.position]
            column.has_text = column.has_text or cells.has_text
            if column.position in self.grid.unusable:
                problem = f"cells of type {self.grid.unusable[column.position]} can't be used."
                raise self.error(key, self.rows, f"{problem} List it under `ignore`.")
            if column.form == "either":
                column.form = _form_of(cells)
                if column.form == "number" and self.rows:  # The earlier batches were all blank.
                    column.chunks = [pa.nulls(self.rows, pa.float64())]
        if self.decimal is None:
            self._infer_decimal_mark([batch[self._columns[k].position] for k in self.number_keys()])
        for key, column in self._columns.items():
            cells = batch[column.position]
            if column.form == "number":
                column.chunks.append(self._parse_numbers(key, cells))
            else:
                column.chunks.append(cells.as_text().fill_null("").dictionary_encode())

    def _infer_decimal_mark(self, columns: list[Cells]) -> None:
        texts = [cells.text for cells in columns if cells.has_text]
        mark, doubtful = numbers.infer_decimal_mark(texts, self.grid.separator, self.hints.lenient)
        if doubtful and (mark is None or self.hints.usual_decimal not in (None, mark)):
            raise InputError(
                f"{self.grid.name}: the '{'.' if '.' in doubtful else ','}' in {doubtful} may mark "
                "decimals or thousands, and no other cell tells. Give `decimal` as point or comma."
            )
        self.decimal = mark

    def _parse_numbers(self, key: str, cells: Cells) -> pa.Array:
        if not cells.has_text:
            return numbers.as_floats(cells.numbers)
        mark = self.decimal or "."
        values, misfit = numbers.parse(cells.text, mark)
        if misfit is None:
            return pc.coalesce(cells.numbers, values) if cells.has_numbers else values
        cell = cells.text[misfit : misfit + 1]
        if numbers.tally(cell)[0]:
            way_out = f"The file's decimal mark is '{mark}'. Use it here too, or give `decimal`."
        else:
            way_out = "Mend it or leave it blank, or list the column under `categorical`."
        problem = f"{cell[0].as_py()!r:.60} is not a number. {way_out}"
        raise self.error(key, self.rows + misfit, problem)

    def _look_for_stray_rows(self, batch: list[Cells]) -> None:
        """Refuses a second header, and notes the rows whose first cells read like "Total"."""
        columns = zip(self.grid.header, batch, strict=True)
        texts = [(name, cells.text) for name, cells in columns if cells.has_text]
        named = [(name, text) for name, text in texts if name][:3]
        if len(named) > 1:
            is_header = functools.reduce(pc.and_, (pc.equal(text, name) for name, text in named))
            if (row := pc.index(is_header, True).as_py()) >= 0:
                raise InputError(f"{self.place(self.rows + row)}: remove this second header.")
        for _, text in texts[:3]:
            if words.may_contain(text, *_PIECES_OF_TOTAL):
                found = pc.indices_nonzero(pc.match_substring_regex(text, _TOTAL, ignore_case=True))
                self.rows_named_total += [self.rows + row for row in found.to_pylist()]


def _form_of(cells: Cells) -> Form:
    number_count, other_count = numbers.tally(cells.text)
    number_count += len(cells.numbers) - cells.numbers.null_count
    if number_count == other_count == 0:
        return "either"
    return "number" if number_count > other_count else "text"


def _filled_rows(batch: list[Cells]) -> np.ndarray:
    """Returns the positions of the rows that have a cell with more than spaces in it."""
    is_filled = np.zeros(len(batch[0].text), bool)
    for cells in batch:
        has_words = pc.invert(pc.utf8_is_space(cells.text)).fill_null(False)
        is_filled |= pc.or_(has_words, cells.numbers.is_valid()).to_numpy(zero_copy_only=False)
        if is_filled.all():
            break
    return np.flatnonzero(is_filled)
