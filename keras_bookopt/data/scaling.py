"""Standardisation with the statistics of the training rows."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from ..layers.standardize import Standardize
from ..support import precision
from ..support.errors import InputError

_VALUES_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Scaling:
    """`(x - mean) / spread`, along the last axis or for all values alike.

    Attributes:
        spread: The standard deviation.
        low, high: The range of the training rows.
    """

    mean: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, axis: int | None) -> "Scaling":
        statistics = RunningStatistics(axis)
        statistics.add(x)
        return statistics.scaling()

    def apply(self, x: np.ndarray) -> np.ndarray:
        return (x - self.mean) / self.spread

    def layer(self, name: str, inverse: bool = False) -> keras.Layer:
        """Returns the scaling as a layer, or raises InputError if float32 would blur a column."""
        dtype = precision.floatx()
        is_blurred = np.abs(self.mean) * np.finfo(dtype).eps > self.spread / 100
        is_blurred &= self.low != self.high
        if is_blurred.any() and dtype == "float32":
            column = int(is_blurred.argmax())
            raise InputError(
                f"{'target' if inverse else 'column'} {column} varies by {self.spread[column]:.3g} "
                f"around {self.mean[column]:.6g}, which float32 can't resolve. Subtract the "
                "offset, or set `dtype: float64`.",
                ("data",),
            )
        return Standardize(
            self.mean.tolist(), self.spread.tolist(), inverse, dtype=dtype, name=name
        )


class RunningStatistics:
    """Gathers the mean, the standard deviation and the range of rows that come in pieces."""

    def __init__(self, axis: int | None) -> None:
        self._axis, self._count = axis, 0
        self._origin: Any = None
        self._sum: Any = 0.0
        self._squares: Any = 0.0
        self._low: Any = np.inf
        self._high: Any = -np.inf

    def add(self, x: np.ndarray) -> None:
        for piece in np.array_split(x, min(len(x), 1 + x.size // _VALUES_AT_ONCE) or 1):
            values = piece.reshape(-1, 1 if self._axis is None else x.shape[-1])
            if not len(values):
                continue
            # Squares about a point near the mean lose nothing to a large offset.
            if self._origin is None:
                self._origin = values.mean(axis=0, dtype=np.float64)
            gaps = values - self._origin
            self._count += len(values)
            self._sum += gaps.sum(axis=0)
            self._squares += np.einsum("ij,ij->j", gaps, gaps)
            self._low = np.minimum(self._low, values.min(axis=0).astype(float))
            self._high = np.maximum(self._high, values.max(axis=0).astype(float))

    def scaling(self) -> Scaling:
        """A feature that is constant gets a spread of 1."""
        shift = self._sum / self._count
        spread = np.sqrt(np.maximum(self._squares / self._count - shift**2, 0))
        spread = np.where(self._low == self._high, 1.0, spread)
        return Scaling(self._origin + shift, spread, self._low, self._high)
