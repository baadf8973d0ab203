"""Writes predictions so that a spreadsheet takes the user's text as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...support import files
from ...support.errors import InputError

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}


def check_name(path: Path) -> None:
    if path.suffix.lower() not in _SEPARATORS or path.is_dir():
        raise InputError(f"Give a file that ends in {', '.join(_SEPARATORS)}, not {path}.")


def table_of(columns: Sequence[tuple[str, Any]], blank: Any = None, keep: int = 0) -> pa.Table:
    """A column is an array, or labels with each row's place in them.

    The `blank` rows get no value, except in the first `keep` columns.
    """
    arrays = [
        pa.array(c[0]).take(c[1]) if isinstance(c, tuple) else pa.array(c) for _, c in columns
    ]
    if np.any(blank):
        arrays[keep:] = [pc.if_else(blank, None, array) for array in arrays[keep:]]
    return pa.table(arrays, names=[name for name, _ in columns])


def _as_text(cells: Any) -> Any:
    """An apostrophe goes before whatever would be run as a formula. A number is none."""
    if cells.type != pa.string():
        return cells
    formula = pc.and_not(
        pc.match_substring_regex(cells, r"^\s*[-=+@]|^[\t\r]"),
        pc.match_substring_regex(cells, r"^[-+]?[\d.]*$"),
    )
    return pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)


def write(table: pa.Table, path: Path) -> None:
    separator = _SEPARATORS[path.suffix.lower()]
    with files.reporting(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as draft:
        if separator is None:
            from pyarrow import parquet

            parquet.write_table(table, draft)
        else:
            names = _as_text(pa.array(table.column_names)).to_pylist()
            safe = pa.table(list(map(_as_text, table.columns)), names=names)
            pyarrow.csv.write_csv(safe, draft, pyarrow.csv.WriteOptions(delimiter=separator))
