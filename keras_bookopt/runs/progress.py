"""Shows how a phase is going: a bar on a terminal, and a few lines in a log."""

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ..training.hooks import Passive

_SECONDS_BETWEEN_LINES = 5


def format_metrics(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {'nan' if x is None else f'{x:.4g}'}" for name, x in metrics.items())


class ShowProgress(Passive):
    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=12),
            TimeRemainingColumn(),
            TextColumn("{task.fields[logs]}", markup=False),
            transient=True,
            refresh_per_second=4,
            disable=not Console().is_terminal,
        )
        self._task = self._bar.add_task(title, logs="")
        self._epoch, self._line, self._printed = 0, "", time.monotonic()

    def __enter__(self) -> "ShowProgress":
        self._bar.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._bar.live.stop()
        if self._line:
            print(self._line, flush=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        done = self._epoch + (batch + 1) / (self.params["steps"] or float("inf"))
        self._bar.update(self._task, total=self.params["epochs"], completed=done)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        epochs = self.params["epochs"]
        title = f"{self._title} epoch {epoch + 1}/{epochs}"
        brief = format_metrics({n: x for n, x in logs.items() if n.startswith("val_")} or logs)
        self._bar.update(
            self._task, description=title, total=epochs, completed=epoch + 1, logs=brief
        )
        self._line = f"{title}  {format_metrics(logs)}"
        if self._bar.disable and time.monotonic() > self._printed + _SECONDS_BETWEEN_LINES:
            print(self._line, flush=True)
            self._line, self._printed = "", time.monotonic()
