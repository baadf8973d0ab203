"""Writes files so that a crash, a full disk or a second process can't spoil them."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from .errors import InputError, WorkerError, WriteError

_LOCK_NAME = ".lock"
_DRAFT_PATTERN = f".draft-{'[0-9a-f]' * 16}*"


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turns the system's errors into a `WriteError` that names `path`."""
    try:
        yield
    except (WriteError, WorkerError):
        raise
    except OSError as error:
        raise WriteError(
            f"Can't write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or change the permissions, and try again."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` once the file is whole and on the disk."""
    draft = path.with_name(f".draft-{secrets.token_hex(8)}{path.suffix}")
    try:
        with reporting(path):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(draft, path)
    finally:
        # It is gone after a success, and a read-only disk refuses even the attempt.
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other runs out, at most until this process ends.

    It also removes the drafts that a killed process has left there.
    """
    path = folder / _LOCK_NAME
    lock = filelock.FileLock(path)
    try:
        # Our lock file is empty, and taking the lock would empty any other.
        if path.is_file() and path.stat().st_size:
            raise InputError(f"{path} belongs to another program. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another run is using {folder}. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}.") from None
    try:
        with reporting(folder):
            for draft in folder.glob(_DRAFT_PATTERN):
                draft.unlink()
        yield
    finally:
        lock.release()
