"""Opens a text file, a workbook, a Parquet file or a data frame as a grid of cells."""

import contextlib
import csv
import datetime
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...support.errors import InputError, suggestion
from . import words
from .grid import MAX_COLUMNS, Cells, Grid, find_header

_BLOCK_BYTES = 1 << 20
_BATCH_CELLS = 1 << 18
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NAME_THE_ENCODING = "Save it as UTF-8, or give its `encoding`, such as cp1252, cp1251 or gbk."


class Hints(NamedTuple):
    """What is known about a file besides its cells.

    The first five are the recipe's keys, and they bind. The rest come from a trained run.

    Attributes:
        usual_decimal: The training table's decimal mark.
        code_page: The encoding of a file that is not Unicode, if training has shown it.
        lenient: Whether the customary decimal mark always holds, as in runs of version 0.1.0.
    """

    sheet: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    latest_year: int | None = None
    usual_decimal: str | None = None
    code_page: str | None = None
    lenient: bool = False


@contextlib.contextmanager
def opened(source: Any, names: Sequence[str], hints: Hints) -> Iterator[Grid]:
    """Yields the grid of a file or a data frame. Its header is found by `names`."""
    if not isinstance(source, str | Path):
        yield _frame_grid(source, names)
        return
    path = Path(source)
    if hints.sheet is not None and path.suffix.lower() not in _WORKBOOKS:
        raise InputError(f"{path} is not a workbook, so it has no sheet '{hints.sheet}'.")
    try:
        path.open("rb").close()  # The system explains a missing file better than the libraries do.
        if path.suffix.lower() in _WORKBOOKS:
            yield _workbook_grid(path, names, hints.sheet)
        elif path.suffix.lower() in (".parquet", ".pq"):
            yield _parquet_grid(path)
        else:
            yield _text_grid(path, names, hints.encoding or _encoding_of(path, hints.code_page))
    except (OSError, pa.ArrowException, UnicodeError) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise InputError(
                f"Some text in {path} can't be decoded. {_NAME_THE_ENCODING}"
            ) from None
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
        raise InputError(f"Can't read {path} as a table: {reason}.") from None


