"""Finds the header in a file, and hands over the rows below it in batches of raw cells."""

import contextlib
import csv
import datetime
import decimal
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...support.errors import InputError, suggestion
from . import words

MAX_COLUMNS = 5000
MAX_ROWS_ABOVE_HEADER = 100

_BLOCK_BYTES = 1 << 20
_BATCH_CELLS = 1 << 18
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Batch = Sequence[pa.Array]


@dataclass
class Grid:
    """Each batch has an array for each name in the header: text, or numbers from Parquet."""

    name: str
    header: list[str]
    batches: Iterable[Batch]
    first_row: int = 1
    """The number that a spreadsheet shows beside the first row below the header."""
    separator: str | None = None
    typed: bool = False
    """Whether a program made it, so that a row of blanks is a row too."""
    passed_over: list[int] = field(default_factory=list)
    """The numbers of rows that are in no batch."""

    def row_number(self, position: int) -> int:
        number = self.first_row + position
        for row in self.passed_over:
            number += row <= number
        return number


@contextlib.contextmanager
def opened(source: Any, names: Sequence[str], sheet: str | None) -> Iterator[Grid]:
    """A file's grid, or that of a data frame. The header is the row with most of `names`."""
    if not isinstance(source, str | Path):
        yield _of_frame(source, names)
        return
    path = Path(source)
    if sheet is not None and path.suffix.lower() not in _WORKBOOKS:
        raise InputError(f"{path} is not a workbook, so it has no sheet '{sheet}'.")
    try:
        with path.open("rb"):
            pass
        if path.suffix.lower() in _WORKBOOKS:
            yield _of_workbook(path, names, sheet)
        elif path.suffix.lower() in (".parquet", ".pq"):
            yield _of_parquet(path)
        else:
            yield _of_text(path, names)
    except (OSError, pa.ArrowException, UnicodeError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise InputError(f"{path} is not all in one encoding. Save it as UTF-8.") from None
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
        raise InputError(f"Can't read {path} as a table: {reason}.") from None


def _header(rows: Iterable[Sequence[str]], names: Sequence[str]) -> tuple[Any, int, list[str]]:
    """The best row's score, its number from 1, and its cells. A title has fewer cells."""
    wanted = set(map(words.name_key, names))
    best: tuple[Any, int, list[str]] = ((0, 0), 0, [])
    for number, row in enumerate(itertools.islice(rows, MAX_ROWS_ABOVE_HEADER + 1), 1):
        if len(row) > MAX_COLUMNS:
            raise InputError(f"A table may have at most {MAX_COLUMNS:,} columns.")
        keys = [key for key in map(words.name_key, row) if key]
        if (score := (len(wanted.intersection(keys)), len(keys))) > best[0]:
            best = score, number, [" ".join(cell.split()) for cell in row]
    return best


def _of_text(path: Path, names: Sequence[str]) -> Grid:
    with pa.input_stream(path) as file:
        head = file.read(_BLOCK_BYTES)
    if len(head) == _BLOCK_BYTES:
        # An even cut, and not inside a character.
        head = head[: 1 + next((i for i in range(len(head) - 1, 0, -2) if head[i] < 128), 0)]
    match = charset_normalizer.from_bytes(
        head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(
            f"{path} is not text that we can read. Save it as CSV in UTF-8, or give a Parquet "
            "file or a workbook its usual ending."
        )
    found = {mark: _header(_records(str(match), mark), names) for mark in (";", "\t", "|", ",")}
    separator = max(found, key=lambda mark: found[mark][0])
    _, number, header = found[separator]
    if not header:
        raise InputError(f"{path} is empty.")
    grid = Grid(str(path), header, (), number + 1, separator if len(header) > 1 else "")
    grid.batches = _text_batches(grid, separator, match.encoding)
    return grid


def _records(text: str, separator: str) -> Iterator[list[str]]:
    # Under the wrong separator, a line may be one field that is too long.
    with contextlib.suppress(csv.Error):
        yield from csv.reader(io.StringIO(text, newline=""), delimiter=separator)


def _text_batches(grid: Grid, separator: str, encoding: str) -> Iterator[Batch]:
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f' \t"{separator}'):
            ragged.append(row)
            return "error"
        grid.passed_over.append(row.number)
        return "skip"

    places = [str(i) for i in range(len(grid.header))]
    options = (
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=max(_BLOCK_BYTES, len(places) << 13),
            skip_rows_after_names=grid.first_row - 1,
            column_names=places,
            encoding=encoding.replace("_", "-"),
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(places, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    try:
        done = 0
        for batch in pyarrow.csv.open_csv(grid.name, *options):
            _refuse_open_quote(grid, batch.columns, separator, done)
            done += batch.num_rows
            yield batch.columns
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        way_out = f"Remove it if it is a note, or put quotes around cells with a {separator!r}"
        if row.actual_columns == len(places) + 1 and row.number == grid.first_row:
            way_out = "If the header lacks a name at its start or its end, add one"
        if "\n" in row.text.strip():
            way_out = "A quote in it may not be closed"
        raise InputError(
            f"{grid.name}, row {row.number}: there are {row.actual_columns} cells, but the header "
            f"in row {grid.first_row - 1} has {len(places)}. {way_out}: {row.text[:80]!r}"
        ) from None


def _refuse_open_quote(grid: Grid, batch: Batch, separator: str, done: int) -> None:
    """A quote that is never closed takes the rows after it into its cell."""
    mark = f"\\x{ord(separator):02x}"
    cell = rf"[^{mark}\r\n]*"
    whole_row = rf"(?m)[\r\n]{cell}({mark}{cell}){{{min(len(batch) - 1, 999)}}}\r?$"
    for name, cells in zip(grid.header, batch, strict=True):
        if words.holds(cells, b"\n", b"\r"):
            position = pc.index(pc.match_substring_regex(cells, whole_row), True).as_py()
            if position >= 0:
                raise InputError(
                    f"{grid.name}, row {grid.row_number(done + position)}, column '{name}': a "
                    "quote opens here and takes in the next rows. Close it, or remove it."
                )


def _of_workbook(path: Path, names: Sequence[str], sheet: str | None) -> Grid:
    import python_calamine as calamine

    def rows(name: str) -> Iterator[list[str]]:
        page = book.get_sheet_by_name(name)
        return (list(map(_spelt, row)) for row in (page.iter_rows() if page.height else ()))

    try:
        book = calamine.load_workbook(path)
        visible = calamine.SheetVisibleEnum.Visible
        sheets = [s.name for s in book.sheets_metadata if s.visible == visible]
        if sheet is not None:
            sheets = [s for s in book.sheet_names if words.name_key(s) == words.name_key(sheet)]
            if not sheets:
                way_out = suggestion(sheet, book.sheet_names)
                raise InputError(f"{path} has no sheet '{sheet}'. {way_out}")
        found = {name: _header(rows(name), names) for name in sheets}
        best, *others = sorted(found, key=lambda name: found[name][0], reverse=True)
        score, number, header = found[best]
        if not header:
            raise InputError(f"{path} is empty.")
        if others and score[0] and found[others[0]][0][0] == score[0]:
            raise InputError(
                f"The sheets '{best}' and '{others[0]}' of {path} both fit. Name one as `sheet`."
            )
        below = itertools.islice(rows(best), number, None)
    except calamine.CalamineError as error:
        raise InputError(f"Can't read {path} as a workbook: {error}. Save it again.") from None

    def batches() -> Iterator[Batch]:
        while some := list(itertools.islice(below, 1 + _BATCH_CELLS // len(header))):
            yield [
                pa.array([c or None for c in cells], pa.string())
                for cells in zip(*some, strict=True)
            ]

    return Grid(f"{path}, sheet '{best}'", header, batches(), number + 1)


def _spelt(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        return repr(cell.total_seconds())
    if not isinstance(cell, float):
        return str(cell)
    # Text cells choose the decimal mark, so a number is written in a way that needs none.
    sign, digits, exponent = decimal.Decimal(repr(cell).removesuffix(".0")).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}{f'e{exponent}' * bool(exponent)}"


def _of_parquet(path: Path) -> Grid:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
    rows = 1 + _BATCH_CELLS // max(1, len(file.schema_arrow))
    return _of_arrow(str(path), file.schema_arrow, file.iter_batches(max(rows, 1024)))


def _of_frame(frame: Any, names: Sequence[str]) -> Grid:
    try:
        if hasattr(frame, "items"):
            wanted = set(map(words.name_key, names))
            frame = {
                str(name): pa.array(cells, from_pandas=True)
                if words.name_key(str(name)) in wanted
                else pa.nulls(len(cells))
                for name, cells in frame.items()
            }
        table = pa.table(frame)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"Give a file, a data frame or a dict of columns, each of one type ({error})."
        ) from None
    return _of_arrow("the table", table.schema, table.to_batches(1 << 16))


def _of_arrow(name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Grid:
    if len(schema) > MAX_COLUMNS:
        raise InputError(f"A table may have at most {MAX_COLUMNS:,} columns.")
    return Grid(name, schema.names, (batch.columns for batch in batches), typed=True)
