"""How a run ended."""

from typing import Any, Literal

import keras

from ..backend.types import Plan
from ..support.words import count_of

Status = Literal["converged", "max_steps", "stalled", "early_stopped", "diverged"]


class History(keras.callbacks.History):
    """Keras's `History`, with the outcome of the run.

    Attributes:
        status: Why training ended.
        message: The same as a sentence.
        plan: How the steps ran: "xla", "graph" or "eager".
        seed: The seed of the row order, whether given or drawn.
        was_already_finished: Whether all of it came from checkpoints, and nothing was trained.
        records: Each epoch's number with its logs, which may lack validation.
    """

    status: Status
    message: str
    plan: Plan | None = None
    seed: int | None = None
    was_already_finished = False

    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, dict[str, Any]]] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        self.records.append((epoch, dict(logs or {})))

    def conclude(self, outcome: tuple[Any, str] | None, stopped: bool, epochs: int) -> None:
        """Sets the status and the message.

        Args:
            outcome: The optimizer's own status and message, if it has stopped.
            stopped: Whether a callback has stopped training.
            epochs: How many epochs are finished.
        """
        if outcome is not None:
            self.status, self.message = outcome
        elif stopped:
            self.status, self.message = "early_stopped", f"Stopped early, after epoch {epochs:,}."
        else:
            self.status = "max_steps"
            self.message = f"Ran to the limit of {count_of(epochs, 'epoch')}."
