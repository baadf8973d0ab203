"""Writes `history.csv` and TensorBoard's events as the epochs end."""

import csv
import shutil
import time
from pathlib import Path
from typing import Any

from ..callbacks.passive import PassiveCallback
from ..support import files

Row = dict[str, float]

_SECONDS_APART = 5
_TIMES_THEIR_COST = 100


class RunLog(PassiveCallback):
    """A resumed run tells it of the earlier epochs again, so it always starts from nothing."""

    def __init__(self, folder: Path, tensorboard: bool) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.phase = 0
        self._path, self._due = folder / "history.csv", time.monotonic() + _SECONDS_APART
        self._events = None
        if tensorboard:
            from tensorboard.summary import Writer

            shutil.rmtree(folder / "tensorboard", ignore_errors=True)
            self._events = Writer(str(folder / "tensorboard"))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        values = {name: float(logs[name]) for name in sorted(logs)}
        self.rows.append({"epoch": len(self.rows) + 1, "phase": self.phase, **values})
        if self._events:
            for name, value in values.items():
                self._events.add_scalar(name, value, len(self.rows))
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        began = time.monotonic()
        columns = dict.fromkeys(name for row in self.rows for name in row) or ["epoch"]
        with (
            files.replacing(self._path) as draft,
            draft.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(self.rows)
        if self._events:
            self._events.flush()
        now = time.monotonic()
        self._due = now + max(_SECONDS_APART, _TIMES_THEIR_COST * (now - began))

    def close(self) -> None:
        if self._events:
            self._events.close()
