"""Standardisation with the statistics of the training rows."""

from dataclasses import dataclass

import keras
import numpy as np

from ..errors import InputError
from ..layers.standardize import Standardize

_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Scaling:
    """`(x - mean) / spread`, along the last axis or for all values alike."""

    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, axis: int | None) -> "Scaling":
        """A feature that is constant gets a spread of 1."""
        values = x.reshape(-1, 1 if axis is None else x.shape[-1])
        mean = values.mean(axis=0, dtype=np.float64)
        # In pieces, because the deviations of all the data in float64 may not fit in memory.
        pieces = np.array_split(values, 1 + values.size // _VALUES_AT_ONCE)
        spread = np.sqrt(sum(np.square(p - mean).sum(axis=0) for p in pieces) / len(values))
        return cls(mean, np.where(values.min(axis=0) == values.max(axis=0), 1.0, spread))

    def apply(self, x: np.ndarray) -> np.ndarray:
        return (x - self.mean) / self.spread

    def layer(self, name: str, inverse: bool = False) -> keras.Layer:
        """In `floatx`, which must be able to tell the values apart."""
        dtype = keras.config.floatx()
        lost = np.abs(self.mean) * np.finfo(dtype).eps > self.spread / 100
        lost &= self.spread != 1
        if lost.any() and dtype == "float32":
            column = int(lost.argmax())
            raise InputError(
                f"column {column} varies by {self.spread[column]:.3g} around "
                f"{self.mean[column]:.6g}, which float32 can't resolve. Subtract the offset, or "
                "set `dtype: float64`.",
                ("data",),
            )
        return Standardize(
            self.mean.tolist(), self.spread.tolist(), inverse, dtype=dtype, name=name
        )
