"""The `table` source: splits the rows, and fits the columns to the training rows."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from ...support import precision
from ...support.errors import InputError
from .. import dataset, splits
from ..columns import Column, one_hot_layers
from ..sources import Rows
from . import categories, encoding, reading, table_files, words
from .reading import Form, Hints, Table
from .targets import Targets

_MARKS = {"point": ".", "comma": ","}
_CYCLES = {31_556_952: "year", 604_800: "week", 86_400: "day"}


@dataclass(frozen=True)
class TableData(dataset.Dataset):
    """Its `x` is filled and scaled already."""

    columns: Sequence[Column] = ()
    id: str | None = None
    targets: Sequence[str] = ()
    report: Sequence[str] = ()

    def input_layers(self, scale: bool) -> list[keras.Layer]:
        return one_hot_layers(self.columns)

    def inputs(self) -> dict[str, Any]:
        columns = list(map(dataclasses.asdict, self.columns))
        return {"columns": columns, "id": self.id, "targets": list(self.targets)}

    def contents(self) -> list[np.ndarray]:
        meaning = json.dumps([self.inputs(), self.classes]).encode()
        return [*super().contents(), np.frombuffer(meaning, np.uint8)]

    def details(self) -> list[str]:
        return list(self.report)


def hints_of(sheet: str | None, decimal: str | None, date_order: str | None) -> Hints:
    if decimal not in (None, *_MARKS) or date_order not in (None, "dmy", "mdy", "ymd"):
        raise InputError("`decimal` is point or comma, and `date_order` is dmy, mdy or ymd.")
    return Hints(sheet, _MARKS.get(decimal or ""), date_order)


def read(settings: Any, classify: bool, seed: int) -> TableData:
    """`settings` is a recipe's `data`."""
    return _Reader(settings, classify).read(seed)


