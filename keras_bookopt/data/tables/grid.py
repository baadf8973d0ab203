"""A table as its file holds it, before any cell has been given a meaning."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...support.errors import InputError, suggestion
from . import numbers, words

MAX_COLUMNS = 5000
MAX_ROWS_ABOVE_HEADER = 100


class Cells(NamedTuple):
    """Some cells of one column. Each is text or a number, and is null in the other array."""

    text: pa.Array
    numbers: pa.Array

    @property
    def has_text(self) -> bool:
        return self.text.null_count < len(self.text)

    @property
    def has_numbers(self) -> bool:
        return self.numbers.null_count < len(self.numbers)

    def take(self, rows: np.ndarray) -> "Cells":
        return Cells(self.text.take(rows), self.numbers.take(rows))

    def as_text(self) -> pa.Array:
        """Returns every cell as text, for a column of categories, labels or ids."""
        if not self.has_numbers:
            return self.text
        return pc.coalesce(self.text, numbers.as_text(self.numbers))


@dataclass
class Grid:
    """A header, and the rows below it in batches.

    Attributes:
        name: How messages name the file.
        batches: Each has the cells of every column in the header.
        first_row: The number that a spreadsheet shows beside the first row below the header.
        separator: Of a text file. It is empty if the file has one column.
        encoding: Of a text file.
        has_schema: True for Parquet and data frames, in which a row of blanks is still a row.
        unusable: The types of the columns that hold neither numbers nor text, by position.
        skipped_rows: The numbers of empty rows that are in no batch.
    """

    name: str
    header: list[str]
    batches: Iterable[list[Cells]] = ()
    first_row: int = 1
    separator: str | None = None
    encoding: str | None = None
    has_schema: bool = False
    unusable: dict[int, pa.DataType] = field(default_factory=dict)
    skipped_rows: list[int] = field(default_factory=list)

    @property
    def code_page(self) -> str | None:
        """The encoding of a text file that is not Unicode."""
        return None if (self.encoding or "utf").lower().startswith("utf") else self.encoding

    def row_number(self, position: int) -> int:
        """Returns the number that a spreadsheet shows beside a row of the batches."""
        number = self.first_row + position
        for skipped in self.skipped_rows:
            if skipped <= number:
                number += 1
        return number

    def find_columns(self, names: Sequence[str]) -> list[str]:
        """Returns the keys of the named columns, all of which must be there."""
        keys = [words.name_key(name) for name in names]
        known = {words.name_key(name): name for name in self.header}
        missing = [name for name, key in zip(names, keys, strict=True) if key not in known]
        if missing:
            spare = [name for key, name in known.items() if name and key not in keys]
            listed = ", ".join(f"'{name}'" for name in missing[:20])
            way_out = suggestion(missing[0], spare[:100]) if spare else "Add it, blank if need be."
            raise InputError(f"{self.name} has no column {listed}. {way_out}")
        return keys


class Header(NamedTuple):
    """A row that may be the header. Of two, the one that compares greater is the likelier."""

    wanted_names: int = 0
    filled_cells: int = 0
    row_number: int = 0
    cells: Sequence[str] = ()


def find_header(rows: Iterable[Sequence[str]], names: Sequence[str]) -> Header:
    """Returns the first row with the most of `names`, passing over titles."""
    wanted = {words.name_key(name) for name in names}
    best = Header()
    for number, row in enumerate(itertools.islice(rows, MAX_ROWS_ABOVE_HEADER + 1), 1):
        if len(row) > MAX_COLUMNS:
            raise InputError(f"A table may have at most {MAX_COLUMNS:,} columns.")
        cells = [" ".join(cell.split()) for cell in row]
        keys = [words.name_key(cell) for cell in cells if cell]
        found = Header(len(wanted.intersection(keys)), len(keys), number, cells)
        if found.wanted_names > best.wanted_names or (
            found.wanted_names == best.wanted_names and _is_title(best, found)
        ):
            best = found
    return best


def _is_title(upper: Header, lower: Header) -> bool:
    """Tells a title above the header from a header above a row that repeats one of its names.

    The lower row is fuller in both cases, if the header leaves a column without a name.
    """
    extra_cells = lower.filled_cells - upper.filled_cells
    if extra_cells <= 0:
        return False
    if upper.wanted_names and extra_cells == 1 and lower.cells[0] and not upper.cells[0]:
        return False  # pandas and R leave the column of row names without a name.
    return upper.filled_cells <= 1 or not numbers.tally(pa.array(lower.cells))[0]
