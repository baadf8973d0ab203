"""Saves a call of `fit` as it goes, and lets the same call take up where it left off."""

import time
from typing import Any

import numpy as np

from .. import backend, keras_internals
from ..backend import tensors
from ..errors import InputError
from ..hashing import digest
from . import hooks
from .epochs import Epochs
from .history import History
from .interrupts import Interrupts
from .problem import Problem, measure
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
_CALLBACK_SETTINGS = ("monitor", "patience", "factor", "then")


def _value(variable: Any) -> np.ndarray:
    """NumPy's format has no bfloat16, which float32 holds exactly."""
    value = backend.compiler().read(variable)
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value


class Checkpoints:
    """Keeps a run in a store, `every` so many seconds and when a signal arrives."""

    def __init__(
        self,
        run: Epochs,
        history: History,
        store: Store,
        identity: dict[str, Any],
        every: float | None,
        interrupts: Interrupts,
    ) -> None:
        self._run, self._history, self._store, self._identity = run, history, store, identity
        self._every, self._interrupts = every, interrupts
        model = run.model
        known = list(map(tensors.handle, keras_internals.state_of(model)))
        variables = [*known, *run.variables()]
        self._variables = list({id(variable): variable for variable in variables}.values())
        self._stateful = [c for c in run.callbacks.callbacks if not hooks.is_passive(c)]
        self._identity["the callbacks"] = [
            [type(c).__name__, *(str(getattr(c, name, None)) for name in _CALLBACK_SETTINGS)]
            for c in self._stateful
        ]
        if isinstance(model, Problem) and not any(
            isinstance(c, hooks.Periodic) for c in run.callbacks.callbacks
        ):
            # Restoring would put the old data back into the user's variables.
            own = set(map(id, known))
            data = [v for v in self._variables if id(v) not in own and "float" in str(v.dtype)]
            if not int(np.asarray(model.optimizer.iterations)):
                self._identity["the variables that the function reads"] = digest(map(_value, data))
        self._logged = 0
        self._saved_at: tuple[int, int] | None = None
        self._due = time.monotonic() + (_SECONDS_APART if every is None else every)

    def check(self, checkpoint: Checkpoint, epochs: int) -> None:
        state, folder = checkpoint.state, self._store.folder
        saved = state["identity"]
        changed = [k for k, value in self._identity.items() if saved.get(k, value) != value]
        if [a.shape for a in state["variables"]] != [tuple(v.shape) for v in self._variables]:
            changed.append("the variables")
        if not changed and not np.isclose(
            self._loss_at(state["variables"]), state["loss"], rtol=1e-4, atol=0, equal_nan=True
        ):
            changed.append("the function")
        if changed:
            raise InputError(
                f"The checkpoints in {folder} are of another run: there is a change in "
                f"{changed[0]}. Undo it, or choose another folder."
            )
        if state["epoch"] + bool(state["step"]) > epochs:
            raise InputError(
                f"The run in {folder} is already past epoch {epochs:,}. Ask for at least "
                f"{state['epoch'] + bool(state['step']):,}, or choose another folder."
            )

    def _assign(self, values: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            backend.compiler().write(variable, value)

    def _loss(self) -> float:
        """A function has no settings to compare, so it is known by its value."""
        model = self._run.model
        return measure(model.objective())[0] if isinstance(model, Problem) else 0.0

    def _loss_at(self, values: list[np.ndarray]) -> float:
        if not isinstance(self._run.model, Problem):
            return self._loss()
        present = [_value(variable) for variable in self._variables]
        self._assign(values)
        try:
            return self._loss()
        finally:
            self._assign(present)

    def restore(self, checkpoint: Checkpoint) -> None:
        """To be called after `on_train_begin`, which resets the callbacks."""
        run, state = self._run, checkpoint.state
        readers = [c for c in run.callbacks.callbacks if isinstance(c, hooks.Passive | History)]
        for epoch, logs in checkpoint.epochs:
            run.logs = {k: np.array(v) if isinstance(v, list) else v for k, v in logs.items()}
            for reader in readers:
                reader.on_epoch_end(epoch, run.logs)
        run.epoch, run.step = self._saved_at = state["epoch"], state["step"]
        if run.step:
            # Before the variables, which undo whatever a callback does here for the second time.
            run.callbacks.on_epoch_begin(run.epoch)
        self._assign(state["variables"])
        for callback, attributes in zip(self._stateful, state["callbacks"], strict=True):
            vars(callback).update(attributes)
        run.model.stop_training, run.trainer.plan = state["stopped"], state["plan"]
        self._identity, self._logged = state["identity"], len(checkpoint.epochs)

    def pause(self) -> None:
        if self._interrupts.pending or time.monotonic() >= self._due:
            self.save()
        if self._interrupts.pending:
            self._interrupts.deliver()

    def save(self) -> None:
        began, run, history = time.monotonic(), self._run, self._history
        if self._saved_at == (run.epoch, run.step):
            return
        state = {
            "identity": self._identity,
            "epoch": run.epoch,
            "step": run.step,
            "seed": history.seed,
            "plan": run.trainer.plan,
            "loss": self._loss(),
            "stopped": bool(run.model.stop_training),
            "variables": [_value(variable) for variable in self._variables],
            "callbacks": [
                {k: v for k, v in vars(c).items() if k in _CALLBACK_STATE} for c in self._stateful
            ],
        }
        self._store.save(state, history.records[self._logged :])
        self._logged, self._saved_at = len(history.records), (run.epoch, run.step)
        now = time.monotonic()
        wait = max(_SECONDS_APART, _TIMES_THEIR_COST * (now - began))
        self._due = now + (wait if self._every is None else self._every)
