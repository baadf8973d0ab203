"""Run folders that are interrupted, extended and verified."""

import json
import random
import signal

import killing
import numpy as np
import pytest
from recipe_helpers import history_of, write
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import keras_bookopt as bookopt

NOISY = "model=[dense: 8, batch_norm, relu, dropout: {keep_prob: 0.8}]"


def train(folder, *overrides, out="run", verbose=False):
    return bookopt.train(write(folder), folder / out, [NOISY, *overrides], verbose=verbose)


@pytest.mark.parametrize("name", killing.RECIPES)
def test_killed_runs_end_as_the_unbroken_one(tmp_path, name):
    moments = list(killing.survive(killing.RECIPES[name], 2, tmp_path, random.Random(0)))
    assert sum(map(len, moments)) == 2


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_a_signal_saves_and_exits_and_a_second_process_is_refused(tmp_path, number, status):
    out, overrides = tmp_path / "run", ["train.epochs=1000000", "checkpoint_every=1000"]
    process = killing.start(write(tmp_path), out, *overrides)
    try:
        killing.wait_for(process, (out / "history.csv").exists)
        with pytest.raises(bookopt.InputError, match="Another run"):
            bookopt.train(write(tmp_path), out, overrides)
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output
    assert len(list(out.glob("checkpoints/phase-1/state-*.npz"))) == 1


@pytest.mark.parametrize("stopping", ["null", "{patience: 99}", "{patience: 99, then: continue}"])
def test_20_and_20_more_equal_40(tmp_path, stopping):
    common = ["train.optimizer.adam.use_ema=true", f"train.early_stopping={stopping}"]
    whole = train(tmp_path, *common, "train.epochs=40", out="whole")
    train(tmp_path, *common, "train.epochs=20", "checkpoint_every=0", verbose=True)
    extended = train(tmp_path, *common, "train.epochs=40")
    assert extended.result | {"seconds": 0} == whole.result | {"seconds": 0}
    assert history_of(extended) == history_of(whole)
    assert ("val_accuracy" in whole.metrics) == ("then" not in stopping)
    with pytest.raises(bookopt.InputError, match="`train.0.epochs` is 40, not 30"):
        train(tmp_path, *common, "train.epochs=30")


def test_test_rows_influence_nothing(tmp_path):
    rng, hashes = np.random.default_rng(0), set()
    x = rng.normal(size=(60, 2))
    for i in range(2):
        np.savez(
            tmp_path / "a.npz",
            x=x,
            y=x[:, 0] > 0,
            x_test=rng.normal(9, 9, (9, 2)),
            y_test=rng.random(9) > 0.5,
        )
        run = train(
            tmp_path,
            f"data.arrays={tmp_path}/a.npz",
            "train.early_stopping={then: restart}",
            out=str(i),
        )
        hashes.add(run.result["weights_sha256"])
    assert len(hashes) == 1


def test_verify_confirms_or_says_what_differs(tmp_path):
    x = np.arange(40.0)
    np.savez(tmp_path / "a.npz", x=x, y=x > 9)
    run = train(tmp_path, f"data.arrays={tmp_path}/a.npz", "train.epochs=3")
    assert bookopt.verify(run.folder).summary().startswith("Confirmed")

    history = run.folder / "history.csv"
    history.write_text(history.read_text().replace(history_of(run)[1]["loss"], "9.0"))
    result = run.result | {"versions": run.result["versions"] | {"keras": "3.0"}}
    result["hardware"] = result["hardware"] | {"machine": "abacus"}
    (run.folder / "result.json").write_text(json.dumps(result))
    verdict = bookopt.verify(run)
    assert not verdict.identical
    for text in ("epoch 2 is the first", "keras was 3.0", "machine was abacus"):
        assert text in verdict.summary()

    np.savez(tmp_path / "a.npz", x=x**2, y=x > 9)
    (run.folder / "model.keras").write_bytes(b"")
    assert [d.split(":")[0] for d in bookopt.verify(run).differences[:3]] == [
        "data",
        "model.keras",
        "weights",
    ]


def test_the_recorded_thread_count_is_used_again(tmp_path):
    recipe, out = write(tmp_path), tmp_path / "run"
    killing.finish(killing.start(recipe, out, "threads=3"), out)
    killing.finish(killing.start(recipe, out, "train.epochs=3"), out)
    assert json.loads((out / "result.json").read_text())["threads"] == 3


def test_a_newer_format_is_refused(tmp_path):
    record = train(tmp_path).folder / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(bookopt.InputError, match="newer"):
        train(tmp_path)


def test_tensorboard_gets_each_epoch_once(tmp_path):
    notes = train(tmp_path, "tensorboard=true").folder / "tensorboard" / "notes.txt"
    notes.write_text("mine")
    run = train(tmp_path, "tensorboard=true", "train.epochs=4")
    assert notes.read_text() == "mine"
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Tensors("val_loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    logged = [event.tensor_proto.float_val[0] for event in events]
    assert logged == pytest.approx([float(row["val_loss"]) for row in history_of(run)])


def test_a_lost_model_is_made_again_from_the_checkpoint(tmp_path):
    run = train(tmp_path)
    (run.folder / "model.keras").unlink()
    assert train(tmp_path).result["weights_sha256"] == run.result["weights_sha256"]
    assert (run.folder / "model.keras").exists()
