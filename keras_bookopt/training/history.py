"""How a run ended."""

from typing import Literal

import keras

from ..backend.types import Plan

Status = Literal["converged", "max_steps", "stalled", "early_stopped", "diverged"]


class History(keras.callbacks.History):
    """Keras's `History`, with the outcome of the run.

    Attributes:
        status: Why training ended.
        message: The same as a sentence.
        plan: How the steps ran: "xla", "graph" or "eager".
        seed: The seed of the row order, whether given or drawn.
    """

    status: Status
    message: str
    plan: Plan | None
    seed: int
