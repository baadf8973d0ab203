"""Recipes with a fault planted, and the data for them and for healthy networks."""

import numpy as np

DIGITS = "task: classification\ndata: {dataset: digits}\n"
ARRAYS = "task: regression\ndata: {arrays: data.npz}\n"
RAW = ARRAYS.replace("npz}", "npz, scale: false}")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def smooth(rows=1000, scale=1):
    x = normal(rows, 4)
    return x * scale, np.sin(x[:, 0]) + x[:, 1] * x[:, 2]


def first_step(steps):
    x = normal(640, steps, 1)
    return x, x[:, :20, 0].sum(axis=1)


def noisy(rows, columns, noise=1):
    x = normal(rows, columns + 1)
    return x[:, 1:], x[:, 1] + noise * x[:, 0]


def outliers():
    x, y = noisy(2000, 4, 0.1)
    x[::200] *= 30
    return x, y


def valley():
    x = normal(500, 2)
    return np.stack([x[:, 0] + x[:, 1] / 150, x[:, 0]], axis=1), x.sum(axis=1)


def bumps():
    x = np.linspace(-3, 3, 400)
    return x, np.tanh(2 * x + 3) - np.tanh(2 * x - 3)


def deep(times, layers):
    return f"model: [repeat: {{times: {times}, layers: [{layers}]}}]\n"


def train(optimizer, epochs, batch_size=64):
    return f"train: {{optimizer: {optimizer}, epochs: {epochs}, batch_size: {batch_size}}}\n"


def sgd(rate):
    return f"{{sgd: {{learning_rate: {rate}}}}}"


def dense(units, activation, **more):
    options = "".join(f", {name}_initializer: {value}" for name, value in more.items())
    return f"dense: {{units: {units}, activation: {activation}{options}}}"


ADAM = "{adam: {learning_rate: 0.01}}"
LARGE = "{random_normal: {stddev: 1}}"

# Each has its kind, its recipe and its data. Those that start badly are seen before training.
BEFORE_TRAINING = {
    "20 sigmoid layers": (
        "vanishing_gradients",
        DIGITS + deep(20, dense(32, "sigmoid")) + train(ADAM, 6),
        None,
    ),
    "a plain RNN on 200 steps": (
        "vanishing_gradients",
        ARRAYS + "model: [simple_rnn: 16]\n" + train(ADAM, 12),
        first_step(200),
    ),
    "large weights": (
        "exploding_gradients",
        DIGITS + deep(10, dense(32, "relu", kernel=LARGE)) + train(sgd(0.1), 4),
        None,
    ),
    "a negative bias": (
        "dead_units",
        DIGITS + deep(1, dense(32, "relu", bias="{constant: -10}")) + train(ADAM, 3),
        None,
    ),
    "a rate beyond the curvature": (
        "ill_conditioning",
        ARRAYS + train(sgd(1.5), 3),
        noisy(640, 4, 0.1),
    ),
    "unscaled inputs": (
        "ill_conditioning",
        RAW + train(sgd(0.01), 10),
        (noisy(640, 2, 0.1)[0] * [1, 500], noisy(640, 2, 0.1)[1]),
    ),
    "outliers": ("cliff", RAW + train(sgd(0.05), 3, 8), outliers()),
}

AFTER_TRAINING = {
    "a valley": ("ill_conditioning", ARRAYS + train(sgd(0.1), 30, "full"), valley()),
    "a symmetric start": (
        "saddle",
        ARRAYS + deep(2, dense(8, "tanh", kernel="zeros")) + train(sgd(0.05), 10, "full"),
        noisy(640, 4, 0.1),
    ),
    "zero weights": (
        "plateau",
        ARRAYS + deep(3, dense(16, "tanh", kernel="zeros")) + train(ADAM, 20),
        smooth(),
    ),
    "one unit": (
        "local_minimum",
        ARRAYS + deep(1, dense(1, "tanh")) + train("bfgs", 300, "full"),
        bumps(),
    ),
    "few rows": (
        "overfitting",
        ARRAYS + deep(2, dense(128, "relu")) + train(ADAM, 60, 40),
        noisy(200, 5),
    ),
    "batches of one": ("noisy_gradients", ARRAYS + train(sgd(0.03), 3, 1), noisy(1000, 20)),
    "a tiny rate": (
        "learning_rate_too_low",
        ARRAYS + deep(1, dense(16, "relu")) + train(sgd(1e-6), 10),
        smooth(),
    ),
    "a huge rate": (
        "learning_rate_too_high",
        ARRAYS + deep(2, dense(32, "relu")) + train("{adam: {learning_rate: 0.3}}", 20),
        smooth(),
    ),
    "slow averages": (
        "stale_batch_norm",
        DIGITS
        + "model: [dense: 32, relu, keras.batch_normalization: {momentum: 0.9999}]\n"
        + train(ADAM, 5),
        None,
    ),
}

# What a reader of each remedy's comment would write, where no key of the remedy does the job.
NORMALISED = "dense: 32, batch_norm, "
CHRONO = "{units: 16, unit_forget_bias: false, bias_initializer: {chrono: {steps: 200}}}"
MODEL_AS_ADVISED = {
    "20 sigmoid layers": ("`batch_norm`", deep(20, NORMALISED + "sigmoid")),
    "a plain RNN on 200 steps": ("steps: 200", f"model: [lstm: {CHRONO}]\n"),
    "a negative bias": ("`batch_norm`", deep(1, NORMALISED + "relu")),
    "a symmetric start": ("default initializers", deep(2, dense(8, "tanh"))),
    "zero weights": ("default initializers", deep(3, dense(16, "tanh"))),
    "one unit": ("wider", deep(1, dense(16, "tanh"))),
    "few rows": ("`dropout`", deep(2, dense(128, "relu") + ", dropout: {keep_prob: 0.5}")),
    "slow averages": ("`batch_norm`", "model: [dense: 32, relu, batch_norm]\n"),
}
