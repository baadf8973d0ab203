"""A sweep of 32 arms beside a loop over stock `fit`. `run.py` runs this.

Two optimizers, four rates and four seeds, on the network, batches and 60 epochs of the `digits`
recipe, with validation after each epoch. Compilation is timed, and importing Keras is not.
"""

import itertools
import statistics
import sys
import tempfile

import harness

RATES, SEEDS = [1e-3, 3e-3, 1e-2, 3e-2], [0, 1, 2, 3]


def ours() -> float:
    import keras_bookopt as bookopt

    grid = ["train.optimizer=[nesterov, adam]", f"learning_rate={RATES}", f"seed={SEEDS}"]
    with tempfile.TemporaryDirectory() as scratch:
        result = bookopt.sweep("digits", scratch, [f"sweep.{axis}" for axis in grid], verbose=False)
    return result.ranking[0].mean


def stock() -> float:
    import keras
    from keras import layers
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x = (x - x.mean()) / x.std()
    optimizers = [lambda r: keras.optimizers.SGD(r, 0.9, nesterov=True), keras.optimizers.Adam]

    def accuracy(optimizer: keras.Optimizer, seed: int) -> float:
        keras.utils.set_random_seed(seed)
        train_x, val_x, train_y, val_y = train_test_split(x, y, test_size=0.2, stratify=y)
        model = keras.Sequential([keras.Input((64,)), layers.Dropout(0.1)])
        for _ in range(2):
            model.add(layers.Dense(128, use_bias=False))
            for layer in (layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)):
                model.add(layer)
        model.add(layers.Dense(10, "softmax"))
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        options = {"validation_data": (val_x, val_y), "validation_batch_size": 1024, "verbose": 0}
        return model.fit(train_x, train_y, 64, 60, **options).history["val_accuracy"][-1]

    return max(
        statistics.mean(accuracy(optimizer(rate), seed) for seed in SEEDS)
        for optimizer, rate in itertools.product(optimizers, RATES)
    )


def races(rounds):
    runs = harness.in_turns(__file__, "digits", {"ours": {}, "Keras on TensorFlow": {}}, rounds)
    harness.require_same_loss(runs, slack=0.02)
    yield harness.Race("A sweep of 32 arms", runs.pop("ours"), runs, 10)


if __name__ == "__main__":
    import keras_bookopt  # noqa: F401

    seconds, accuracy = harness.timed(ours if sys.argv[3] == "ours" else stock)
    harness.report(seconds=[seconds], loss=1 - accuracy)