def _encoding_of(path: Path, code_page: str | None) -> str:
    # The file may be too large to hold, so the library gets its first block that is not ASCII.
    with pa.input_stream(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        sample = bytearray(next((block for block in blocks if not block.isascii()), b" "))
        while sample[-1] > 127 and (more := file.read(2)):  # Do not end inside a character.
            sample += more
    candidates = ["utf_8", "utf_16"] if code_page else ["utf_8", "utf_16", "cp1252"]
    match = charset_normalizer.from_bytes(
        bytes(sample), cp_isolation=candidates, threshold=0.1
    ).best()
    encoding = match.encoding.replace("_", "-") if match else code_page
    if encoding is None:
        raise InputError(f"{path} is not text in an encoding that we know. {_NAME_THE_ENCODING}")
    return encoding


def _text_grid(path: Path, names: Sequence[str], encoding: str) -> Grid:
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
        start = file.read(_BLOCK_BYTES).removeprefix("\ufeff")
    if "\0" in start:
        raise InputError(
            f"{path} is not text. Give a Parquet file or a workbook its usual ending, or if this "
            "is UTF-16, give its `encoding` as utf-16-le."
        )
    headers = {mark: find_header(_split_rows(start, mark), names) for mark in (";", "\t", "|", ",")}
    separator = max(headers, key=lambda mark: headers[mark][:2])
    header = headers[separator]
    if not header.cells:
        raise InputError(f"{path} is empty.")
    grid = Grid(str(path), list(header.cells), first_row=header.row_number + 1, encoding=encoding)
    grid.separator = separator if len(header.cells) > 1 else ""
    grid.batches = _text_batches(grid, separator)
    return grid


def _split_rows(text: str, separator: str) -> Iterator[list[str]]:
    # Under the wrong separator, a line may be one field that is too long.
    with contextlib.suppress(csv.Error):
        yield from csv.reader(io.StringIO(text, newline=""), delimiter=separator)


def _text_batches(grid: Grid, separator: str) -> Iterator[list[Cells]]:
    ragged_rows = []

    def on_ragged_row(row: Any) -> str:
        if row.text.strip(f' \t"{separator}'):
            ragged_rows.append(row)
            return "error"
        grid.skipped_rows.append(row.number)
        return "skip"

    names = [str(position) for position in range(len(grid.header))]
    reading = pyarrow.csv.ReadOptions(
        use_threads=False,
        block_size=max(_BLOCK_BYTES, len(names) << 13),
        skip_rows_after_names=grid.first_row - 1,
        column_names=names,
        encoding=grid.encoding,
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=on_ragged_row,
    )
    all_text = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    try:
        rows_read = 0
        for batch in pyarrow.csv.open_csv(grid.name, reading, parsing, all_text):
            _refuse_open_quote(grid, batch.columns, separator, rows_read)
            rows_read += batch.num_rows
            no_numbers = pa.nulls(batch.num_rows, pa.float64())
            yield [Cells(text, no_numbers) for text in batch.columns]
    except pa.ArrowInvalid:
        if not ragged_rows:
            raise
        row = ragged_rows[0]
        if "\n" in row.text.strip():
            way_out = "A quote in it may not be closed"
        elif row.actual_columns == len(names) + 1 and row.number == grid.first_row:
            way_out = "If the header lacks a name at its start or its end, add one"
        else:
            way_out = f"Remove it if it is a note, or put quotes around cells with a {separator!r}"
        raise InputError(
            f"{grid.name}, row {row.number}: there are {row.actual_columns} cells, but the header "
            f"in row {grid.first_row - 1} has {len(names)}. {way_out}: {row.text[:80]!r}"
        ) from None


def _refuse_open_quote(grid: Grid, columns: list[pa.Array], separator: str, start: int) -> None:
    """A quote that is never closed takes the rows after it into its cell."""
    mark = f"\\x{ord(separator):02x}"
    cell = rf"[^{mark}\r\n]*"
    whole_row = rf"(?m)[\r\n]{cell}({mark}{cell}){{{min(len(columns) - 1, 999)}}}\r?$"
    for name, cells in zip(grid.header, columns, strict=True):
        if words.may_contain(cells, b"\n", b"\r"):
            position = pc.index(pc.match_substring_regex(cells, whole_row), True).as_py()
            if position >= 0:
                raise InputError(
                    f"{grid.name}, row {grid.row_number(start + position)}, column '{name}': a "
                    "quote opens here and takes in the next rows. Close it, or remove it."
                )


def _workbook_grid(path: Path, names: Sequence[str], sheet: str | None) -> Grid:
    import python_calamine as calamine

    def rows_of(name: str) -> Iterable[list[Any]]:
        page = book.get_sheet_by_name(name)
        return page.iter_rows() if page.height else ()

    try:
        book = calamine.load_workbook(path)
        if sheet is None:
            visible = calamine.SheetVisibleEnum.Visible
            sheets = [s.name for s in book.sheets_metadata if s.visible == visible]
        else:
            sheets = [s for s in book.sheet_names if words.name_key(s) == words.name_key(sheet)]
        if not sheets:
            raise InputError(
                f"{path} has no sheet '{sheet}'. {suggestion(sheet, book.sheet_names)}"
            )
        headers = {
            name: find_header((_header_text(row) for row in rows_of(name)), names)
            for name in sheets
        }
        best, *others = sorted(sheets, key=lambda name: headers[name][:2], reverse=True)
        header = headers[best]
        if not header.cells:
            raise InputError(f"{path} is empty.")
        if others and 0 < header.wanted_names == headers[others[0]].wanted_names:
            raise InputError(
                f"The sheets '{best}' and '{others[0]}' of {path} both fit. Name one as `sheet`."
            )
        rows = itertools.islice(rows_of(best), header.row_number, None)
    except calamine.CalamineError as error:
        raise InputError(f"Can't read {path} as a workbook: {error}. Save it again.") from None

    def batches() -> Iterator[list[Cells]]:
        while batch := list(itertools.islice(rows, 1 + _BATCH_CELLS // len(header.cells))):
            yield [_workbook_cells(column) for column in zip(*batch, strict=True)]

    return Grid(f"{path}, sheet '{best}'", list(header.cells), batches(), header.row_number + 1)


def _header_text(row: list[Any]) -> list[str]:
    return [str(cell).removesuffix(".0") if type(cell) is float else str(cell) for cell in row]


def _workbook_cells(column: Sequence[Any]) -> Cells:
    """A duration becomes seconds. A date becomes ISO 8601 text, which has only one reading."""
    column = [c.total_seconds() if type(c) is datetime.timedelta else c for c in column]
    numbers = [float(cell) if type(cell) in (int, float) else None for cell in column]
    text = [None if type(cell) in (int, float) or cell == "" else str(cell) for cell in column]
    return Cells(pa.array(text, pa.string()), pa.array(numbers, pa.float64()))


def _parquet_grid(path: Path) -> Grid:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
    rows = 1 + _BATCH_CELLS // max(1, len(file.schema_arrow))
    return _arrow_grid(str(path), file.schema_arrow, file.iter_batches(max(rows, 1024)))


def _frame_grid(frame: Any, names: Sequence[str]) -> Grid:
    try:
        if hasattr(frame, "items"):
            # Columns that are not needed may hold anything, so they are not converted.
            wanted = {words.name_key(name) for name in names}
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
    return _arrow_grid("the table", table.schema, table.to_batches(1 << 16))


def _arrow_grid(name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Grid:
    if len(schema) > MAX_COLUMNS:
        raise InputError(f"A table may have at most {MAX_COLUMNS:,} columns.")
    grid = Grid(name, schema.names, has_schema=True)

    def cells_of(position: int, array: pa.Array) -> Cells:
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_duration(array.type):
            ticks = array.cast(pa.int64()).cast(pa.float64(), safe=False)
            array = pc.divide(ticks, _TICKS_PER_SECOND[array.type.unit])
        text, numbers = pa.nulls(len(array), pa.string()), pa.nulls(len(array), pa.float64())
        is_number = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        if any(test(array.type) for test in is_number):
            return Cells(text, array)
        try:
            text = array.cast(pa.string())
        except pa.ArrowException:
            grid.unusable[position] = array.type
        return Cells(text, numbers)

    grid.batches = ([cells_of(*item) for item in enumerate(batch.columns)] for batch in batches)
    return grid
