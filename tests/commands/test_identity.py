"""An old result is never returned for code that now computes or reads something else."""

import shutil

import pytest
from recipe_helpers import write

import keras_bookopt as bookopt
from keras_bookopt.commands import identity

CODE = """
import pathlib
import keras
import numpy as np

def number(name):
    return float(pathlib.Path(__file__).with_name(name).read_text())

def points(rng, model):
    return {"x": np.zeros((2, 1)), "u": np.full((2, 1), number("measured"))}

def residuals(model, x, u):
    return {"fit": model(x) - u}

def report(model):
    return {"u": number("unit") * float(model(np.zeros((1, 1)))[0, 0])}

class Power(keras.layers.Layer):
    def call(self, x):
        return x ** int(number("measured"))

def model():
    return keras.Sequential([Power(), keras.layers.Dropout(0.1), keras.layers.Dense(3, "softmax")])
"""
RECIPES = {
    "residuals": """
        residuals: {python: p.py:residuals, points: p.py:points, report: p.py:report, inputs: 1}
        train: {optimizer: {sgd: {learning_rate: 0.5}}, epochs: 3}
    """,
    "model": """
        task: classification
        data: {dataset: iris}
        model: {python: p.py:model}
        train: {epochs: 1, batch_size: 120}
    """,
}


def recipe_for(folder, kind):
    for name, text in (("p.py", CODE), ("measured", "1"), ("unit", "1")):
        write(folder, text, name)
    return write(folder, RECIPES[kind])


@pytest.mark.parametrize("kind", RECIPES)
def test_a_finished_run_is_refused_once_its_code_reads_something_else(tmp_path, kind, monkeypatch):
    recipe, out = recipe_for(tmp_path, kind), tmp_path / "run"

    def train():
        return bookopt.train(recipe, out, allow_code=True, verbose=False)

    first, again = train(), train()
    assert again.result == first.result
    assert (first.was_already_finished, again.was_already_finished) == (False, True)
    history = (out / "history.csv").read_text()
    write(tmp_path, "3", "measured")
    with pytest.raises(bookopt.InputError, match=f"{out} holds a run on other data or code"):
        train()
    # After an upgrade, the checkpoints alone notice it.
    monkeypatch.setattr(identity.environment, "differences", lambda record: ["an upgrade"])
    with pytest.raises(bookopt.InputError, match=f"{out}.* of another run"):
        train()
    assert (out / "history.csv").read_text() == history
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(bookopt.InputError, match="without its checkpoints"):
        train()


@pytest.mark.parametrize("kind", RECIPES)
def test_a_sweep_trains_again_once_its_code_reads_something_else(tmp_path, kind):
    recipe = recipe_for(tmp_path, kind)

    def sweep():
        grid = ["sweep.seed=[0]"]
        return bookopt.sweep(recipe, tmp_path / "sweep", grid, allow_code=True, verbose=False)

    first = sweep()
    assert sweep().arms_trained == 0
    write(tmp_path, "3", "measured")
    assert sweep().best["weights_sha256"] != first.best["weights_sha256"]


def test_a_changed_report_is_never_returned_as_it_was(tmp_path):
    recipe, arguments = recipe_for(tmp_path, "residuals"), {"allow_code": True, "verbose": False}
    for unit in (1, 100):
        write(tmp_path, str(unit), "unit")
        run = bookopt.train(recipe, tmp_path / "run", **arguments)
        swept = bookopt.sweep(recipe, tmp_path / "sweep", ["sweep.seed=[0]"], **arguments)
        assert run.metrics["u"] == swept.best["metrics"]["u"] == pytest.approx(unit)


def test_only_overrides_that_make_another_run_name_its_folder():
    overrides = ["train.1.epochs=5", "seed=1", "distribute.mirrored.devices=2", "tensorboard=true"]
    assert identity.default_folder("digits", overrides).as_posix() == "runs/digits,seed=1"
