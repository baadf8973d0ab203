"""A user's files are never lost, and a damaged or unwritable run gets one true sentence."""

import json
import os
import shutil
import signal
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from recipe_helpers import write

import keras_bookopt as bookopt
from keras_bookopt.commands import data_job, ownership
from keras_bookopt.commands.folder import Run
from keras_bookopt.support import files
from keras_bookopt.support.words import printable

ROW = [[5, 3, 1, 1]]


def train(folder, *overrides, verbose=False):
    return bookopt.train(write(folder.parent), folder, overrides, verbose=verbose)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("original") / "run").folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_a_whole_export_of_ours_is_replaced(run, tmp_path, capsys):
    (tmp_path / "site" / "assets").mkdir(parents=True)
    (tmp_path / "site" / "assets" / "logo.txt").write_text("mine")
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]).export(
        tmp_path / "theirs", verbose=False
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        bookopt.export(run, tmp_path / "served")
        bookopt.export(run, tmp_path / "served")
    assert capsys.readouterr().out == ""
    (tmp_path / "served" / "variables" / "notes.txt").write_text("mine")
    (run / "exported.keras").write_text("mine")
    before = contents(tmp_path)
    for out in (tmp_path / "site", tmp_path / "theirs", tmp_path / "served", None):
        with pytest.raises(bookopt.InputError, match="is there already"):
            bookopt.export(run, out)
    assert contents(tmp_path) == before


def test_extending_removes_our_outdated_files_and_no_others(run, capsys):
    exported, page = bookopt.export(run).path, run / "diagnosis.html"
    bookopt.diagnose(run, out=page)
    assert train(run, verbose=True).was_already_finished
    assert capsys.readouterr().out.startswith("Nothing was trained")
    assert exported.exists()
    assert not train(run, "train.epochs=3").was_already_finished
    assert not exported.exists()
    assert not page.exists()
    for path in (exported, page):
        path.write_text("mine")
    train(run, "train.epochs=4")
    assert exported.read_text() == page.read_text() == "mine"


@pytest.mark.parametrize("text", ["mine", '{"format": 1}', "[]"])
@pytest.mark.parametrize("name", ["run.json", "sweep.json", ".lock"])
def test_a_foreign_file_with_one_of_our_names_is_left_alone(tmp_path, name, text):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(text)
    command = bookopt.train if name == "run.json" else bookopt.sweep
    with pytest.raises(bookopt.InputError, match="another folder"):
        command(write(tmp_path), tmp_path / "out", ["sweep.seed=[0]"], verbose=False)
    assert contents(tmp_path / "out") == {tmp_path / "out" / name: text.encode()}


def test_an_edited_winner_is_not_replaced(tmp_path):
    def sweep():
        return bookopt.sweep(write(tmp_path), tmp_path / "out", ["sweep.seed=[0]"], verbose=False)

    best = sweep().folder / "best.yaml"
    assert "1 arm are" in sweep().summary()
    for edited in (best.read_text().replace("epochs: 2", "epochs: 90"), best.read_text() + "# Hm"):
        best.write_text(edited)
        with pytest.raises(bookopt.InputError, match="may hold your changes"):
            sweep()
        assert best.read_text() == edited


def forget_hashes(record_path):
    """Makes a record like those of version 0.1.0."""
    record = json.loads(record_path.read_text())
    del record[ownership.KEY]
    record_path.write_text(json.dumps(record))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return path.read_text()


def test_notes_in_a_sweeps_table_are_not_replaced(tmp_path):
    def sweep():
        return bookopt.sweep(write(tmp_path), tmp_path / "out", ["sweep.seed=[0]"], verbose=False)

    table = sweep().folder / "results.csv"
    written = table.read_text()
    for edited in (written.replace("max_steps", "good"), written + "my notes\n"):
        table.write_text(edited)
        with pytest.raises(bookopt.InputError, match="results.csv .* may hold your changes"):
            sweep()
        assert table.read_text() == edited
    forget_hashes(tmp_path / "out" / "sweep.json")
    with pytest.raises(bookopt.InputError, match="may hold your changes"):
        sweep()
    table.unlink()
    assert sweep().arms_trained == 0
    assert table.read_text() == written


def test_notes_in_the_history_are_not_replaced(run):
    text = edit(run / "history.csv", "\n", ",my notes\n")
    with pytest.raises(bookopt.InputError, match="history.csv .* may hold your changes"):
        train(run, "train.epochs=3")
    assert (run / "history.csv").read_text() == text


def test_a_recipe_that_is_trained_in_place_keeps_its_text(run):
    text = edit(run / "recipe.yaml", "epochs: 2", "epochs: 3  # My notes")
    for overrides, epochs in (([], 3), (["train.epochs=4"], 4)):
        extended = bookopt.train(run / "recipe.yaml", run, overrides, verbose=False)
        assert extended.result["epochs"] == epochs
    assert (run / "recipe.yaml").read_text() == text
    assert bookopt.verify(run).identical


def test_an_edited_recipe_is_kept_and_is_not_taken_for_the_runs(run):
    text = edit(run / "recipe.yaml", "learning_rate: 0.001", "learning_rate: 0.5")
    with pytest.warns(UserWarning, match="recipe.yaml may hold your changes"):
        train(run, "train.epochs=3")
    assert (run / "recipe.yaml").read_text() == text
    for command in (bookopt.verify, bookopt.diagnose):
        with pytest.raises(bookopt.InputError, match="learning_rate` is 0.5, but the run had"):
            command(run)
    (run / "recipe.yaml").unlink()
    train(run, "train.epochs=3")
    forget_hashes(run / "run.json")
    train(run, "train.epochs=4")
    assert "epochs: 4" in (run / "recipe.yaml").read_text()


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_users_model_is_neither_replaced_nor_taken_for_the_runs(run, has_hashes):
    if not has_hashes:
        forget_hashes(run / "run.json")
    expected, model = bookopt.predict(run, ROW)["probability_0"], train(run).model
    model.trainable_weights[0].assign(model.trainable_weights[0] * 1.5)
    model.save(run / "model.keras")
    before = contents(run)
    for command in (
        lambda: train(run),
        lambda: train(run, "train.epochs=3"),
        lambda: bookopt.predict(run, ROW),
        lambda: bookopt.export(run),
        lambda: bookopt.diagnose(run),
    ):
        with pytest.raises(bookopt.InputError, match="not the model that this run saved"):
            command()
    assert contents(run) == before
    (run / "model.keras").rename(run / "mine.keras")
    assert bookopt.predict(train(run), ROW)["probability_0"] == expected


@pytest.mark.parametrize("name", ["model.keras", "recipe.yaml"])
@pytest.mark.parametrize("was_replaced", [False, True])
def test_a_kill_while_saving_leaves_only_files_of_ours(run, monkeypatch, name, was_replaced):
    replace = os.replace

    def replace_and_die(draft, path):
        if was_replaced or Path(path).name != name:
            replace(draft, path)
        if Path(path).name == name:
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_die)
        with pytest.raises(SystemExit):
            train(run, "train.epochs=3")
    assert not (run / "result.json").exists()
    assert train(run, "train.epochs=4").result["epochs"] == 4
    assert "epochs: 4" in (run / "recipe.yaml").read_text()


