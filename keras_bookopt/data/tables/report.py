"""The lines in which `bookopt check` shows how each column was read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns import Column
from .categories import MAX_CATEGORIES

_CYCLES = {31_556_952: "year", 604_800: "week", 86_400: "day"}


class Line(NamedTuple):
    use: str
    kind: str = ""
    blanks: str = ""


def formatted(lines: Sequence[tuple[str, Line]]) -> list[str]:
    """Returns a table with a line for each named column."""
    lines = [("Column", Line("Use", "Read as", "Blanks")), *lines]
    width = max(len(name) for name, _ in lines) + 2
    return [
        f"{name:<{width}}{line.kind:<10}{line.blanks:>8}  {line.use}".rstrip()
        for name, line in lines
    ]


def listed(values: Sequence[Any]) -> str:
    first = [f"{'(blank)' if value == '' else value!s:.30}" for value in values[:6]]
    if len(values) > 6:
        first.append("...")
    return f"({len(values):,}: {', '.join(first)})"


def shown(column: Column, value: float) -> str:
    if column.kind != "date":
        return f"{value:.6g}"
    if column.subsecond:
        return str(np.datetime64(round(value * 1e6), "us")).rstrip("0").removesuffix(".")
    return str(np.datetime64(int(value), "s")).removesuffix("T00:00:00")


def use_of(column: Column | None, category_names: Sequence[str] = ()) -> str:
    if column is None:
        return "not used: it does not vary in the training rows"
    if column.kind == "category":
        is_capped = len(column.categories) == MAX_CATEGORIES
        return f"one-hot{' for the commonest' if is_capped else ''} {listed(category_names)}"
    parts = [f"{shown(column, column.low)} to {shown(column, column.high)}"]
    if column.date_order:
        parts.append(f"read as {column.date_order}")
    parts += [f"time of {_CYCLES[period]}" for period in column.periods]
    return f"{', '.join(parts)}; a blank is {shown(column, column.fill)}"