class _Reader:
    def __init__(self, settings: Any, classify: bool) -> None:
        self._settings = s = settings
        self._hints = hints_of(s.sheet, s.decimal, s.date_order)
        self._dtype = precision.floatx()
        named = {
            "target": s.target,
            "id": [s.id] if s.id else [],
            "order_by": [s.order_by] if s.order_by else [],
            "ignore": s.ignore,
            "categorical": s.categorical,
        }
        with table_files.opened(
            s.table, [n for names in named.values() for n in names], s.sheet
        ) as grid:
            self._roles = roles = {role: _find(grid, role, names) for role, names in named.items()}
            self._header = {words.name_key(name): name for name in grid.header}
            if not s.id and "id" in self._header and all("id" not in r for r in roles.values()):
                roles["id"] = ["id"]
            unused = [*roles["target"], *roles["id"], *roles["ignore"]]
            if len(set(roles["target"])) < len(roles["target"]) or (
                set(roles["target"]) & {*roles["id"], *roles["ignore"]}
            ):
                raise InputError("a target can't be the id, be ignored or come twice.", ("data",))
            self._features = [
                k for k in self._header if k not in unused and not reading.is_unnamed(k)
            ]
            self._targets = Targets(
                roles["target"], classify, roles["categorical"], s.skip_blank_targets
            )
            forms: dict[str, Form] = {
                key: "text" if key in roles["categorical"] else "either"
                for key in [*self._features, *roles["order_by"]]
            }
            self._table = Table(grid, forms | self._target_forms(), self._hints)
        self._table.refuse_totals()
        self._values: dict[str, np.ndarray] = {}
        self._lines: dict[str, tuple[str, int, str]] = {}

    def _target_forms(self) -> dict[str, Form]:
        return dict.fromkeys(self._targets.keys, "text" if self._targets.classify else "number")

    def read(self, seed: int) -> TableData:
        s, table = self._settings, self._table
        self._kinds = {
            key: "category" if key in self._roles["categorical"] else categories.kind_of(table, key)
            for key in [*self._features, *self._roles["order_by"]]
            if key not in self._targets.keys
        }
        y, usable = self._targets.read(table)
        usable = self._in_order(usable)
        validation, test = [0.0 if isinstance(x, str) else x for x in (s.validation, s.test)]
        strata = y[usable] if y.ndim == 1 else None
        parts = splits.divide(len(usable), validation, test, seed, strata, s.split == "ordered")
        order = usable[np.concatenate(list(parts.values()))]
        columns, x = self._fit(order, len(parts["train"]))
        ends = np.cumsum([len(part) for part in parts.values()])[:-1]
        rows = dict(zip(parts, map(Rows, np.split(x, ends), np.split(y[order], ends)), strict=True))
        notes = [f"Left out {table.rows - len(usable):,} rows with a blank target."] * (
            len(usable) < table.rows
        )
        for split, file in (("val", s.validation), ("test", s.test)):
            if isinstance(file, str):
                if file == s.table:
                    raise InputError(
                        "this is the training table. Give a share, or other rows.",
                        ("data", "test" if split == "test" else "validation"),
                    )
                rows[split] = self._other_file(file, columns, notes)
        classes = self._targets.classes
        dataset.check_labels_are_trained(rows, classes)
        return TableData(
            rows["train"],
            rows.get("val"),
            rows.get("test"),
            classes,
            -1,
            columns=columns,
            id=next((self._header[key] for key in self._roles["id"]), None),
            targets=[self._header[key] for key in self._targets.keys],
            report=[*self._report(classes), *notes],
        )

    def _raw(self, key: str) -> np.ndarray:
        values = self._values.pop(key, None)
        return encoding.raw_values(self._table, key, self._kinds[key]) if values is None else values

    def _in_order(self, rows: np.ndarray) -> np.ndarray:
        for key in self._roles["order_by"]:
            if self._kinds.get(key) not in ("number", "date"):
                raise InputError(
                    "`order_by` takes a column of dates or numbers that is no target.",
                    ("data", "order_by"),
                )
            times = self._values[key] = self._raw(key)
            for row in rows[np.isnan(times[rows])][:1]:
                raise self._table.error(key, row, "it is blank, so the row has no place in time.")
            return rows[np.argsort(times[rows], kind="stable")]
        if self._settings.split == "ordered":
            for key in (key for key, kind in self._kinds.items() if kind == "date"):
                times = self._values[key] = self._raw(key)
                if times[0] > times[-1] and not (np.diff(times) > 0).any():
                    raise InputError(
                        f"the newest rows come first. Add `order_by: {self._header[key]}`.",
                        ("data", "split"),
                    )
        return rows

    def _fit(self, order: np.ndarray, trained: int) -> tuple[list[Column], np.ndarray]:
        """`order` lists the rows, and its first `trained` are the training rows."""
        table, columns, used = self._table, [], 0
        widest = sum(7 if self._kinds[key] == "date" else 1 for key in self._features)
        x = encoding.new_matrix(len(order), widest, self._dtype)
        for key in self._features:
            name, kind = self._header[key], self._kinds[key]
            if kind == "category":
                text, literal = table.text(key), key in self._roles["categorical"]
                column = categories.fitted(name, text, order[:trained], literal)
                known = column.categories if column else [""]
                values = categories.numbered(text, known, literal)[order]
                blanks = categories.numbered(text, [""], literal)[order].sum()
            else:
                values = self._raw(key)[order]
                column = Column.of_values(
                    name, kind, values[:trained], self._settings.scale, table.date_orders.get(key)
                )
                blanks = np.isnan(values).sum()
            self._lines[key] = (kind, int(blanks), _use(column))
            if column:
                encoding.put(x, used, column, values)
                columns.append(column)
                used += column.width
        if not columns:
            raise InputError("no column besides the target varies, so there is nothing to go by.")
        return columns, x[:, :used]

    def _other_file(self, file: str, columns: list[Column], notes: list[str]) -> Rows:
        names = [*(column.name for column in columns), *self._settings.target]
        with table_files.opened(file, names, None) as grid:
            reading.find(grid, names)
            table = Table(grid, encoding.forms_of(columns) | self._target_forms(), self._hints)
        table.refuse_totals()
        y, usable = self._targets.read(table)
        x, found = encoding.encode(table, columns, self._dtype)
        notes += found
        return Rows(x, y) if len(usable) == len(x) else Rows(x[usable], y[usable])

    def _report(self, classes: Any) -> list[str]:
        rows = [("Column", "Read as", "Blanks", "Use")]
        for key, name in self._header.items():
            if key in self._lines:
                kind, blanks, use = self._lines[key]
                rows.append((name, kind, f"{blanks:,}", use))
            elif key in self._targets.keys:
                labels = _listed(classes) if classes and len(self._targets.keys) == 1 else ""
                rows.append((name, "label" if classes else "number", "", f"target {labels}"))
            else:
                rows.append(
                    (name or "(no name)", "", "", "id" if key in self._roles["id"] else "ignored")
                )
        width = max(len(row[0]) for row in rows) + 2
        lines = [f"{a:<{width}}{b:<10}{c:>8}  {d}".rstrip() for a, b, c, d in rows]
        return lines + ["Decimals are marked by a comma."] * (self._table.decimal == ",")


def _find(grid: table_files.Grid, role: str, names: list[str]) -> list[str]:
    try:
        return reading.find(grid, names)
    except InputError as error:
        raise InputError(str(error), ("data", role)) from None


def _listed(values: Sequence[Any]) -> str:
    some = ", ".join(f"{'(blank)' if value == '' else value!s:.30}" for value in values[:6])
    return f"({len(values):,}: {some}{', ...' * (len(values) > 6)})"


def _use(column: Column | None) -> str:
    if column is None:
        return "not used: it does not vary in the training rows"
    if column.kind == "category":
        capped = len(column.categories) == categories.MAX_CATEGORIES
        return f"one-hot{' for the commonest' * capped} {_listed(column.categories)}"
    low, high, fill = (encoding.shown(column, x) for x in (column.low, column.high, column.fill))
    cycles = "".join(f", time of {_CYCLES[period]}" for period in column.periods)
    order = f", read as {column.date_order}" if column.date_order else ""
    return f"{low} to {high}{order}{cycles}; a blank is {fill}"
