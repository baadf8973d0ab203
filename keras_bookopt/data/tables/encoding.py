"""A table's rows as the matrix that a trained model takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..columns import Column, Kind, is_far
from . import categories, reading, table_files, words
from .reading import Form, Hints, Table


def forms_of(columns: Sequence[Column]) -> dict[str, Form]:
    def form(column: Column) -> Form:
        # A column of 0 and 1 may come back as FALSE and TRUE.
        binary = (column.low, column.high) == (0, 1)
        return "text" if column.kind != "number" else "either" if binary else "number"

    return {words.name_key(column.name): form(column) for column in columns}


def raw_values(table: Table, key: str, kind: Kind, date_order: str | None = None) -> np.ndarray:
    """Of a column that holds no categories."""
    if kind == "date":
        return table.dates(key, date_order)
    return table.truths(key) if table.form(key) == "text" else table.take_numbers(key)


def new_matrix(rows: int, width: int, dtype: str) -> np.ndarray:
    """Stored by columns, so that it takes up memory only as fast as the table gives it back."""
    return np.empty((rows, width), dtype, order="F")


def put(matrix: np.ndarray, start: int, column: Column, values: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        for place, feature in enumerate(column.features(values), start):
            matrix[:, place] = feature


def encode(table: Table, columns: Sequence[Column], dtype: str) -> tuple[np.ndarray, list[str]]:
    """The matrix, and a sentence for each thing in the table that training did not prepare for."""
    matrix = new_matrix(table.rows, sum(column.width for column in columns), dtype)
    notes: list[str] = []
    start = 0
    for column in columns:
        key = words.name_key(column.name)
        if column.kind == "category":
            text = table.text(key)
            values = categories.numbered(text, column.categories, column.literal)
            unseen = text.values.take(np.unique(text.codes[values == 0])[:5]).to_pylist()
            doubts = {
                f"a category that the model does not know ({', '.join(map(repr, unseen)):.200}), "
                "taken as the average one": values == 0
            }
        else:
            values = raw_values(table, key, column.kind, column.date_order)
            low, high, fill = (shown(column, x) for x in (column.low, column.high, column.fill))
            doubts = {
                f"a blank or infinite cell, taken as {fill}": np.isnan(values),
                f"a value far outside the training range of {low} to {high}": is_far(
                    values, column.low, column.high
                ),
            }
        notes += [
            f"'{column.name}' has {what}, in {rows.sum():,} of {table.rows:,} rows. The first is "
            f"{table.place(int(rows.argmax()))}."
            for what, rows in doubts.items()
            if rows.any()
        ]
        put(matrix, start, column, values)
        start += column.width
    return matrix, notes


def shown(column: Column, value: float) -> str:
    if column.kind == "date":
        return str(np.datetime64(int(value), "s")).removesuffix("T00:00:00")
    return f"{value:.6g}"


def read_rows(
    source: Any, columns: Sequence[Column], id_name: str | None, hints: Hints, dtype: str
) -> tuple[np.ndarray, Any, list[str]]:
    """The matrix of new rows, their ids if they have any, and the notes of `encode`."""
    names = [column.name for column in columns]
    forms, id_key = forms_of(columns), words.name_key(id_name or "")
    with table_files.opened(source, [*names, *filter(None, [id_name])], hints.sheet) as grid:
        reading.find(grid, names)
        has_ids = bool(id_name) and id_key in map(words.name_key, grid.header)
        table = Table(grid, forms | ({id_key: "text"} if has_ids else {}), hints)
    matrix, notes = encode(table, columns, dtype)
    if not has_ids:
        if id_name:
            notes.append(
                f"There is no column '{id_name}', so the predictions go by the rows' order."
            )
        if empty := table.empty_rows():
            notes.append(f"{empty:,} empty rows get no prediction, so the later ones move up.")
        return matrix, None, notes
    values, codes = table.text(id_key)
    return matrix, values.take(codes), notes
