"""The `bookopt` command, in processes of its own."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import python
from recipe_helpers import IRIS, write


def bookopt(*arguments, cwd):
    result = python("-m", "bookopt_cli", *arguments, cwd=cwd)
    if tf.__version__.startswith("2.20"):  # No setting turns off its note on the first compilation.
        result.stderr = re.sub(r"(.*InitializeLog.*\n)?.*using XLA!.*\n", "", result.stderr)
    return result


def test_help_imports_no_framework(tmp_path):
    result = python("-X", "importtime", "-m", "bookopt_cli", "--help", cwd=tmp_path)
    assert "train" in result.stdout
    assert "numpy" not in result.stderr
    assert "tensorflow" not in result.stderr


def test_a_shipped_recipe_trains_by_name_and_quietly(tmp_path):
    result = bookopt("train", "digits", "train.epochs=1", "threads=1", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "val_accuracy" in result.stdout
    folder = tmp_path / "runs" / "digits,threads=1"
    assert json.loads((folder / "result.json").read_text())["threads"] == 1


def test_a_bad_recipe_gets_one_line_and_status_2(tmp_path):
    write(tmp_path, IRIS.replace("adam", "adma"))
    result = bookopt("check", "recipe.yaml", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr == "Error: recipe.yaml:7: unknown optimizer 'adma'. Did you mean 'adam'?\n"


def test_divergence_gets_status_1_and_a_finite_model(tmp_path):
    changes = ["task=regression", "train.optimizer.sgd.learning_rate=1e9", "model=[dense: 4]"]
    result = bookopt("train", write(tmp_path), *changes, "--out", "run", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, "")
    assert "diverged" in result.stdout
    assert "nan" not in result.stdout
    model = keras.saving.load_model(tmp_path / "run" / "model.keras")
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_escape_codes_stay_text_and_a_page_of_the_users_is_kept(tmp_path):
    write(tmp_path, IRIS + '"\\e[2Jkey": 1')
    result = bookopt("check", "recipe.yaml", cwd=tmp_path)
    assert "\x1b" not in result.stderr
    assert "x1b[2" in result.stderr
    (tmp_path / "diagnosis.html").write_text("mine")
    result = bookopt("diagnose", "digits", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "diagnosis.html").read_text()) == (2, "mine")


def test_on_jax_a_recipe_for_tensorflow_gets_one_line_and_no_log(tmp_path):
    pytest.importorskip("jax")
    arguments = ["-m", "bookopt_cli", "train", "poisson", "--allow-code"]
    result = python(*arguments, cwd=tmp_path, KERAS_BACKEND="jax")
    (line,) = result.stderr.splitlines()
    assert "KERAS_BACKEND=tensorflow" in line


def test_schema_prints_json(tmp_path):
    result = bookopt("schema", cwd=tmp_path)
    assert result.stderr == ""
    assert "train" in json.loads(result.stdout)["properties"]
