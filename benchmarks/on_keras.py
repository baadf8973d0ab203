"""A workload as a Keras model, of Keras's parts or of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers
from workloads import Workload

import keras_bookopt as bookopt


@dataclass(frozen=True)
class Parts:
    optimizer: Callable[[], keras.Optimizer]
    batch_norm: Callable[[], keras.Layer]
    dropout: Callable[[float], keras.Layer]


KERAS = Parts(
    keras.optimizers.Adam, layers.BatchNormalization, lambda keep: layers.Dropout(1 - keep)
)
# Inverted, so that every side trains the same function.
BOOKOPT = Parts(
    bookopt.optimizers.Adam,
    bookopt.layers.BatchNorm,
    lambda keep: bookopt.layers.Dropout(keep_prob=keep, inverted=True),
)


class SelfAttention(layers.Layer):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.attention = layers.MultiHeadAttention(heads, 16, dropout=0.1)

    def build(self, shape: Any) -> None:
        self.attention.build(shape, shape)

    def call(self, x: Any, training: bool = False) -> Any:
        return x + self.attention(x, x, training=training)


def model_of(workload: Workload, parts: Parts, **options: Any) -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.config.set_floatx(workload.dtype)
    keras.config.set_dtype_policy(workload.dtype)
    kinds: dict[str, Any] = {
        "dense": layers.Dense,
        "relu": layers.ReLU,
        "tanh": lambda: layers.Activation("tanh"),
        "batch_norm": parts.batch_norm,
        "dropout": parts.dropout,
        "conv": lambda filters: layers.Conv2D(filters, 3),
        "pool": layers.MaxPooling2D,
        "flatten": layers.Flatten,
        "lstm": layers.LSTM,
        "attention": SelfAttention,
        "embedding": layers.Embedding,
    }
    hidden = [kinds[name](*arguments) for name, *arguments in workload.hidden]
    ids = bool(hidden) and isinstance(hidden[0], layers.Embedding)
    output = layers.Dense(workload.classes, "softmax") if workload.classes else layers.Dense(1)
    model = keras.Sequential(
        [keras.Input(workload.shape, dtype="int32" if ids else None), *hidden, output]
    )
    model.compile(
        parts.optimizer(),
        "sparse_categorical_crossentropy" if workload.classes else "mse",
        **options,
    )
    return model


def trainer(workload: Workload, model: keras.Model, ours: bool) -> Callable[[int], float]:
    """A function that trains for some epochs, and returns the last one's loss."""
    x, y = workload.data()
    fit = bookopt.fit if ours else keras.Model.fit
    return lambda epochs: fit(model, x, y, workload.batch_size, epochs, 0).history["loss"][-1]


def trainer_on_ready_batches(workload: Workload, model: keras.Model) -> Callable[[int], float]:
    """Stock `fit` at its best. On arrays, the autotuning of `tf.data` adds pauses to each epoch."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    rows = tf.data.Dataset.from_tensor_slices(workload.data())
    batches = rows.batch(workload.batch_size, drop_remainder=True).cache().with_options(options)
    quietly = {"verbose": 0, "shuffle": False}
    return lambda epochs: model.fit(batches, epochs=epochs, **quietly).history["loss"][-1]
