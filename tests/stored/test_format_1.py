"""What users stored with the first release opens, predicts, exports and trains further."""

import importlib.util
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from recipe_helpers import history_of

import keras_bookopt as bookopt

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
RUNS = {
    "table": ("houses.csv", "train.epochs=6"),
    "arrays": ("blobs.npz", "train.1.epochs=6"),
    "residuals": ("points.npy", "train.1.epochs=6"),
}

# The files were made with other versions and maybe on another processor, and one has blanks.
pytestmark = pytest.mark.filterwarnings("ignore:.*(may not repeat|has a blank)")


@pytest.fixture
def stored(tmp_path):
    copy = Path(shutil.copytree(STORED, tmp_path / "stored"))
    for path in (*copy.glob("*/run.json"), *copy.glob("*/recipe.yaml")):
        text = path.read_text().replace("FIXTURES", copy.as_posix())
        # A resumed run wants its thread count again, which this process has already fixed.
        threads = bookopt.backend.devices.threads()
        path.write_text(text.replace('"threads": 2', f'"threads": {threads}'))
    return copy


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location("script", STORED / "sources" / "script.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", ["adam", "bfgs"])
def test_a_saved_model_predicts_and_trains_on_from_its_optimizer_state(name, script):
    model = keras.saving.load_model(STORED / f"{name}.keras")
    prediction = model.predict(script.X, verbose=0).ravel()
    np.testing.assert_allclose(prediction, EXPECTED[name]["prediction"], atol=1e-5)
    further = bookopt.fit(model, script.X, script.Y, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(further.history["loss"], EXPECTED[name]["further"], rtol=1e-3)


@pytest.mark.parametrize("name", ["fit", "minimize"])
def test_checkpoints_are_extended(name, stored, script):
    run = getattr(script, f"{name}_with_checkpoints")
    for length in (5, 6):  # The second call reads a checkpoint that this version wrote.
        losses = run(stored / f"{name}_checkpoints", length)
        assert losses[:3] == EXPECTED[name][:3]
        np.testing.assert_allclose(losses, EXPECTED[name][:length], rtol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_predicts_and_exports(name, stored):
    run = stored / f"{name}_finished"
    found = bookopt.predict(run, stored / "sources" / RUNS[name][0])["prediction"]
    np.testing.assert_allclose(found, EXPECTED[name]["prediction"], rtol=1e-5)
    assert bookopt.export(run).error <= 1e-5


@pytest.mark.parametrize("state", ["finished", "interrupted"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_extended(name, state, stored):
    folder = stored / f"{name}_{state}"
    logged = (folder / "checkpoints" / "phase-1" / "state-epochs.jsonl").read_text()
    recipe, longer = stored / "sources" / f"{name}.yaml", RUNS[name][1]
    run = bookopt.train(recipe, folder, [longer], allow_code=True, verbose=False)
    losses = [float(row["loss"]) for row in history_of(run)]
    assert losses[0] == json.loads(logged.splitlines()[0])[1]["loss"]
    np.testing.assert_allclose(losses, EXPECTED[name]["further"], rtol=1e-4)
    assert bookopt.export(run).error <= 1e-5


def test_a_run_is_extended_after_keras_has_added_an_argument(stored):
    folder, recipe = stored / "arrays_finished", stored / "sources" / "arrays.yaml"
    record = json.loads((folder / "run.json").read_text())
    del record["recipe"]["loss"]["sparse_categorical_crossentropy"]["axis"]
    (folder / "run.json").write_text(json.dumps(record))
    other = "loss={sparse_categorical_crossentropy: {axis: 1}}"
    with pytest.raises(bookopt.InputError, match="axis"):
        bookopt.train(recipe, folder, [other], verbose=False)
    run = bookopt.train(recipe, folder, [RUNS["arrays"][1]], verbose=False)
    losses = [float(row["loss"]) for row in history_of(run)]
    np.testing.assert_allclose(losses, EXPECTED["arrays"]["further"], rtol=1e-4)


def test_a_sweep_keeps_its_arms_and_its_winner_trains(stored):
    old = {path.name: path.read_bytes() for path in (stored / "sweep" / "arms").iterdir()}
    winner = bookopt.train(
        stored / "sweep" / "best.yaml", stored / "winner", ["threads=null"], verbose=False
    )
    assert winner.metrics["val_accuracy"] in [
        pytest.approx(json.loads(arm)["metrics"]["val_accuracy"]) for arm in old.values()
    ]
    wider = ["sweep.learning_rate=[0.01, 0.1, 0.3]"]
    sweep = bookopt.sweep(stored / "sources" / "sweep.yaml", stored / "sweep", wider, verbose=False)
    now = {path.name: path.read_bytes() for path in (stored / "sweep" / "arms").iterdir()}
    assert len(sweep.arms) == len(now) == 3
    assert old.items() <= now.items()
