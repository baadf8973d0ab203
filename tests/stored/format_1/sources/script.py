"""A user's program, which made the saved models and the checkpoints and can go on with them."""

import keras
import numpy as np

import keras_bookopt as bookopt

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = np.sin(X[:, :1]) + X[:, 1:2]


def network(optimizer):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(4, "tanh"), bookopt.layers.BatchNorm()]
    dropout = bookopt.layers.Dropout(keep_prob=0.9)
    model = keras.Sequential([keras.Input((3,)), *hidden, dropout, keras.layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def fit_with_checkpoints(folder, epochs):
    model = network(bookopt.optimizers.Adam(0.02))
    callbacks = [bookopt.callbacks.EarlyStopping(20), keras.callbacks.ReduceLROnPlateau()]
    options = {"validation_split": 0.25, "callbacks": callbacks, "verbose": 0, "seed": 0}
    history = bookopt.fit(model, X, Y, 8, epochs, checkpoint_dir=folder, **options)
    return history.history["loss"]


def minimize_with_checkpoints(folder, steps):
    w = keras.Variable([-1.2, 1.0], dtype="float64")
    steepness = keras.Variable(100.0, dtype="float64", trainable=False)

    def rosenbrock():
        return (1 - w[0]) ** 2 + steepness * (w[1] - w[0] ** 2) ** 2

    optimizer = bookopt.optimizers.BFGS()
    return bookopt.minimize(rosenbrock, [w], optimizer, steps, checkpoint_dir=folder).history
