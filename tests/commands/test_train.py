"""From a recipe to a run folder."""

import json

import numpy as np
import pytest
from recipe_helpers import history_of, job_of, write
from sklearn import datasets
from sklearn.datasets import load_diabetes, load_digits
from sklearn.metrics import f1_score, jaccard_score

import keras_bookopt as bookopt


def train(folder, *overrides, out="run"):
    return bookopt.train(write(folder), folder / out, overrides, verbose=False)


def test_the_digits_recipe(tmp_path):
    run = bookopt.train("digits", tmp_path, verbose=False)
    assert run.metrics["val_accuracy"] > 0.97
    assert json.loads((tmp_path / "result.json").read_text()) == run.result
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [row["epoch"] for row in history_of(run)] == [str(n) for n in range(1, 61)]
    x, y = load_digits(return_X_y=True)
    overall = (run.metrics["train_accuracy"] * 1438 + run.metrics["val_accuracy"] * 359) / 1797
    assert np.mean(np.argmax(run.model(x), axis=1) == y) == pytest.approx(overall)


def test_the_stored_recipe_repeats_the_run(tmp_path):
    model = "[reshape: [2, 2], gru: 3, batch_norm, tanh, dropout: {keep_prob: 0.5}]"
    run = train(
        tmp_path,
        f"model={model}",
        "train.early_stopping=true",
        "metrics=sparse_top_k_categorical_accuracy",
    )
    again = bookopt.train(run.folder / "recipe.yaml", tmp_path / "again", verbose=False)
    assert again.result["weights_sha256"] == run.result["weights_sha256"]
    assert (again.folder / "recipe.yaml").read_text() == (run.folder / "recipe.yaml").read_text()
    assert history_of(again) == history_of(run)


@pytest.mark.parametrize("dtype", ["float32", "float64", "mixed_bfloat16", "mixed_float16"])
def test_regression_is_in_the_targets_units(tmp_path, dtype):
    overrides = ["task=regression", "data={dataset: diabetes, validation: 0}", f"dtype={dtype}"]
    run = train(tmp_path, *overrides, "train={optimizer: momentum, epochs: 20}")
    x, y = load_diabetes(return_X_y=True)
    errors = np.array(run.model(x))[:, 0] - y
    assert run.model.weights[0].dtype == ("float64" if dtype == "float64" else "float32")
    assert run.metrics["train_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert run.metrics["train_loss"] == pytest.approx(np.mean(errors**2) / y.var(), rel=2e-3)
    assert run.metrics["train_rmse"] < 56  # A linear fit gives 53.5, and the mean 77.


def test_an_unfrozen_layer_learns_and_frozen_ones_never_move(tmp_path):
    model = "model=[dense: {units: 4, trainable: false}, dense: {units: 4, name: middle}]"
    start = job_of(tmp_path, model).model
    first = "{epochs: 2, freeze: middle, optimizer: {adam: {weight_decay: 0.1}}}"

    def moved(run):
        pairs = {
            n: (start.get_layer(n), run.model.get_layer(n)) for n in ("dense_1", "middle", "output")
        }
        return [n for n, (a, b) in pairs.items() if not np.array_equal(a.kernel, b.kernel)]

    assert moved(train(tmp_path, model, f"train={first}", out="one")) == ["output"]
    run = train(tmp_path, model, f"train=[{first}, {{epochs: 1, batch_size: full}}]", out="two")
    assert moved(run) == ["middle", "output"]
    assert [(row["epoch"], row["phase"]) for row in history_of(run)] == [
        ("1", "1"),
        ("2", "1"),
        ("3", "2"),
    ]


def test_a_run_is_never_overwritten(tmp_path):
    x = np.arange(20.0)
    np.savez(tmp_path / "a.npz", x=x, y=x > 9)
    source = f"data.arrays={tmp_path}/a.npz"
    run = train(tmp_path, source)
    saved = (run.folder / "model.keras").read_bytes()
    assert train(tmp_path, source).result == run.result
    with pytest.raises(bookopt.InputError, match="--out"):
        train(tmp_path, source, "seed=1")
    with pytest.raises(bookopt.InputError, match="--out"):
        train(tmp_path, source, out=".")
    np.savez(tmp_path / "a.npz", x=-x, y=x > 9)
    with pytest.raises(bookopt.InputError, match="other data"):
        train(tmp_path, source)
    assert (run.folder / "model.keras").read_bytes() == saved


def test_metrics_agree_with_scikit_learn(tmp_path):
    for name, metric, reference in [
        ("breast_cancer", "f1_score: {average: macro}", f1_score),
        ("iris", "mean_iou: {num_classes: 3}", jaccard_score),
    ]:
        run = train(
            tmp_path, f"data={{dataset: {name}, validation: 0}}", f"metrics=[{metric}]", out=name
        )
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        expected = reference(y, np.argmax(run.model(x), axis=1), average="macro")
        assert run.metrics[f"train_{metric.split(':')[0]}"] == pytest.approx(expected, abs=1e-5)
