"""Tells what `export` and `diagnose` have written from a user's files of the same names."""

import json
import re
import zipfile
import zlib
from pathlib import Path

from ..support import files
from ..support.errors import InputError

EXPORT_NAME = "exported.keras"
DIAGNOSIS_NAME = "diagnosis.html"

EXPORTED_MODEL_NAME = "exported"
"""The `name` of every model that `export` writes."""

_SAVED_MODEL_ENTRY = re.compile(
    r"saved_model\.pb|fingerprint\.pb|assets|variables(/variables\.(index|data-\d+-of-\d+))?"
)


def is_keras_export(path: Path) -> bool:
    """An export that the user has compiled, to train it further, counts as theirs."""
    try:
        with zipfile.ZipFile(path) as archive:
            model = json.loads(archive.read("config.json"))
        return model["config"]["name"] == EXPORTED_MODEL_NAME and not model.get("compile_config")
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error):
        return False


def is_saved_model_export(folder: Path) -> bool:
    """Returns whether the folder holds a SavedModel from `export`, and nothing else."""
    try:
        graph = (folder / "saved_model.pb").read_bytes()
    except OSError:
        return False
    # The names of the graph's operations start with the model's name.
    is_ours = re.search(rf"{EXPORTED_MODEL_NAME}(_\d+)?/".encode(), graph) is not None
    return is_ours and all(
        _SAVED_MODEL_ENTRY.fullmatch(path.relative_to(folder).as_posix()) and not path.is_symlink()
        for path in folder.rglob("*")
    )


def is_diagnosis(path: Path) -> bool:
    try:
        page = path.read_bytes()
    except OSError:
        return False
    return b"<title>Diagnosis</title>" in page[:200] and page.rstrip().endswith(b"</html>")


def default_export(run_folder: Path) -> Path:
    """Returns where an export goes if the user names no file."""
    path = run_folder / EXPORT_NAME
    if path.exists() and not is_keras_export(path):
        raise InputError(f"{path} is there already, and is no export. Name the output with -o.")
    return path


def default_diagnosis(subject: Path) -> Path:
    """Returns where the page of a recipe or a run goes if the user names no file."""
    path = subject / DIAGNOSIS_NAME if (subject / "run.json").exists() else Path(DIAGNOSIS_NAME)
    if path.exists() and not is_diagnosis(path):
        raise InputError(f"{path} is there already, and is no diagnosis. Name the page with -o.")
    return path


def remove_outdated(run_folder: Path) -> list[Path]:
    """Deletes the export and the diagnosis of a model that is about to be replaced."""
    removed = []
    for name, is_ours in ((EXPORT_NAME, is_keras_export), (DIAGNOSIS_NAME, is_diagnosis)):
        path = run_folder / name
        if is_ours(path) and not path.is_symlink():
            with files.reporting(path):
                path.unlink()
            removed.append(path)
    return removed
