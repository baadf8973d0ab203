"""Writing that a crash, a full disk or a second process can't spoil."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from .errors import InputError, WorkerError, WriteError


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (WriteError, WorkerError):
        raise
    except OSError as error:
        raise WriteError(
            f"Can't write {path}: {error.strerror or error}. What was saved before is intact. "
            "Make room or mend the permissions, and run the same again to resume."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` only once the file is whole and on the disk."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        with reporting(path):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other runs out, at most until this process ends."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is using {folder}. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
