"""Shows how a phase is going: a bar on a terminal, and a few lines in a log."""

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ..callbacks.passive import PassiveCallback

_SECONDS_BETWEEN_LINES = 5


def format_metrics(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {'nan' if x is None else f'{x:.4g}'}" for name, x in metrics.items())


class ShowProgress(PassiveCallback):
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
        self._interval = _SECONDS_BETWEEN_LINES if self._bar.disable else 0.1
        self._epoch, self._due = 0, time.monotonic() + self._interval
        self._last: tuple[int, Any] | None = None

    def __enter__(self) -> "ShowProgress":
        self._bar.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._bar.live.stop()
        self._show()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        done = self._epoch + (batch + 1) / (self.params["steps"] or float("inf"))
        self._bar.update(self._task, total=self.params["epochs"], completed=done)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._last = epoch, logs
        if time.monotonic() >= self._due:
            self._show()

    def _show(self) -> None:
        if self._last is None:
            return
        (epoch, logs), epochs = self._last, self.params["epochs"]
        title = f"{self._title} epoch {epoch + 1}/{epochs}"
        if self._bar.disable or not self._bar.live.is_started:
            print(f"{title}  {format_metrics(logs)}", flush=True)
            self._last = None
        else:
            brief = format_metrics({n: x for n, x in logs.items() if n.startswith("val_")} or logs)
            self._bar.update(
                self._task, description=title, total=epochs, completed=epoch + 1, logs=brief
            )
        self._due = time.monotonic() + self._interval
