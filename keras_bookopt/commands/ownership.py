"""Tells whether a file in a run's or a sweep's folder is still as we wrote it.

The folder's record, `run.json` or `sweep.json`, lists the hashes that each such file may have.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from ..support import files
from ..support.errors import InputError
from . import folder

KEY = "files_sha256"


def recorded(record_path: Path) -> dict[str, list[str]]:
    """Returns the hashes by file name. A folder from version 0.1.0 has none."""
    return (folder.read_json(record_path, {}) or {}).get(KEY, {})


def is_unchanged(path: Path, record_path: Path) -> bool | None:
    """Returns None if the record does not say, so that the file's contents must decide."""
    hashes = recorded(record_path).get(path.name)
    return None if hashes is None else _sha256(path) in hashes


def edited_error(path: Path) -> InputError:
    return InputError(
        f"{path} is not as it was written, so it may hold your changes. Move it or delete it, and "
        "run the same again."
    )


@contextlib.contextmanager
def replacing(path: Path, record_path: Path) -> Iterator[Path]:
    """Works like `files.replacing`, and records the new file as ours."""
    with files.replacing(path) as draft:
        yield draft
        new = [_sha256(draft)]
        # A kill may leave either the old file or the new one, so for now both are ours.
        old = [_sha256(path)] if path.exists() else []
        _record(record_path, path.name, old + new)
    _record(record_path, path.name, new)


def _record(record_path: Path, name: str, hashes: list[str]) -> None:
    record = folder.read_json(record_path, {}) or {}
    folder.write_json(record_path, record | {KEY: record.get(KEY, {}) | {name: hashes}})


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
