"""Wrote this folder, run with the package of commit f24823a. It is kept as the record of how.

`expected.json` holds what that version predicts, and what it gets by training further.
"""

import contextlib
import csv
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras_bookopt.training.store import Store

import keras_bookopt as bookopt

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "sources"
sys.path.insert(0, str(SOURCES))
import script  # noqa: E402


def write_data():
    rng = np.random.default_rng(0)
    with (SOURCES / "houses.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "area", "town", "sold", "garden", "price"])
        for row in range(60):
            area, town = rng.integers(40, 200), rng.choice(["Ely", "Bath", "Zürich"])
            sold = np.datetime64("2020-01-01") + rng.integers(0, 900)
            price = 3 * area + 40 * len(town) + rng.integers(0, 30)
            garden = rng.choice(["yes", "no"])
            writer.writerow([row, "" if row % 13 == 5 else area, town, sold, garden, price])
    y = np.arange(60) % 3
    np.savez(SOURCES / "blobs.npz", x=rng.normal(size=(60, 3)) + np.eye(3)[y], y=y)
    np.save(SOURCES / "points.npy", np.linspace(-1, 1, 5)[:, None])


@contextlib.contextmanager
def interrupted_after(saves):
    save, count = Store.save, iter(range(1, 1000))

    def save_and_stop(*arguments):
        save(*arguments)
        if next(count) == saves:
            raise KeyboardInterrupt

    with mock.patch.object(Store, "save", save_and_stop), contextlib.suppress(KeyboardInterrupt):
        yield


def losses_of(folder):
    with (folder / "history.csv").open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


def main(scratch):
    write_data()
    expected = {}
    for name, optimizer in (("adam", bookopt.optimizers.Adam), ("bfgs", bookopt.optimizers.BFGS)):
        model = script.network(optimizer())
        bookopt.fit(model, script.X, script.Y, epochs=3, shuffle=False, verbose=0)
        model.save(HERE / f"{name}.keras")
        model = keras.saving.load_model(HERE / f"{name}.keras")
        prediction = model.predict(script.X, verbose=0).ravel().tolist()
        further = bookopt.fit(model, script.X, script.Y, epochs=2, shuffle=False, verbose=0)
        expected[name] = {"prediction": prediction, "further": further.history["loss"]}
    for name in ("fit", "minimize"):
        run = getattr(script, f"{name}_with_checkpoints")
        run(HERE / f"{name}_checkpoints", 3)
        expected[name] = run(scratch / name, 6)
    runs = {
        "table": ("houses.csv", "train.epochs=6", 5),
        "arrays": ("blobs.npz", "train.1.epochs=6", 4),
        "residuals": ("points.npy", "train.1.epochs=6", 2),
    }
    for name, (rows, longer, saves) in runs.items():
        recipe, options = SOURCES / f"{name}.yaml", {"allow_code": True, "verbose": False}
        run = bookopt.train(recipe, HERE / f"{name}_finished", **options)
        with interrupted_after(saves):
            bookopt.train(recipe, HERE / f"{name}_interrupted", **options)
        expected[name] = {
            "prediction": bookopt.predict(run, SOURCES / rows)["prediction"].tolist(),
            "further": losses_of(bookopt.train(recipe, scratch / name, [longer], **options).folder),
        }
    bookopt.sweep(SOURCES / "sweep.yaml", HERE / "sweep", verbose=False)
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")
    # The test puts the place of its own copy where this mark is.
    for path in (*HERE.glob("*/run.json"), *HERE.glob("*/recipe.yaml")):
        path.write_text(path.read_text().replace(str(HERE), "FIXTURES"))
    for path in HERE.rglob(".lock"):
        path.unlink()
    shutil.rmtree(SOURCES / "__pycache__", ignore_errors=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
