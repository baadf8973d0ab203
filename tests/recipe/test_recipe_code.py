"""Recipes with second-order phases and Python files."""

import concurrent.futures
import sys

import numpy as np
import pytest
from recipe_helpers import history_of, write

import keras_bookopt as bookopt
from keras_bookopt.recipe import layering
from keras_bookopt.recipe.code import Code

CODE = """
import keras
import numpy as np

def rows():
    x = np.linspace(-1, 1, 40)
    return x, 100 + 3 * x

def line():
    return keras.Sequential([keras.layers.Dense(1)])

def broken():
    return 1 / 0

def residuals(model):
    zero = keras.ops.zeros((1, 1))
    return {"low": model(zero), "high": model(zero) - 4}
"""


def train(folder, text, *overrides):
    write(folder, CODE, "code.py")
    return bookopt.train(
        write(folder, text), folder / "run", overrides, allow_code=True, verbose=False
    )


OWN = """
task: regression
data: {python: code.py:rows}
model: {python: code.py:line}
train: [{optimizer: adam, epochs: 2}, {optimizer: levenberg_marquardt, epochs: 50}]
"""


def test_own_data_and_model_with_adam_and_then_a_second_order_phase(tmp_path):
    run = train(tmp_path, OWN)
    assert run.status == "converged"
    assert run.metrics["val_rmse"] < 1e-12
    assert run.model(np.array([[2.0]])).numpy() == pytest.approx(106, abs=1e-12)
    assert bookopt.verify(run, allow_code=True).identical
    with pytest.raises(bookopt.InputError, match="--allow-code"):
        bookopt.verify(run)


def test_no_code_runs_unasked(tmp_path):
    write(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')", "code.py")
    with pytest.raises(bookopt.InputError, match=r"recipe.yaml:4: .*--allow-code"):
        bookopt.check(write(tmp_path, OWN))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.python=code.py", "file.py:function"),
        ("data.python={}/code.py:rwos", "Did you mean 'rows'"),
        ("data.python={}/absent.py:rows", "No such file"),
        ("data.python={}/code.py:broken", "code.py:13 raised ZeroDivisionError"),
        ("data.python={}/code.py:line", r"must return \(x, y\)"),
        ("model.python={}/code.py:rows", "must return a Keras model"),
        ("dtype=mixed_bfloat16", "float32 or float64"),
    ],
)
def test_faults(tmp_path, override, message):
    with pytest.raises(bookopt.InputError, match=message):
        train(tmp_path, OWN, override.format(tmp_path))


def test_weighted_residuals(tmp_path):
    text = """
    residuals: {python: code.py:residuals, inputs: 1, weights: {high: 3}}
    train: {optimizer: bfgs, epochs: 20}
    """
    assert train(tmp_path, text).metrics == pytest.approx(
        {"loss": 12, "loss_low": 9, "loss_high": 1}
    )
    with pytest.raises(bookopt.InputError, match="Did you mean 'high'"):
        train(tmp_path, text, "residuals.weights.hihg=1")


def test_poisson_learns_and_resumes_across_new_points(tmp_path):
    def run(out, epochs):
        overrides = ["train.0.epochs=5", f"train.1.epochs={epochs}", "train.1.resample_every=150"]
        return bookopt.train("poisson", tmp_path / out, overrides, allow_code=True, verbose=False)

    whole = run("whole", 400)
    assert whole.metrics["relative_l2_error"] < 1e-3
    run("parts", 200)
    parts = run("parts", 400)
    assert parts.result["weights_sha256"] == whole.result["weights_sha256"]
    assert history_of(parts) == history_of(whole)


def test_burgers_reference_solves_its_equation():
    exact = Code(layering.shipped()["burgers"].with_suffix(".py"), "exact", ())
    x, t, h = np.linspace(-1, 1, 401)[:, None], np.full((401, 1), 0.6), 1e-5
    u, left, right = exact(x, t), exact(x - h, t), exact(x + h, t)
    u_t = (exact(x, t + h) - exact(x, t - h)) / (2 * h)
    residual = u_t + u * (right - left) / (2 * h) - 0.01 / np.pi * (right - 2 * u + left) / h**2
    np.testing.assert_allclose(residual, 0, atol=1e-3)
    np.testing.assert_allclose(exact(x, 0 * t), -np.sin(np.pi * x), atol=1e-14)
    # Basdevant et al. (1986) give the steepest slope, at t = 1.6037 / pi, as 152.00516.
    assert exact(np.array([[-1e-7]]), 1.6037 / np.pi).item() / 1e-7 == pytest.approx(
        152.00516, abs=1e-4
    )


USES_NEIGHBOURS = """
from __future__ import annotations
import dataclasses, sys
import near_module
from near_package import part

path_while_running = list(sys.path)

@dataclasses.dataclass
class Pair:
    first: int

def values():
    import near_folder.late
    return near_module.VALUE, part.VALUE, near_folder.late.VALUE
"""


def code_with_neighbours(folder, value):
    write(folder, f"VALUE = {value}", "near_module.py")
    write(folder, "BASE = 10", "near_package/__init__.py")
    write(
        folder,
        "from . import BASE\nimport near_module\nVALUE = BASE * near_module.VALUE",
        "near_package/part.py",
    )
    write(folder, f"VALUE = -{value}", "near_folder/late.py")
    return Code(write(folder, USES_NEIGHBOURS, "main.py"), "values", ())


def test_a_file_runs_once_until_it_or_a_neighbour_changes(tmp_path):
    first = code_with_neighbours(tmp_path, 1)
    assert first() == (1, 10, -1)
    assert first.names()["Pair"] is code_with_neighbours(tmp_path, 1).names()["Pair"]
    assert code_with_neighbours(tmp_path, 2)() == (2, 20, -2)


def test_each_folder_has_its_own_neighbours_and_the_import_path_is_left_alone(tmp_path):
    codes = [code_with_neighbours(tmp_path / str(value), value) for value in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(Code.__call__, codes)) == [(v, 10 * v, -v) for v in range(4)]
    assert codes[0].names()["path_while_running"] == sys.path
    assert not [name for name in sys.modules if name.startswith("near_")]


def test_a_neighbour_that_failed_is_read_again(tmp_path):
    code = code_with_neighbours(tmp_path, "1 / 0")
    with pytest.raises(bookopt.InputError, match="main.py:4 raised ZeroDivisionError"):
        code()
    assert code_with_neighbours(tmp_path, 3)() == (3, 30, -3)
