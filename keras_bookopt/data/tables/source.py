"""The `table` source: splits the rows, and fits the columns to the training rows."""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import pyarrow.compute as pc

from ...support import precision
from ...support.errors import InputError
from ...support.words import count_of
from .. import dataset, splits
from ..columns import Column, Kind, one_hot_layers
from ..sources import Rows
from . import categories, dates, encoding, kinds, leaks, report, table_files, words
from .grid import Grid
from .reading import Form, Hints, Table
from .targets import Targets

_DECIMAL_MARKS = {None: None, "point": ".", "comma": ","}
_DECLARED_KINDS: dict[str, Kind] = {"categorical": "category", "dates": "date", "numbers": "number"}
# What pandas and R call a column that had no name.
_UNNAMED = re.compile(r"|unnamed:_[\d.]+|_index_level_\d+_|\.\.\.\d+")


@dataclass(frozen=True)
class TableData(dataset.Dataset):
    """A table's rows, with blanks filled and inputs scaled already."""

    columns: Sequence[Column] = ()
    id: str | None = None
    targets: Sequence[str] = ()
    report: Sequence[str] = ()

    def input_layers(self, scale: bool) -> list[keras.Layer]:
        return one_hot_layers(self.columns)

    def inputs(self) -> dict[str, Any]:
        columns = [dataclasses.asdict(column) for column in self.columns]
        return {"columns": columns, "id": self.id, "targets": list(self.targets)}

    def contents(self) -> list[np.ndarray]:
        inputs = self.inputs() | {"columns": [column.identity() for column in self.columns]}
        meaning = json.dumps([inputs, self.classes]).encode()
        return [*super().contents(), np.frombuffer(meaning, np.uint8)]

    def details(self) -> list[str]:
        return list(self.report)


def hints_of(
    sheet: str | None,
    decimal: str | None,
    date_order: str | None,
    encoding: str | None = None,
    latest_year: int | None = None,
) -> Hints:
    """Checks the options of a recipe or of `predict` that say how to read a file."""
    if decimal not in _DECIMAL_MARKS or date_order not in (None, "dmy", "mdy", "ymd"):
        raise InputError("`decimal` is point or comma, and `date_order` is dmy, mdy or ymd.")
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        problem = f"{encoding!r} is not an `encoding`. Give one such as utf-8, cp1251 or gbk."
        raise InputError(problem, ("data", "encoding")) from None
    return Hints(sheet, _DECIMAL_MARKS[decimal], date_order, encoding, latest_year)


def read(settings: Any, classify: bool, seed: int) -> TableData:
    """Reads the table that `settings`, a recipe's `data` section, names."""
    return _TrainingTable(settings, classify).prepare(seed)


