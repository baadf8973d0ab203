"""A recipe's precision is its own, whatever the process and its other threads use."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from recipe_helpers import history_of, write

import keras_bookopt as bookopt

RECIPE = """
task: regression
data: {arrays: rows.npz}
model: [dense: 4, batch_norm, tanh, dropout: {keep_prob: 0.9}, tanh]
initialize: [unit_variance, output_bias]
metrics: [mae]
train: {optimizer: adam, epochs: 3, batch_size: 24}
"""
DTYPES = ("float32", "float64")
X = np.random.default_rng(0).normal(size=(60, 3))
Y = np.sin(X[:, 0]) + X[:, 1]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    np.savez(folder / "rows.npz", x=X, y=Y)
    return write(folder, RECIPE)


def train(recipe, folder, dtype):
    return bookopt.train(recipe, folder / dtype, [f"dtype={dtype}"], verbose=False)


def outcome(run):
    return run.result["weights_sha256"], run.metrics, history_of(run)


@pytest.fixture(scope="module")
def alone(recipe):
    return {dtype: train(recipe, recipe.parent, dtype) for dtype in DTYPES}


def test_two_threads_get_the_bits_that_each_gets_alone(recipe, alone, tmp_path, monkeypatch):
    monkeypatch.setattr(keras.config, "set_floatx", pytest.fail)
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda dtype: train(recipe, tmp_path, dtype), DTYPES))
    assert list(map(outcome, runs)) == list(map(outcome, alone.values()))
    assert [run.model.weights[-1].dtype for run in runs] == list(DTYPES)


def test_the_precision_of_the_process_changes_nothing(recipe, alone, tmp_path):
    def uses(run):
        found = bookopt.predict(run, X, spread=True)
        return found.table, bookopt.export(run).error

    expected = list(map(uses, alone.values())), bookopt.self_check(optimizers=["adam"])
    bookopt.use_float64()
    runs = [train(recipe, tmp_path, dtype) for dtype in DTYPES]
    assert list(map(outcome, runs)) == list(map(outcome, alone.values()))
    assert (list(map(uses, runs)), bookopt.self_check(optimizers=["adam"])) == expected


def test_float64_never_rounds_through_float32(recipe, alone, tmp_path):
    run = alone["float64"]
    predicted = bookopt.predict(run, X)["prediction"]
    squares = 48 * run.metrics["train_rmse"] ** 2 + 12 * run.metrics["val_rmse"] ** 2
    assert np.square(predicted - Y).sum() == pytest.approx(squares, rel=1e-12)
    assert bookopt.export(run).error < 1e-12
    assert bookopt.export(run, tmp_path / "served").error < 1e-12
    assert bookopt.verify(run).identical
    overrides = ["dtype=float64", "sweep.learning_rate=[0.001]"]
    best = bookopt.sweep(recipe, tmp_path / "sweep", overrides, verbose=False).best
    assert best["weights_sha256"] == run.result["weights_sha256"]