def test_only_our_own_drafts_are_cleared(tmp_path):
    (tmp_path / ".draft-a.csv").write_text("mine")
    with files.replacing(tmp_path / "a.csv") as draft:
        draft.write_text("ours")
    draft.write_text("left by a kill")
    with files.locked(tmp_path):
        assert not draft.exists()
    assert (tmp_path / ".draft-a.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["run.json", "result.json", "inputs.json"])
def test_any_missing_key_is_harmless_or_named(run, name):
    whole = json.loads((run / name).read_text())
    refusals = []
    for key in whole:
        (run / name).write_text(json.dumps({k: v for k, v in whole.items() if k != key}))
        try:
            bookopt.predict(run, ROW) if name == "inputs.json" else train(run).summary()
        except bookopt.InputError as error:
            refusals.append(str(error))
    assert len(refusals) >= 3
    assert all(f"{name} is damaged" in refusal for refusal in refusals)


def test_a_truncated_model_is_called_damaged_and_is_written_again(run):
    expected = bookopt.predict(run, ROW)["probability_0"]
    os.truncate(run / "model.keras", 1000)
    with pytest.raises(bookopt.InputError, match="model.keras is damaged"):
        bookopt.predict(run, ROW)
    assert "Nothing" not in train(run).message
    assert bookopt.predict(run, ROW)["probability_0"] == expected


@pytest.mark.parametrize("name", ["served", "m.keras", "p.csv", "p.parquet"])
def test_a_full_disk_is_a_write_error(run, tmp_path, name):
    resource = pytest.importorskip("resource")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    rows = np.random.default_rng(0).uniform(2, 2.5, (9000, 4)) + np.array([3, 0, 0, 0])
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(bookopt.WriteError, match=f"Can't write .*{name}: .*too large"):  # noqa: PT012
            if name.startswith("p."):
                bookopt.predict(run, rows, tmp_path / name)
            else:
                bookopt.export(run, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == before


def test_a_tensorboard_folder_that_cannot_be_made_is_a_write_error(run):
    (run / "tensorboard").write_text("mine")
    with pytest.raises(bookopt.WriteError, match="Can't write .*tensorboard"):
        train(run, "tensorboard=true", "train.epochs=3")


def test_a_batch_too_large_for_memory_names_its_key(tmp_path, monkeypatch):
    monkeypatch.setattr(data_job, "fit", lambda *_, **__: np.ones((2**28, 2**28)))
    with pytest.raises(bookopt.InputError, match="`batch_size: 32` needs more memory"):
        train(tmp_path / "run")


def test_escape_codes_are_spelled_out(run):
    assert printable("名\x1b[2J\x9b\r\n") == "名\\x1b[2J\\x9b\\r\n"
    result = train(run).result | {"metrics": {"\x1b[31mred": 1.0}}
    assert "\\x1b[31mred 1" in Run(run, result).summary()
