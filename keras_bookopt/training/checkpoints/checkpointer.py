"""Saves a training call as it goes, and lets the same call take up where it left off."""

import copy
import numbers
import time
from typing import Any

import keras
import numpy as np

from ...callbacks import PassiveCallback
from ...callbacks.history import History
from ...support.errors import InputError
from .. import callback_needs
from ..epoch_loop import Position
from .identity import Identity
from .interrupts import Interrupts
from .store import Checkpoint, Store

# By default checkpoints are this far apart, or more if they would cost over 2% of the time.
_SECONDS_APART = 10
_TIMES_THEIR_COST = 50

# Where Keras's callbacks, and ours, keep what they carry from one epoch to the next.
_CALLBACK_STATE = (
    "best",
    "best_epoch",
    "best_weights",
    "cooldown_counter",
    "initial_weights",
    "stopped_epoch",
    "wait",
)


def position_of(checkpoint: Checkpoint) -> Position:
    return Position(**{k: v for k, v in checkpoint.state.items() if k in Position._fields})


def _is_numbers(value: Any) -> bool:
    """A user's callback may keep something else under one of those names, such as a path."""
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | None)


def _own_numbers(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Returns a copy of the numbers, and lists of numbers, that a user's callback holds."""
    if type(callback).__module__.partition(".")[0] in ("keras", "keras_bookopt"):
        return {}
    return {
        name: copy.copy(value)
        for name, value in vars(callback).items()
        if all(
            isinstance(item, numbers.Real) for item in (value if type(value) is list else [value])
        )
    }


def _state_of(callback: keras.callbacks.Callback, at_start: dict[str, Any]) -> dict[str, Any]:
    """A number that has changed since the start is state. The others are settings."""
    known = {k: v for k, v in vars(callback).items() if k in _CALLBACK_STATE and _is_numbers(v)}
    return known | {k: v for k, v in _own_numbers(callback).items() if v != at_start.get(k)}


class Checkpointer:
    """Keeps a run in a store, every so many seconds and when a signal arrives."""

    def __init__(
        self,
        store: Store,
        identity: Identity,
        callbacks: list[keras.callbacks.Callback],
        history: History,
        every: float | None,
        interrupts: Interrupts,
    ) -> None:
        self._store, self._identity, self._history = store, identity, history
        self._callbacks, self._every, self._interrupts = callbacks, every, interrupts
        self._stateful = [c for c in callbacks if not callback_needs.is_passive(c)]
        self._numbers_at_start: list[dict[str, Any]] = []
        self._epochs_logged = 0
        self._saved_at: tuple[int, int] | None = None
        self._due = time.monotonic() + (_SECONDS_APART if every is None else every)

    def refuse_another_run(self, checkpoint: Checkpoint, initial_epoch: int, epochs: int) -> None:
        """Raises InputError unless this call, of so many epochs, can go on from the checkpoint."""
        folder, position = self._store.folder, position_of(checkpoint)
        change = self._identity.find_change(checkpoint.state)
        # Keras's users resume by giving the epoch that they have reached.
        if not position.epoch - len(checkpoint.epochs) <= initial_epoch <= position.epoch:
            change = change or "`initial_epoch`"
        if change:
            raise InputError(
                f"The checkpoints in {folder} are of another run: there is a change in {change}. "
                "Undo it, or choose another folder."
            )
        begun = position.epoch + bool(position.step)
        if begun > epochs:
            raise InputError(
                f"The run in {folder} is already past epoch {epochs:,}. Ask for at least "
                f"{begun:,}, or choose another folder."
            )

    def note_start(self) -> None:
        """Call it after `on_train_begin`, where a callback may set such things as a deadline."""
        self._numbers_at_start = list(map(_own_numbers, self._stateful))

    def replay_history(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        """Tells the callbacks that keep logs of the finished epochs, and returns the last logs."""
        readers = [
            callback
            for callback in self._callbacks
            if isinstance(callback, PassiveCallback | History)
            # It has just emptied its file.
            or (isinstance(callback, keras.callbacks.CSVLogger) and not callback.append)
        ]
        logs = None
        for epoch, stored in checkpoint.epochs:
            logs = {k: np.array(v) if isinstance(v, list) else v for k, v in stored.items()}
            for reader in readers:
                reader.on_epoch_end(epoch, logs)
        return logs

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restores the variables and the callbacks. `on_train_begin` would reset the callbacks."""
        self._identity.adopt(checkpoint.state)
        for position, attributes in enumerate(checkpoint.state["callbacks"]):
            vars(self._stateful[position]).update(attributes)
            # What was state stays state, even if it does not change again.
            self._numbers_at_start[position] |= dict.fromkeys(attributes)
        self._saved_at, self._epochs_logged = position_of(checkpoint)[:2], len(checkpoint.epochs)

    def save_if_due(self, position: Position) -> None:
        if self._interrupts.pending or time.monotonic() >= self._due:
            self.save(position)
        if self._interrupts.pending:
            self._interrupts.deliver()

    def save(self, position: Position) -> None:
        if self._saved_at == position[:2]:
            return
        began, records = time.monotonic(), self._history.records
        callbacks = list(map(_state_of, self._stateful, self._numbers_at_start))
        state = position._asdict() | self._identity.describe(position.epoch)
        state |= {"seed": self._history.seed, "callbacks": callbacks}
        self._store.save(state, records[self._epochs_logged :])
        self._epochs_logged, self._saved_at = len(records), position[:2]
        now = time.monotonic()
        wait = max(_SECONDS_APART, _TIMES_THEIR_COST * (now - began))
        self._due = now + (wait if self._every is None else self._every)
