"""Shipped recipes beside the same job as a stock Keras script, from process start to a saved model.

`run.py` runs this.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import harness
from harness import Race

FASHION = Path("/usr/share/datasets/fashion-mnist")
TARGETS = {"digits": 1.5, "fashion_mnist": 3}


def ours(name, out):
    from bookopt_cli import main

    try:
        main(["train", name, "--out", out])
    except SystemExit:
        return 1 - json.loads(Path(out, "result.json").read_text())["metrics"]["val_accuracy"]


def stock(name, out):
    import keras
    import numpy as np
    from keras import layers
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    def read(file, header):
        return np.frombuffer(
            gzip.decompress((FASHION / file).read_bytes()), np.uint8, offset=header
        )

    if name == "digits":
        x, y = load_digits(return_X_y=True)
        first, widths, share, batch, epochs, rate, steps = (
            [layers.Dropout(0.1)],
            (128, 128),
            0.2,
            64,
            60,
            5e-3,
            1300,
        )
    else:
        x, y = (
            read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784),
            read("train-labels-idx1-ubyte.gz", 8),
        )
        first, widths, share, batch, epochs, rate, steps = [], (256, 128), 0.05, 250, 20, 4e-3, 4560
    x = x.astype("float32")
    x, val_x, y, val_y = train_test_split(
        (x - x.mean()) / x.std(), y, test_size=share, stratify=y, random_state=0
    )
    model = keras.Sequential([keras.Input(x.shape[1:]), *first])
    for width in widths:
        for layer in (
            layers.Dense(width, use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dropout(0.2),
        ):
            model.add(layer)
    model.add(layers.Dense(10, "softmax"))
    schedule = keras.optimizers.schedules.PolynomialDecay(rate, steps, rate / 100)
    model.compile(
        keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    history = model.fit(
        x, y, batch, epochs, 0, validation_data=(val_x, val_y), validation_batch_size=1024
    )
    model.save(Path(out, "model.keras"))
    return 1 - history.history["val_accuracy"][-1]


def races(rounds):
    for name, target in TARGETS.items():
        runs = harness.in_turns(__file__, name, {"ours": {}, "Keras on TensorFlow": {}}, rounds)
        harness.require_same_loss(runs, slack=0.02)
        for run in (run for side in runs.values() for run in side):
            run["seconds"] = [run["process_seconds"]]
        yield Race(f"Whole job: {name}", runs.pop("ours"), runs, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        harness.report(loss=(ours if sys.argv[3] == "ours" else stock)(sys.argv[2], scratch))
