"""Puts off Ctrl-C and SIGTERM until a checkpoint can be written."""

import signal
import threading
from typing import Any


class Interrupts:
    """Notes the first signal while it is in use, and lets a second one through at once."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *failure: object) -> None:
        self.deliver()

    def _note(self, number: int, frame: object) -> None:
        second, self.pending = self.pending is not None, number
        if second:
            self.deliver()

    def deliver(self) -> None:
        """Gives a noted signal to the handler that would have had it."""
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}
        pending, self.pending = self.pending, None
        if pending is not None:
            signal.raise_signal(pending)
