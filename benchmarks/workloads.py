"""The benchmarks' networks and data, in terms that every framework's builder can read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Layer = tuple[Any, ...]


@dataclass(frozen=True)
class Workload:
    """Random rows for a model with `classes` outputs, or for a regression if that is 0."""

    shape: tuple[int, ...]
    hidden: list[Layer]
    classes: int
    batch_size: int
    steps: int
    dtype: str = "float32"

    @property
    def rows(self) -> int:
        return self.batch_size * self.steps

    def data(self) -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        if self.hidden and self.hidden[0][0] == "embedding":
            ids = rng.zipf(1.2, (self.rows, *self.shape)) % self.hidden[0][1]
            return ids.astype(np.int32), (ids[:, 0] % self.classes).astype(np.int32)
        x = rng.standard_normal((self.rows, *self.shape), dtype=self.dtype)
        features = x.reshape(self.rows, -1)
        if self.classes:
            return x, features[:, -self.classes :].argmax(axis=1).astype(np.int32)
        return x, np.sin(features[:, :1]) + features[:, 1:2] * features[:, 2:3]

    def layers(self) -> list[tuple[Layer, tuple[int, ...]]]:
        """Each layer, the output layer included, with the shape of a row that enters it."""
        found, shape = [], self.shape
        for layer in [*self.hidden, ("dense", self.classes or 1)]:
            found.append((layer, shape))
            match layer:
                case ("dense" | "lstm", units):
                    shape = (units,)
                case ("conv", filters):
                    shape = (shape[0] - 2, shape[1] - 2, filters)
                case ("pool",):
                    shape = (shape[0] // 2, shape[1] // 2, shape[2])
                case ("flatten",):
                    shape = (int(np.prod(shape)),)
                case ("embedding", _, width):
                    shape = (*shape, width)
        return found

    def operations(self) -> int:
        """In the matrix products of one step. The first layer needs no gradient by its input."""
        total = 0
        for position, (layer, shape) in enumerate(self.layers()):
            passes = 3 if position else 2
            match layer:
                case ("dense", units):
                    total += passes * shape[0] * units
                case ("conv", filters):
                    total += passes * (shape[0] - 2) * (shape[1] - 2) * 9 * shape[2] * filters
                case ("lstm", units):
                    total += shape[0] * 4 * units * (passes * shape[1] + 3 * units)
        return 2 * total * self.batch_size


RELU, NORM, HALF, FLAT = ("relu",), ("batch_norm",), ("dropout", 0.5), ("flatten",)


def dense(*widths: int, then: tuple[Layer, ...] = (RELU,)) -> list[Layer]:
    return [layer for width in widths for layer in (("dense", width), *then)]


def conv(*filters: int) -> list[Layer]:
    return [*(layer for n in filters for layer in (("conv", n), NORM, RELU, ("pool",))), FLAT]


WORKLOADS = {
    "small": Workload((16,), dense(64, 64), 0, 32, 1000),
    "medium": Workload((784,), dense(256, 128, then=(NORM, RELU, HALF)), 10, 128, 200),
    "wide": Workload((784,), dense(1000, 1000, then=(RELU, HALF)), 10, 128, 50),
    "conv": Workload((28, 28, 1), conv(32, 64), 10, 128, 16),
    "lstm": Workload((50, 16), [("lstm", 64)], 10, 64, 50),
    "embedding": Workload((8,), [("embedding", 100_000, 32), FLAT, *dense(64)], 10, 256, 50),
}