class _TrainingTable:
    def __init__(self, settings: Any, classify: bool) -> None:
        self._settings = settings
        hints = hints_of(
            settings.sheet,
            settings.decimal,
            settings.date_order,
            settings.encoding,
            settings.latest_year,
        )
        named = {role: getattr(settings, role) for role in ("target", "ignore", *_DECLARED_KINDS)}
        for role in ("id", "order_by"):
            named[role] = [getattr(settings, role)] if getattr(settings, role) else []
        all_names = [name for names in named.values() for name in names]
        with table_files.opened(settings.table, all_names, hints) as grid:
            self._header = {words.name_key(name): name for name in grid.header}
            self._roles = roles = _find_roles(grid, named)
            unused = {*roles["target"], *roles["id"], *roles["ignore"]}
            self._inputs = [
                k for k in self._header if k not in unused and not _UNNAMED.fullmatch(k)
            ]
            self._targets = Targets(
                roles["target"], classify, roles["categorical"], settings.skip_blank_targets
            )
            self._kinds = {k: kind for role, kind in _DECLARED_KINDS.items() for k in roles[role]}
            forms = {key: self._form(key) for key in [*self._inputs, *roles["order_by"]]}
            self._table = Table(grid, forms | self._targets.forms, hints)
        leaks.refuse_totals(self._table)
        self._lines = {key: report.Line("id") for key in roles["id"]}
        self._notes: list[str] = []
        self._leave_out_row_counters()
        for key in forms:
            if key not in self._kinds and key not in self._targets.keys:
                self._kinds[key] = kinds.kind_of(self._table, key)
        self._dates: dict[str, dates.DateColumn] = {}

    def _form(self, key: str) -> Form:
        if key not in self._kinds:
            return "either"
        return "number" if self._kinds[key] == "number" else "text"

    def _leave_out_row_counters(self) -> None:
        asked_for = {*self._kinds, *self._roles["order_by"]}
        undeclared = [key for key in self._inputs if key not in asked_for]
        counters = [key for key in undeclared if leaks.is_row_counter(self._table, key)]
        if len(counters) < len(self._inputs):  # The only input is one that the user means.
            for key in counters:
                self._inputs.remove(key)
                use = "not used: it counts the rows. To use it, list it under `numbers`"
                self._lines[key] = report.Line(use, "number", "0")

    def prepare(self, seed: int) -> TableData:
        y, order, sizes = self._targets_by_split(seed)
        columns, x = self._fit_columns(order, sizes["train"])
        ends = np.cumsum(list(sizes.values()))[:-1]
        rows = dict(zip(sizes, map(Rows, np.split(x, ends), np.split(y, ends)), strict=True))
        for split, key in (("val", "validation"), ("test", "test")):
            if isinstance(file := getattr(self._settings, key), str):
                rows[split] = self._read_other_file(file, columns)
                if leaks.are_same_rows(rows[split], Rows(x, y)):
                    problem = "this is the training table. Give a share, or other rows."
                    raise InputError(problem, ("data", key))
        classes = self._targets.classes
        dataset.check_labels_are_trained(rows, classes)
        return TableData(
            rows["train"],
            rows.get("val"),
            rows.get("test"),
            classes,
            feature_axis=-1,
            columns=columns,
            id=next((self._header[key] for key in self._roles["id"]), None),
            targets=[self._header[key] for key in self._targets.keys],
            report=self._report(),
        )

    def _targets_by_split(self, seed: int) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
        """Returns the targets one split after another, their rows, and the size of each split."""
        y, usable = self._targets.read(self._table)
        if left_out := self._table.rows - len(usable):
            self._notes.append(f"Left out {count_of(left_out, 'row')} with a blank target.")
        parts = self._split(self._in_time_order(usable), y, seed)
        order = np.concatenate(list(parts.values()))
        return y[order], order, {name: len(part) for name, part in parts.items()}

    def _read_dates(self, key: str) -> dates.DateColumn:
        if key not in self._dates:
            self._dates[key] = dates.read(self._table, key)
        return self._dates[key]

    def _in_time_order(self, rows: np.ndarray) -> np.ndarray:
        if self._roles["order_by"]:
            key = self._roles["order_by"][0]
            if key in self._targets.keys or self._kinds[key] not in ("number", "date"):
                problem = "`order_by` takes a column of dates or numbers that is no target."
                raise InputError(problem, ("data", "order_by"))
            is_date = self._kinds[key] == "date"
            times = (self._read_dates(key).seconds if is_date else self._table.numbers(key))[rows]
            if np.isnan(times).any():
                row = rows[np.isnan(times).argmax()]
                raise self._table.error(key, row, "it is blank, so the row has no place in time.")
            return rows[np.argsort(times, kind="stable")]
        for key in self._inputs:
            if self._settings.split == "ordered" and self._kinds[key] == "date":
                times = self._read_dates(key).seconds
                if times[0] > times[-1] and not (np.diff(times) > 0).any():
                    problem = f"the newest rows come first. Add `order_by: {self._header[key]}`."
                    raise InputError(problem, ("data", "split"))
        return rows

    def _split(self, rows: np.ndarray, y: np.ndarray, seed: int) -> dict[str, np.ndarray]:
        """Returns the rows of each split."""
        held_out = (self._settings.validation, self._settings.test)
        validation, test = (0.0 if isinstance(share, str) else share for share in held_out)
        ordered = self._settings.split == "ordered"
        labels = y[rows] if y.ndim == 1 else None
        groups = None
        if (validation or test) and not ordered:
            groups = leaks.group_copies(self._table, self._inputs, y, rows)
        if groups is None:
            parts = splits.divide(len(rows), validation, test, seed, labels, ordered)
            return {name: rows[part] for name, part in parts.items()}
        first_rows = np.unique(groups, return_index=True)[1]
        labels = None if labels is None else labels[first_rows]
        parts = splits.divide(len(first_rows), validation, test, seed, labels, ordered)
        self._notes.append(
            f"{len(rows) - len(first_rows):,} rows are copies of others. Each is in the same split "
            "as its original."
        )
        return {name: rows[np.isin(groups, part)] for name, part in parts.items()}

    def _fit_columns(self, order: np.ndarray, trained: int) -> tuple[list[Column], np.ndarray]:
        """Returns the columns that vary, and their matrix. Training rows come first in `order`."""
        widest = sum(7 if self._kinds[key] == "date" else 1 for key in self._inputs)
        x = encoding.new_matrix(len(order), widest, precision.floatx())
        columns = []
        width = 0
        for key in self._inputs:
            fit = self._fit_categories if self._kinds[key] == "category" else self._fit_values
            column, values = fit(key, order, trained)
            if column:
                column = dataclasses.replace(
                    column,
                    cell_type=kinds.cell_type(self._table, key, self._kinds[key]),
                    decimal=self._table.decimal,
                    code_page=self._table.grid.code_page,
                )
                encoding.put_features(x, width, column, values)
                columns.append(column)
                width += column.width
        if not columns:
            raise InputError("no column besides the target varies, so there is nothing to go by.")
        return columns, x[:, :width]

    def _fit_categories(
        self, key: str, order: np.ndarray, trained: int
    ) -> tuple[Column | None, np.ndarray]:
        literal = key in self._roles["categorical"]
        found = categories.Categories(self._table, key, literal)
        column, category_numbers = found.fit(order[:trained])
        names = (found.typed if literal else found.names).filter(category_numbers > 0).to_pylist()
        of_row = found.of_row[order]
        blanks = np.count_nonzero(of_row == pc.index(found.names, "").as_py())
        self._lines[key] = report.Line(report.use_of(column, names), "category", f"{blanks:,}")
        return column, category_numbers[of_row]

    def _fit_values(
        self, key: str, order: np.ndarray, trained: int
    ) -> tuple[Column | None, np.ndarray]:
        name, kind = self._header[key], self._kinds[key]
        if kind == "date":
            seconds, date_order, latest_year = self._read_dates(key)
            del self._dates[key]
            values = seconds[order]
            column = Column.of_dates(name, values[:trained], date_order, latest_year)
        else:
            values = encoding.read_numbers(self._table, key)[order]
            column = Column.of_values(name, kind, values[:trained], self._settings.scale)
        self._lines[key] = report.Line(report.use_of(column), kind, f"{np.isnan(values).sum():,}")
        return column, values

    def _read_other_file(self, file: str, columns: list[Column]) -> Rows:
        targets = {self._header[key]: form for key, form in self._targets.forms.items()}
        table = encoding.open_table(file, columns, self._table.hints._replace(sheet=None), targets)
        leaks.refuse_totals(table)
        y, usable = self._targets.read(table)
        x, notes = encoding.encode(table, columns, precision.floatx())
        self._notes += notes
        return Rows(x, y) if len(usable) == len(x) else Rows(x[usable], y[usable])

    def _report(self) -> list[str]:
        classes = self._targets.classes
        labels = report.listed(classes) if classes and len(self._targets.keys) == 1 else ""
        for key in self._targets.keys:
            self._lines[key] = report.Line(f"target {labels}", "label" if classes else "number")
        ignored = report.Line("ignored")
        lines = report.formatted(
            [(name or "(no name)", self._lines.get(k, ignored)) for k, name in self._header.items()]
        )
        if self._table.decimal == ",":
            lines.append("Decimals are marked by a comma.")
        if self._table.grid.code_page:
            lines.append(f"The text was read with `encoding: {self._table.grid.code_page}`.")
        return lines + self._notes


def _find_roles(grid: Grid, named: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns the keys of the columns that each key of the recipe names."""
    roles = {}
    for role, names in named.items():
        try:
            roles[role] = grid.find_columns(names)
        except InputError as error:
            raise InputError(str(error), ("data", role)) from None
    has_id_column = "id" in map(words.name_key, grid.header)
    if has_id_column and not roles["id"] and all("id" not in keys for keys in roles.values()):
        roles["id"] = ["id"]
    targets = set(roles["target"])
    if len(targets) < len(roles["target"]) or targets & {*roles["id"], *roles["ignore"]}:
        raise InputError("a target can't be the id, be ignored or come twice.", ("data",))
    declared = [key for role in _DECLARED_KINDS for key in set(roles[role])]
    if len(set(declared)) < len(declared):
        problem = "a column can be under only one of `categorical`, `dates` and `numbers`."
        raise InputError(problem, ("data",))
    return roles
