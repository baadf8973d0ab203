"""Small models and data for the tests."""

import os
import subprocess
import sys

import keras
import numpy as np

from keras_bookopt import optimizers
from keras_bookopt.optimizers.second_order.driver import SecondOrderOptimizer

_ALL = [getattr(optimizers, name) for name in optimizers.__all__]
SECOND_ORDER = [cls for cls in _ALL if issubclass(cls, SecondOrderOptimizer)]
FIRST_ORDER = [cls for cls in _ALL if cls not in SECOND_ORDER]


def regression(rows=50, features=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features)).astype(keras.config.floatx())
    return x, np.sin(x[:, :1]) + x[:, 1:2]


def classification(rows=50, seed=0):
    x, _ = regression(rows, seed=seed)
    return x, x[:, :3].argmax(axis=1)


def network(optimizer, *extra, outputs=1, loss=None, **options):
    """The same weights at every call. More than one output makes a classifier."""

    def dense(units, activation, seed):
        start = keras.initializers.GlorotUniform(seed=seed)
        return keras.layers.Dense(units, activation, kernel_initializer=start)

    last = dense(outputs, "softmax" if outputs > 1 else None, 2)
    model = keras.Sequential([keras.Input((4,)), dense(8, "tanh", 1), *extra, last])
    default = "sparse_categorical_crossentropy" if outputs > 1 else "mse"
    model.compile(optimizer, loss or default, **options)
    return model


def assert_same_weights(a, b, atol=1e-5):
    a, b = (m.get_weights() if isinstance(m, keras.Layer) else m for m in (a, b))
    for left, right in zip(a, b, strict=True):
        np.testing.assert_allclose(left, right, rtol=atol / 10, atol=atol, equal_nan=False)


def python(*arguments, cwd=None, **environment):
    """Runs Python in a new process, with the log settings that a user would have."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=inherited | environment,
        timeout=300,
    )
