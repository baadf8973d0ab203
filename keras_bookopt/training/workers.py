"""Keeps the workers of one job in agreement, while only the chief writes."""

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import backend
from ..support import files


def chiefs_number(strategy: Any, number: int) -> int:
    """Returns the chief's number on every worker."""
    return int(backend.devices.from_chief(strategy, str(number).encode()))


@contextlib.contextmanager
def locked_folder(strategy: Any, folder: Path) -> Iterator[Path]:
    """Yields `folder` to the chief, and a temporary copy to the others, who need no shared disk."""
    if backend.devices.is_chief(strategy):
        with files.locked(folder):
            if backend.devices.workers(strategy) > 1:
                backend.devices.from_chief(strategy, _packed(folder))
            yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        with zipfile.ZipFile(io.BytesIO(backend.devices.from_chief(strategy, b""))) as archive:
            archive.extractall(scratch)
        yield Path(scratch)


def _packed(folder: Path) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
        for path in folder.rglob("[!.]*"):
            archive.write(path, path.relative_to(folder))
    return content.getvalue()
