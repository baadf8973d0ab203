"""Shows how training is going: a bar on a terminal, and a few lines in a log."""

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ..callbacks.passive import PassiveCallback
from ..recipe.phases import Phase
from ..support.words import printable

_SECONDS_BETWEEN_LINES = 5
_SECONDS_BETWEEN_BAR_UPDATES = 0.1


def show(text: str) -> None:
    """Prints text that may hold the user's labels and names."""
    print(printable(text), flush=True)


def format_metrics(metrics: dict[str, float]) -> str:
    return printable("  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))


class PhaseListener(PassiveCallback):
    """A callback that follows all the phases of a recipe."""

    def on_phase_begin(self, number: int, phase: Phase) -> None:
        """Is called before each phase. They are numbered from 1."""


class ShowProgress(PhaseListener):
    """Shows the epochs that this call trains. Use it in a `with` statement."""

    def __init__(self) -> None:
        super().__init__()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=12),
            TimeRemainingColumn(),
            TextColumn("{task.fields[logs]}", markup=False),
            transient=True,
            refresh_per_second=4,
            # Rich would otherwise replace `sys.stdout` and `sys.stderr` for the whole process.
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not Console().is_terminal,
        )
        self._task = self._bar.add_task("", logs="")
        self._interval = (
            _SECONDS_BETWEEN_LINES if self._bar.disable else _SECONDS_BETWEEN_BAR_UPDATES
        )
        self._optimizer_name, self._due = "", 0.0
        self._running_epoch: int | None = None
        self._unprinted_line: str | None = None

    def __enter__(self) -> "ShowProgress":
        return self

    def __exit__(self, *failure: object) -> None:
        self._end_phase()

    def on_phase_begin(self, number: int, phase: Phase) -> None:
        self._end_phase()
        self._optimizer_name, self._running_epoch = phase.optimizer.entry.name, None
        self._due = time.monotonic() + self._interval
        self._bar.reset(self._task, description=self._optimizer_name, logs="")
        self._bar.start()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._running_epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        done = (self._running_epoch or 0) + (batch + 1) / (self.params["steps"] or float("inf"))
        self._bar.update(self._task, total=self.params["epochs"], completed=done)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._running_epoch is None:  # The epoch comes from a checkpoint.
            return
        epochs = self.params["epochs"]
        title = f"{self._optimizer_name} epoch {epoch + 1}/{epochs}"
        self._unprinted_line = f"{title}  {format_metrics(logs)}"
        if time.monotonic() < self._due:
            return
        if self._bar.disable:
            self._print_line()
        else:
            validation = {name: value for name, value in logs.items() if name.startswith("val_")}
            brief = format_metrics(validation or logs)
            self._bar.update(
                self._task, description=title, total=epochs, completed=epoch + 1, logs=brief
            )
        self._due = time.monotonic() + self._interval

    def _end_phase(self) -> None:
        self._bar.live.stop()
        self._print_line()

    def _print_line(self) -> None:
        if self._unprinted_line is not None:
            show(self._unprinted_line)
            self._unprinted_line = None
