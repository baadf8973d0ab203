"""A folder of checkpoints: atomic, few, checked when read, and free of pickles.

`state-N.npz` holds arrays and a JSON header. `state-epochs.jsonl` holds each epoch's logs and
only grows, so that a checkpoint costs the same however long the run; the header says how
many of its bytes belong to the checkpoint.
"""

import contextlib
import json
import os
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...support import files
from ...support.errors import InputError
from .migration import from_format_1

FORMAT = 2
_KEPT = 2


class Checkpoint(NamedTuple):
    """A saved state, with the number and the logs of each epoch that led to it."""

    state: Any
    epochs: list[Any]


class Store:
    """Reads and writes a folder's checkpoints. A state is any nest of JSON values and arrays."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._log = folder, folder / "state-epochs.jsonl"
        self._log_bytes = self._log_crc = 0
        self._intact: list[Path] = []

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"state-{'[0-9]' * 9}.npz"))

    def load(self) -> Checkpoint | None:
        """Returns the newest checkpoint that is intact, or None if the folder has none at all."""
        found = self._files()
        for path in reversed(found):
            try:
                return self._read(path)
            except InputError:
                raise
            except (
                OSError,
                EOFError,
                KeyError,
                ValueError,
                RuntimeError,
                zipfile.BadZipFile,
            ) as error:
                warnings.warn(f"{path} is damaged ({error}), and is skipped.", stacklevel=2)
        if found:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. To start again, remove that folder."
            )
        return None

    def _read(self, path: Path) -> Checkpoint:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        with np.load(path, allow_pickle=False) as archive:
            header = json.loads(
                archive["header"].tobytes(),
                object_hook=lambda d: archive[d["$array"]] if "$array" in d else d,
            )
        if header["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer keras_bookopt. Upgrade to read it.")
        with self._log.open("rb") as file:
            text = file.read(header["log_bytes"])
        if zlib.crc32(text) != header["log_crc"]:
            raise ValueError(f"{self._log.name} does not match it")
        self._log_bytes, self._log_crc, self._intact = len(text), header["log_crc"], [path]
        state = from_format_1(header["state"]) if header["format"] == 1 else header["state"]
        return Checkpoint(state, [json.loads(line) for line in text.splitlines()])

    def save(self, state: Any, new_epochs: Sequence[Any]) -> None:
        """Adds a checkpoint, and only then removes the old ones."""
        text = "".join(
            json.dumps(e, default=lambda a: a.tolist()) + "\n" for e in new_epochs
        ).encode()
        with files.reporting(self._log), self._log.open("ab") as file:
            file.truncate(self._log_bytes)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        log_bytes, log_crc = self._log_bytes + len(text), zlib.crc32(text, self._log_crc)
        arrays: dict[str, Any] = {}

        def set_aside(array: Any) -> dict[str, str]:
            arrays[name := str(len(arrays))] = np.asarray(array)
            return {"$array": name}

        header = {"format": FORMAT, "log_bytes": log_bytes, "log_crc": log_crc, "state": state}
        arrays["header"] = np.frombuffer(json.dumps(header, default=set_aside).encode(), np.uint8)
        existing = self._files()
        number = int(existing[-1].stem.removeprefix("state-")) + 1 if existing else 1
        path = self.folder / f"state-{number:09d}.npz"
        with files.replacing(path) as draft:
            np.savez(draft, **arrays)
        self._log_bytes, self._log_crc = log_bytes, log_crc
        self._intact = [*self._intact, path][-_KEPT:]
        for old in set(existing) - set(self._intact):
            old.unlink()

    def remove(self) -> None:
        """Deletes the store's own files, and its folder if nothing else is in it."""
        for path in (*self._files(), self._log, self.folder / ".lock"):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
