"""`sweep`."""

import csv
from pathlib import Path

import numpy as np
import pytest
from recipe_helpers import IRIS, write
from table_helpers import RECIPE, houses, save

import keras_bookopt as bookopt
from keras_bookopt.backend.tensorflow import loop
from keras_bookopt.commands.preparing import prepared
from keras_bookopt.commands.sweeps import ranking
from keras_bookopt.recipe import grid
from keras_bookopt.recipe.loading import Recipe

GRID = """\
sweep:
  train.optimizer: [sgd, nadam]
  learning_rate: [1e-3, 3e-2, 1e30]
  seed: [0, 1]
"""


@pytest.fixture
def loops(monkeypatch):
    made, original = [], loop.DeviceLoop.__init__
    monkeypatch.setattr(loop.DeviceLoop, "__init__", lambda *a: made.append(a) or original(*a))
    return made


@pytest.mark.internals
def test_a_sweep_compiles_once_resumes_and_gives_the_winners_recipe(tmp_path, loops):
    save(tmp_path / "houses.csv", houses())
    recipe = write(tmp_path, RECIPE + GRID)

    def sweep(*overrides):
        return bookopt.sweep(recipe, tmp_path / "sweep", overrides, verbose=False)

    sweep("sweep.seed=[0]", "sweep.learning_rate=[1e-3]")
    for_two_arms = len(loops)
    with pytest.warns(RuntimeWarning, match="diverged"):
        result = sweep()
    assert len(loops) == 2 * for_two_arms
    assert [arm["status"] == "diverged" for arm in result.arms] == [False, False, True] * 4
    assert {(entry.learning_rate, entry.edge) for entry in result.ranking} == {(0.03, None)}
    scores = [arm["metrics"]["val_rmse"] for arm in result.ranking[0].arms]
    assert result.ranking[0].deviation == pytest.approx(np.std(scores, ddof=1))
    with (result.folder / "results.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 12

    loops.clear()
    again = sweep()
    assert again.arms == result.arms
    assert (result.arms_trained, again.arms_trained) == (10, 0)
    assert "Nothing was trained" in again.summary()
    assert not loops
    assert "the highest rate tried" in sweep("sweep.learning_rate=[1e-3, 3e-2]").summary()

    winner = bookopt.train(result.folder / "best.yaml", tmp_path / "best", verbose=False)
    assert winner.result["weights_sha256"] == result.best["weights_sha256"]
    assert winner.metrics["val_rmse"] == result.best["metrics"]["val_rmse"]
    # The last arm to use a compiled model gives what a run of its own does.
    overrides = ["seed=1", "train.optimizer={nadam: {learning_rate: 3e-2}}"]
    alone = bookopt.train(recipe, tmp_path / "alone", overrides, verbose=False)
    assert alone.result["weights_sha256"] == result.arms[-2]["weights_sha256"]


def test_phases_and_second_order_arms_are_exact_too(tmp_path):
    phases = "train: [{epochs: 2, batch_size: 60}, {optimizer: lbfgs, epochs: 3}]\n"
    recipe = write(tmp_path, IRIS.partition("train:")[0] + phases + "sweep: {seed: [0, 1]}")
    result = bookopt.sweep(recipe, tmp_path / "sweep", verbose=False)
    alone = bookopt.train(recipe, tmp_path / "alone", ["seed=1"], verbose=False)
    assert alone.result["weights_sha256"] == result.arms[1]["weights_sha256"]
    assert [epoch["step"] for epoch in result.arms[1]["epochs"]] == [2, 4, 5, 6, 7]


def test_arms_of_one_seed_share_their_weights_and_split():
    starts = []
    for arm in grid.arms(Recipe("chapter_dropout", ["sweep.seed=[3]"])):
        with prepared(arm.recipe) as job:
            starts.append([job.data.train.x, *job.model.get_weights()])
    assert all((a == b).all() for a, b in zip(*starts, strict=True))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("recipes/chapter_*.yaml")), ids=lambda p: p.stem
)
def test_the_chapters_recipes_are_sound(path):
    arms = grid.arms(Recipe(path, allow_code=True))
    assert len({tuple(arm.choices.values()) for arm in arms}) > 1
    with prepared(arms[-1].recipe) as job:
        assert job.validates


def test_a_rate_sets_where_a_schedule_starts():
    (arm,) = grid.arms(Recipe("digits", ["sweep.learning_rate=[0.5]"]))
    assert arm.recipe.phases[0].optimizer.build().learning_rate == 0.5


def test_one_divergence_outweighs_a_better_mean():
    def arm(rate, accuracy):
        metrics = {} if accuracy is None else {"val_accuracy": accuracy, "val_loss": 1}
        return {"choices": {}, "learning_rate": rate, "metrics": metrics}

    arms = [arm(1, 0.99), arm(1, None), arm(0.1, 0.9), arm(0.1, 0.8)]
    (entry,) = ranking.rank_settings(arms, "val_accuracy")
    assert (entry.learning_rate, entry.edge, entry.mean) == (0.1, "lowest", pytest.approx(0.85))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no `sweep`"),
        ("sweep: {seed: 3}", "yaml:9: `sweep` gives each key a list"),
        ("sweep:\n  train.optimizer:\n    - adam\n    - adom", "yaml:12: unknown optimizer"),
        ("sweep: {train.epoch: [1, 2]}", "Did you mean 'epochs'"),
        ("sweep: {seed: [1, 1]}", "a value twice"),
        ("sweep: {data.validation: [0]}", "chooses on validation"),
        (
            f"sweep: {{seed: {list(range(99))}, train.epochs: {list(range(1, 99))}}}",
            "at most 5,000",
        ),
    ],
    ids=range(7),
)
def test_a_bad_grid_is_refused(tmp_path, text, message):
    with pytest.raises(bookopt.InputError, match=message):
        bookopt.sweep(write(tmp_path, IRIS + text), tmp_path / "sweep", verbose=False)
