"""The `bookopt` command, in processes of its own."""

import json

import keras
import numpy as np
from helpers import python
from recipe_helpers import IRIS, write


def bookopt(*arguments, cwd):
    return python("-m", "bookopt_cli", *arguments, cwd=cwd)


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
    model = keras.saving.load_model(tmp_path / "run" / "model.keras")
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_schema_prints_json(tmp_path):
    result = bookopt("schema", cwd=tmp_path)
    assert result.stderr == ""
    assert "train" in json.loads(result.stdout)["properties"]
