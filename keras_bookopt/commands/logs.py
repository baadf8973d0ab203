"""Writes `history.csv` and TensorBoard's events as the epochs end."""

import csv
import secrets
import time
from pathlib import Path
from typing import Any

from ..recipe.phases import Phase
from ..support import files
from . import ownership
from .progress import PhaseListener

EpochRow = dict[str, float]

# The files are written this far apart, or more if that would take over 1% of the time.
_SECONDS_APART = 5
_TIMES_THEIR_COST = 100


class RunLog(PhaseListener):
    """Collects a row for each epoch. A resumed run tells it of the earlier epochs again.

    It writes nothing by itself until an epoch is trained, so a run that a later phase's checkpoint
    refuses keeps its files as they were.
    """

    def __init__(self, folder: Path, tensorboard: bool) -> None:
        super().__init__()
        self.rows: list[EpochRow] = []
        self._phase_number, self._has_trained = 0, False
        self._path, self._due = folder / "history.csv", time.monotonic() + _SECONDS_APART
        self._events = _EventFile(folder / "tensorboard") if tensorboard else None

    def on_phase_begin(self, number: int, phase: Phase) -> None:
        self._phase_number = number

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._has_trained = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        values = {name: float(logs[name]) for name in sorted(logs)}
        self.rows.append({"epoch": len(self.rows) + 1, "phase": self._phase_number, **values})
        if self._events:
            self._events.add(len(self.rows), values)
        if self._has_trained and time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        began = time.monotonic()
        columns = dict.fromkeys(name for row in self.rows for name in row) or ["epoch"]
        with (
            ownership.replacing(self._path, self._path.with_name("run.json")) as draft,
            draft.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(self.rows)
        if self._events:
            self._events.write()
        now = time.monotonic()
        self._due = now + max(_SECONDS_APART, _TIMES_THEIR_COST * (now - began))


class _EventFile:
    """TensorBoard's own writer has a thread, from which a full disk could not be reported."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{int(time.time()):010d}.{secrets.token_hex(4)}.bookopt"
        self._path = folder / name
        self._pending = [Event(wall_time=time.time(), file_version="brain.Event:2")]

    def add(self, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._pending.append(event)

    def write(self) -> None:
        """Appends the new events, and removes our earlier files, whose epochs this one repeats."""
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = self._path.parent
        with files.reporting(folder):
            folder.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                writer = RecordWriter(file)
                for event in self._pending:
                    writer.write(event.SerializeToString())
            self._pending.clear()
            for earlier in set(folder.glob("events.out.tfevents.*.bookopt")) - {self._path}:
                earlier.unlink()
