"""Damaged runs and pages that can't be written get one true sentence, and nothing is lost."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import network, regression
from recipe_helpers import write

import keras_bookopt as bookopt
from keras_bookopt.commands.outputs import default_diagnosis


@pytest.fixture(scope="module")
def report():
    return bookopt.diagnose(network("adam"), *regression())


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnosed")
    return bookopt.train(write(folder), folder / "run", verbose=False).folder


@pytest.fixture
def run(finished_run, tmp_path):
    return Path(shutil.copytree(finished_run, tmp_path / "run"))


def test_a_foreign_page_is_replaced_only_if_it_was_named(report, run):
    page, mine = run / "diagnosis.html", b"<!DOCTYPE html>\n<title>Diagnosis</title>\xff"
    page.write_bytes(mine)
    with pytest.raises(bookopt.InputError, match="is no diagnosis"):
        default_diagnosis(run)
    assert page.read_bytes() == mine
    report.save(page)
    assert default_diagnosis(run) == page


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_named(report, tmp_path, monkeypatch, code):
    def refuse(*arguments, **named):
        raise OSError(code, os.strerror(code))

    page = tmp_path / "page.html"
    page.write_text("earlier")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", refuse)
        if code == errno.EROFS:
            patch.setattr(Path, "unlink", refuse)
        with pytest.raises(bookopt.WriteError, match=f"page.html: {os.strerror(code)}"):
            report.save(page)
    assert page.read_text() == "earlier"


@pytest.mark.parametrize("damage", ["truncated", "empty", "one byte changed"])
def test_a_damaged_model_is_called_damaged(run, damage):
    content = bytearray((run / "model.keras").read_bytes())
    middle = len(content) // 2
    content[middle] ^= 0xFF
    ends = {"truncated": middle, "empty": 0, "one byte changed": None}
    (run / "model.keras").write_bytes(content[: ends[damage]])
    with pytest.raises(bookopt.InputError, match="model.keras is damaged"):
        bookopt.diagnose(run)


@pytest.mark.parametrize("key", ["status", "data_sha256", "phases"])
def test_a_missing_result_is_named(run, key):
    result = json.loads((run / "result.json").read_text())
    del result[key]
    (run / "result.json").write_text(json.dumps(result))
    with pytest.raises(bookopt.InputError, match=f"result.json.*{key}"):
        bookopt.diagnose(run)


@pytest.mark.parametrize("name", ["model.keras", "recipe.yaml", "result.json"])
def test_a_missing_file_is_named(run, name):
    (run / name).unlink()
    with pytest.raises(bookopt.InputError, match=name):
        bookopt.diagnose(run)


def test_overrides_that_change_the_model_do_not_blame_the_file(run):
    with pytest.raises(bookopt.InputError, match="does not fit the recipe"):
        bookopt.diagnose(run, overrides=["model=[dense: 3]"])
