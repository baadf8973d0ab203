"""Standardisation with the statistics of the training rows."""

from dataclasses import dataclass

import keras
import numpy as np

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

    def layer(self, name: str) -> keras.Layer:
        return _rescaling(1 / self.spread, -self.mean / self.spread, name)

    def inverse_layer(self, name: str) -> keras.Layer:
        return _rescaling(self.spread, self.mean, name)


def _rescaling(scale: np.ndarray, offset: np.ndarray, name: str) -> keras.Layer:
    return keras.layers.Rescaling(
        scale.squeeze().tolist(), offset.squeeze().tolist(), dtype=keras.config.floatx(), name=name
    )
