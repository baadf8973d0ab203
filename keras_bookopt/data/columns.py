"""How a table's columns become a model's inputs. Training, `predict` and `export` all use this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import numpy as np

from ..layers.one_hot import OneHot
from ..support import precision

Kind = Literal["number", "boolean", "date", "category"]

DAY = 86400
_PERIODS = (31_556_952, 7 * DAY, DAY)


@dataclass(frozen=True)
class Column:
    """What the training rows say about a column.

    Its values are float64: numbers, 0 and 1, seconds since 1970, or for a category its place
    in `categories` counted from 1. NaN is a blank, and the category 0 one that is not known.
    """

    name: str
    kind: Kind
    fill: float = 0.0
    mean: float = 0.0
    spread: float = 1.0
    low: float = 0.0
    high: float = 0.0
    periods: list[int] = field(default_factory=list)
    """The seconds in a year, a week or a day, where a date's place in them is an input."""
    date_order: str | None = None
    categories: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    literal: bool = False
    """Whether a category such as "NA" is a name, not a blank."""
    spellings: dict[str, int] = field(default_factory=dict)
    """The category of each training cell that differs from its name by more than ASCII case."""

    @classmethod
    def of_values(
        cls, name: str, kind: Kind, values: np.ndarray, scale: bool, date_order: str | None = None
    ) -> "Column | None":
        """None if the values do not vary."""
        known = values[~np.isnan(values)]
        if not len(known) or (low := known.min()) == (high := known.max()):
            return None
        scales = scale or kind == "date"
        periods = [p for p in _PERIODS if high - low >= 0.95 * p] if kind == "date" else []
        return cls(
            name,
            kind,
            float(np.median(known)),
            float(known.mean()) if scales else 0.0,
            float((known / (high - low)).std() * (high - low)) if scales else 1.0,
            float(low),
            float(high),
            [p for p in periods if np.ptp(known % p) > 0],
            date_order,
        )

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods)

    def features(self, values: Any, ops: Any = np) -> list[Any]:
        """`width` vectors. `ops` is NumPy, or `keras.ops` for a model that does it by itself."""
        filled = ops.where(ops.isfinite(values), values, self.fill)
        angles = [ops.mod(filled, float(p)) * (2 * np.pi / p) for p in self.periods]
        cycles = [wave(angle) for angle in angles for wave in (ops.sin, ops.cos)]
        return [(filled - self.mean) / self.spread, *cycles]


def one_hot_layers(columns: Sequence[Column]) -> list[keras.Layer]:
    """Categories stay one number each until a batch enters the model, which spares memory."""
    shares = [column.shares for column in columns for _ in range(column.width)]
    return [OneHot(shares, dtype=precision.floatx(), name="categories")] if any(shares) else []


def is_far(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Outside the training range by over half its width."""
    margin = (np.asarray(high) - low) / 2
    return (values < low - margin) | (values > high + margin)
