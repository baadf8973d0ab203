"""The benchmark's models, each built from Keras's parts or from ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_bookopt as bookopt


@dataclass(frozen=True)
class Parts:
    adam: Callable[[], keras.Optimizer]
    batch_norm: Callable[[], keras.Layer]
    dropout: Callable[[float], keras.Layer]


KERAS = Parts(
    keras.optimizers.Adam, layers.BatchNormalization, lambda keep: layers.Dropout(1 - keep)
)
BOOKOPT = Parts(
    bookopt.optimizers.Adam,
    bookopt.layers.BatchNorm,
    lambda keep: bookopt.layers.Dropout(keep_prob=keep),
)


@dataclass(frozen=True)
class Workload:
    """Random rows for a model with `classes` outputs, or for a regression if that is 0."""

    shape: tuple[int, ...]
    hidden: Callable[[Parts], list[keras.Layer]]
    classes: int
    batch_size: int
    rows: int

    def data(self) -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.rows, *self.shape), dtype=np.float32)
        features = x.reshape(self.rows, -1)
        if self.classes:
            return x, features[:, : self.classes].argmax(axis=1).astype(np.int32)
        return x, np.sin(features[:, :1]) + features[:, 1:2] * features[:, 2:3]

    def model(self, parts: Parts, **options: Any) -> keras.Model:
        keras.utils.set_random_seed(0)
        output = layers.Dense(self.classes, "softmax") if self.classes else layers.Dense(1)
        model = keras.Sequential([keras.Input(self.shape), *self.hidden(parts), output])
        loss = "sparse_categorical_crossentropy" if self.classes else "mse"
        model.compile(parts.adam(), loss, **options)
        return model


def small(parts: Parts) -> list[keras.Layer]:
    return [layers.Dense(64, "relu"), layers.Dense(64, "relu")]


def medium(parts: Parts) -> list[keras.Layer]:
    return [
        layer
        for units in (256, 128)
        for layer in (layers.Dense(units), parts.batch_norm(), layers.ReLU(), parts.dropout(0.5))
    ]


def wide(parts: Parts) -> list[keras.Layer]:
    return [layer for _ in range(2) for layer in (layers.Dense(1000, "relu"), parts.dropout(0.5))]


def conv(parts: Parts) -> list[keras.Layer]:
    blocks = [
        (layers.Conv2D(filters, 3), parts.batch_norm(), layers.ReLU(), layers.MaxPooling2D())
        for filters in (32, 64)
    ]
    return [*blocks[0], *blocks[1], layers.Flatten()]


WORKLOADS = {
    "small": Workload((16,), small, classes=0, batch_size=32, rows=64_000),
    "medium": Workload((784,), medium, classes=10, batch_size=128, rows=60_000),
    "wide": Workload((784,), wide, classes=10, batch_size=128, rows=20_000),
    "conv": Workload((28, 28, 1), conv, classes=10, batch_size=128, rows=5_000),
}
