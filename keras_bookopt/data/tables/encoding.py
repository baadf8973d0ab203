"""Turns a table's rows into the matrix that a trained model takes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..columns import Column, is_far
from . import categories, dates, numbers, report, table_files, words
from .reading import Form, Hints, Table


def open_table(
    source: Any,
    columns: Sequence[Column],
    hints: Hints,
    required: Mapping[str, Form] | None = None,
    id_name: str | None = None,
) -> Table:
    """Reads the trained columns of another table, the `required` ones, and any id column."""
    forms = {column.name: _form_of(column) for column in columns} | dict(required or {})
    trained = columns[0]
    if trained.is_from_first_release:
        hints = hints._replace(code_page="cp1252", lenient=True)
    else:
        hints = hints._replace(code_page=trained.code_page, usual_decimal=trained.decimal)
    id_form: dict[str, Form] = {id_name: "text"} if id_name else {}
    with table_files.opened(source, [*forms, *id_form], hints) as grid:
        grid.find_columns(list(forms))
        by_key = {words.name_key(name): form for name, form in (forms | id_form).items()}
        return Table(grid, by_key, hints)


def _form_of(column: Column) -> Form:
    if column.kind != "number":
        return "text"
    # A column of 0 and 1 may come back as FALSE and TRUE.
    return "either" if (column.low, column.high) == (0, 1) else "number"


def read_numbers(table: Table, key: str) -> np.ndarray:
    """Returns a column of numbers or truth values, with NaN for a blank."""
    if table.form(key) != "text":
        return table.take_numbers(key)
    values, codes = table.text(key)
    known = words.TRUTH | {"1": 1.0, "0": 0.0, "": np.nan}
    keys = words.loose_keys(words.spellings(values), words.BLANKS_AMONG_NUMBERS).to_pylist()
    table.refuse_values(key, np.array([k not in known for k in keys]), "is neither true nor false.")
    return np.array([known[k] for k in keys])[codes]


def known_spellings(column: Column) -> dict[str, int]:
    """Returns the category's number for each spelling that training saw."""
    known = categories.numbered(column.categories) | column.spellings
    if column.is_from_first_release:  # It stored a workbook's 1.5 as 15e-1.
        for name in filter(re.compile(r"-?\d+e-\d+").fullmatch, column.categories):
            known.setdefault(numbers.as_text(pa.array([float(name)]))[0].as_py(), known[name])
    return known


def new_matrix(rows: int, width: int, dtype: str) -> np.ndarray:
    """It is stored by columns, so that it takes up memory only as fast as the table frees it."""
    return np.empty((rows, width), dtype, order="F")


def put_features(matrix: np.ndarray, start: int, column: Column, values: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        for position, feature in enumerate(column.features(values), start):
            matrix[:, position] = feature


def encode(table: Table, columns: Sequence[Column], dtype: str) -> tuple[np.ndarray, list[str]]:
    """Returns the matrix, and a sentence for each thing that training did not prepare for."""
    matrix = new_matrix(table.rows, sum(column.width for column in columns), dtype)
    notes = []
    start = 0
    for column in columns:
        key = words.name_key(column.name)
        if column.kind == "category":
            values = categories.look_up(table.text(key), known_spellings(column), column.literal)
        elif column.kind == "date":
            values = dates.read(table, key, column.date_order, column.latest_year).seconds
        else:
            values = read_numbers(table, key)
        for surprise, rows in _surprises(table, column, values).items():
            if rows.any():
                notes.append(
                    f"'{column.name}' has {surprise}, in {rows.sum():,} of {table.rows:,} rows. "
                    f"The first is {table.place(int(rows.argmax()))}."
                )
        put_features(matrix, start, column, values)
        start += column.width
    return matrix, notes


def _surprises(table: Table, column: Column, values: np.ndarray) -> dict[str, np.ndarray]:
    """Describes each kind of cell that the user should hear of, with the rows that have one."""
    if column.kind == "category":
        text = table.text(words.name_key(column.name))
        unknown = text.values.take(np.unique(text.codes[values == 0])[:5]).to_pylist()
        listed = f"({', '.join(map(repr, unknown)):.200})"
        what = f"a category that the model does not know {listed}, taken as the average one"
        return {what: values == 0}
    low, high, fill = (report.shown(column, x) for x in (column.low, column.high, column.fill))
    is_outside = is_far(values, column.low, column.high)
    return {
        f"a blank or infinite cell, taken as {fill}": np.isnan(values) & (not column.tick_box),
        f"a value far outside the training range of {low} to {high}": is_outside,
    }


def read_rows(
    source: Any, columns: Sequence[Column], id_name: str | None, hints: Hints, dtype: str
) -> tuple[np.ndarray, Any, list[str]]:
    """Returns the matrix of new rows, their ids if they have any, and notes for the user."""
    table = open_table(source, columns, hints, id_name=id_name)
    matrix, notes = encode(table, columns, dtype)
    if id_name and words.name_key(id_name) in map(words.name_key, table.grid.header):
        values, codes = table.text(words.name_key(id_name))
        return matrix, values.take(codes), notes
    if id_name:
        notes.append(f"There is no column '{id_name}', so the predictions go by the rows' order.")
    if empty := table.empty_rows():
        notes.append(f"{empty:,} empty rows get no prediction, so the later ones move up.")
    return matrix, None, notes
