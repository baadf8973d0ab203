"""How a table's columns become a model's inputs. Training, `predict` and `export` all use this."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import keras
import numpy as np

from ..layers.one_hot import OneHot
from ..support import precision

Kind = Literal["number", "boolean", "date", "category"]
CellType = Literal["number", "text"]

DAY = 86400
SERIAL_OF_1970 = 25569
"""The number by which a spreadsheet stores 1 January 1970."""
LATEST_YEAR = 2068
"""By default, two-digit years run from 1969 to this one."""

_YEAR = 31_556_952
_PERIODS = (_YEAR, 7 * DAY, DAY)
_ONLY_FOR_NEW_ROWS = ("subsecond", "tick_box", "latest_year", "cell_type", "decimal", "code_page")


@dataclass(frozen=True)
class Column:
    """What the training rows say about a column.

    Its values are float64: numbers, 0 and 1, seconds since 1970, or for a category its position
    in `categories` counted from 1. NaN is a blank, and the category 0 is one that is not known.

    Attributes:
        fill: What a blank becomes.
        periods: The seconds in a year, a week or a day, where a date's place in them is an input.
        literal: Whether the recipe lists the column under `categorical`, so that "NA" is a name.
        spellings: The category of each cell that differs from its name by more than ASCII case.
        subsecond: Whether fractions of a second count.
        tick_box: Whether training saw one truth value, so that a blank stands for the other.
        latest_year: The last year that two digits can stand for.
        cell_type: What pandas reads the training table's column as.
        decimal: The training table's decimal mark.
        code_page: The training table's encoding, if it is not Unicode.
    """

    name: str
    kind: Kind
    fill: float = 0.0
    mean: float = 0.0
    spread: float = 1.0
    low: float = 0.0
    high: float = 0.0
    periods: list[int] = field(default_factory=list)
    date_order: str | None = None
    categories: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    literal: bool = False
    spellings: dict[str, int] = field(default_factory=dict)
    subsecond: bool = False
    tick_box: bool = False
    latest_year: int = LATEST_YEAR
    cell_type: CellType | None = None
    decimal: str | None = None
    code_page: str | None = None

    @classmethod
    def of_values(cls, name: str, kind: Kind, values: np.ndarray, scale: bool) -> "Column | None":
        """Fits a column to its training values. Returns None if they do not vary."""
        known = values[~np.isnan(values)]
        if not len(known):
            return None
        low, high = float(known.min()), float(known.max())
        if low == high:
            if len(known) == len(values) or not (kind == "boolean" or low == 1):
                return None
            unticked = 1 - low
            column = cls.of_values(name, kind, np.nan_to_num(values, nan=unticked), scale)
            return column and replace(column, fill=unticked, tick_box=True)
        mean = float(known.mean()) if scale else 0.0
        # Dividing first keeps the squares of huge values finite.
        spread = float((known / (high - low)).std() * (high - low)) if scale else 1.0
        return cls(name, kind, float(np.median(known)), mean, spread, low, high)

    @classmethod
    def of_dates(
        cls, name: str, seconds: np.ndarray, date_order: str | None, latest_year: int | None
    ) -> "Column | None":
        """Fits a column to its training times. Returns None if they do not vary."""
        known = seconds[~np.isnan(seconds)]
        subsecond = bool((known % 1).any() and np.ptp(known) < 3600)
        if not subsecond:
            known = np.floor(known)
        column = cls.of_values(name, "date", known, scale=True)
        if column is None:
            return None
        span = column.high - column.low
        middle_year = 1970 + int((column.low + column.high) / 2 // _YEAR)
        return replace(
            column,
            periods=[p for p in _PERIODS if span >= 0.95 * p and np.ptp(known % p) > 0],
            date_order=date_order,
            subsecond=subsecond,
            latest_year=latest_year or middle_year + 49,
        )

    def identity(self) -> dict[str, Any]:
        """Returns the fields that go into the hash by which a run knows its data again."""
        return {key: value for key, value in asdict(self).items() if key not in _ONLY_FOR_NEW_ROWS}

    @property
    def is_from_first_release(self) -> bool:
        """Whether version 0.1.0 stored it, so that new rows must be read by that one's rules."""
        return self.cell_type is None

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods)

    def features(self, values: Any, ops: Any = np) -> list[Any]:
        """Returns `width` vectors. `ops` is NumPy, or `keras.ops` inside an exported model."""
        if self.kind == "date" and not self.subsecond:
            values = ops.floor(values)
        filled = ops.where(ops.isfinite(values), values, self.fill)
        angles = [ops.mod(filled, float(p)) * (2 * np.pi / p) for p in self.periods]
        cycles = [wave(angle) for angle in angles for wave in (ops.sin, ops.cos)]
        return [(filled - self.mean) / self.spread, *cycles]


def one_hot_layers(columns: Sequence[Column]) -> list[keras.Layer]:
    """Categories stay one number each until a batch enters the model, which spares memory."""
    shares = [column.shares for column in columns for _ in range(column.width)]
    return [OneHot(shares, dtype=precision.floatx(), name="categories")] if any(shares) else []


def is_far(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Returns which values lie outside the training range by over half its width."""
    margin = (np.asarray(high) - low) / 2
    return (values < low - margin) | (values > high + margin)
