"""One training call from start to end, for a model or a function, with its checkpoints."""

import contextlib
import math
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from .. import backend
from ..backend.process_settings import draw_seed
from ..backend.types import Plan
from ..callbacks import EarlyStopping
from ..callbacks.history import History
from ..support import checks
from . import callback_needs, data_checks, workers
from .checkpoints.checkpointer import Checkpointer, position_of
from .checkpoints.identity import Identity
from .checkpoints.interrupts import Interrupts
from .checkpoints.store import Checkpoint, Store
from .epoch_loop import EpochLoop
from .sources import Source
from .step_runner import Diverged
from .task import Task


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `fit` that are not about the data. `fit` explains them."""

    epochs: int
    initial_epoch: int = 0
    callbacks: Sequence[keras.callbacks.Callback] = ()
    verbose: int | str = 0
    validation_freq: int | Container[int] = 1
    shuffle: bool | str = True
    seed: int | None = None
    jit_compile: bool | str = "auto"
    checkpoint_dir: str | Path | None = None
    checkpoint_every: float | None = None

    def __post_init__(self) -> None:
        if self.jit_compile not in (True, False, "auto"):
            raise ValueError(
                f"`jit_compile` must be True, False or 'auto', not {self.jit_compile!r}."
            )
        if not isinstance(self.validation_freq, Container):
            checks.integer("validation_freq", self.validation_freq)
        if self.seed is not None:
            checks.integer("seed", self.seed, at_least=0)
        if self.checkpoint_every is not None:
            checks.number("checkpoint_every", self.checkpoint_every, at_least=0)

    def deciding_arguments(self) -> dict[str, Any]:
        """Returns the arguments that must not change when a run is resumed, but for the seed."""
        # A list of epochs to validate after may well grow with the run.
        frequency = None if isinstance(self.validation_freq, Container) else self.validation_freq
        return {
            "shuffle": self.shuffle,
            "jit_compile": self.jit_compile,
            "validation_freq": frequency,
        }


def train_task(
    task: Task, training: Source, validation: Source | None, options: TrainingOptions
) -> History:
    """Trains a task, or resumes it from its checkpoints, and says how that ended."""
    history = History()
    with _opened_store(task, options.checkpoint_dir) as store, contextlib.ExitStack() as stack:
        saved = store.load() if store else None
        history.seed = seed = _choose_seed(task, options.seed, saved)
        task.build(training)
        training.reset()
        _refuse_non_finite_weights(task)
        if options.seed is not None:
            task.seed_layers(seed)
        callbacks = _callback_list(task, training, validation, options, history)
        plan = _plan(task, options.jit_compile)
        loop = EpochLoop(task, callbacks, training, validation, options.validation_freq, plan, seed)
        data_checks.refuse_non_finite(loop.trial_runner, training, validation)

        checkpointer = None
        if store:
            listed, arguments = callbacks.callbacks, options.deciding_arguments() | {"seed": seed}
            identity = Identity(task, loop, training, validation, listed, arguments)
            interrupts = stack.enter_context(Interrupts())
            every = options.checkpoint_every
            checkpointer = Checkpointer(store, identity, listed, history, every, interrupts)
            loop.on_pause = checkpointer.save_if_due
            if saved:
                checkpointer.refuse_another_run(saved, options.initial_epoch, options.epochs)

        task.subject.stop_training = False
        if task.second_order:
            task.second_order.carry_on()
        callbacks.on_train_begin()
        if checkpointer:
            checkpointer.note_start()
        loop.start_at(task.restored_epoch() or options.initial_epoch)
        if checkpointer and saved:
            loop.logs = checkpointer.replay_history(saved)
            loop.resume_at(position_of(saved), len(saved.epochs))
            checkpointer.restore(saved)
        start = loop.position
        _run(task, loop, training, options.epochs, history, callbacks.callbacks)
        # Before averaging and early stopping touch the weights, so that the run can be extended.
        if checkpointer and history.status != "diverged":
            checkpointer.save(loop.position)
        if task.optimizer is not None and task.optimizer.built and history.epoch:
            task.optimizer.finalize_variable_values(task.subject.trainable_weights)
        callbacks.on_train_end(loop.logs)
    _report_best_epoch(history, callbacks.callbacks, loop.position.epoch)
    if history.status == "diverged":
        warnings.warn(history.message, RuntimeWarning, stacklevel=3)
    else:
        history.was_already_finished = bool(saved) and loop.position == start
    return history


@contextlib.contextmanager
def _opened_store(task: Task, folder: str | Path | None) -> Iterator[Store | None]:
    if folder is None:
        yield None
        return
    with workers.locked_folder(task.strategy, Path(folder)) as own_folder:
        yield Store(own_folder)


def _choose_seed(task: Task, given: int | None, saved: Checkpoint | None) -> int:
    if given is None:
        given = saved.state["seed"] if saved else draw_seed()
    return workers.chiefs_number(task.strategy, int(given))


def say_if_nothing_was_trained(history: History, options: TrainingOptions) -> None:
    """Tells the caller of `fit` or `minimize` that the result is an earlier call's."""
    if history.was_already_finished:
        note = f"Nothing was trained, because the run in {options.checkpoint_dir} had finished."
        history.message += f" {note}"
        if options.verbose:
            print(note)


def _refuse_non_finite_weights(task: Task) -> None:
    for weight in task.subject.trainable_weights:
        if not np.isfinite(weight.numpy()).all():
            raise ValueError(
                f"The weight '{weight.path}' is not finite before training. "
                "Build the model again, or load earlier weights."
            )


def _plan(task: Task, jit_compile: bool | str) -> Plan | None:
    if task.subject.run_eagerly:
        return "eager"
    if not jit_compile or not task.supports_xla:
        return "graph"
    return None if jit_compile == "auto" else "xla"


def _callback_list(
    task: Task,
    training: Source,
    validation: Source | None,
    options: TrainingOptions,
    history: History,
) -> keras.callbacks.CallbackList:
    given = options.callbacks
    callback_needs.refuse_conflicts(given, task.optimizer)
    others = [c for c in given if not isinstance(c, EarlyStopping)]
    return keras.callbacks.CallbackList(
        [*given, history],
        add_progbar=options.verbose != 0,
        model=task.subject,
        verbose=options.verbose,
        epochs=options.epochs,
        steps=training.steps,
        # These two let `EarlyStopping` check the name that it watches before training.
        validates=validation is not None,
        own_logs=task.has_custom_steps or callback_needs.need_each_epoch(others),
    )


def _run(
    task: Task,
    loop: EpochLoop,
    training: Source,
    epochs: int,
    history: History,
    callbacks: list[Any],
) -> None:
    """Runs the loop, and records in `history` why it ended."""
    try:
        loop.run(epochs)
    except Diverged as failure:
        history.status, history.message = "diverged", _explain_divergence(failure, loop, training)
    else:
        history.conclude(loop.optimizer_outcome(), loop.position.stopped, loop.position.epoch)
        if history.status == "diverged" and loop.position.plan == "xla":
            _raise_fault_hidden_by_xla(task, loop)
    history.plan = loop.position.plan
    if history.status == "diverged":
        # It raises if it was asked to, before `on_train_end` removes any backup.
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.TerminateOnNaN):
                callback.on_batch_end(loop.position.step, {"loss": math.nan})


def _raise_fault_hidden_by_xla(task: Task, loop: EpochLoop) -> None:
    """A second-order optimizer has met a NaN, which may stand for a label or an id out of range."""
    objective = task.objective(loop.latest_batch())
    if objective is not None and backend.devices.workers(task.strategy) == 1:
        objective.evaluate(objective.current())


def _explain_divergence(failure: Diverged, loop: EpochLoop, training: Source) -> str:
    cause = "Try a lower learning rate or `global_clipnorm`. `diagnose` looks for the cause."
    if not training.is_one_batch:
        entry = data_checks.non_finite_entry(failure.block.batch(failure.step))
        if entry:
            cause = f"Row {entry[1]} of that batch's `{entry[0]}` holds a NaN or an infinity."
    epoch, step = loop.position[:2]
    return (
        f"Training diverged at step {step + 1:,} of epoch {epoch + 1:,}: the loss or a weight was "
        f"no longer finite. The model holds the last finite weights. {cause}"
    )


def _report_best_epoch(history: History, callbacks: list[Any], epochs: int) -> None:
    for stopping in callbacks:
        if not isinstance(stopping, EarlyStopping) or stopping.best_epoch is None:
            continue
        best = stopping.best_epoch + 1
        # The optimizer's verdict was on weights that have now been replaced.
        if history.status in ("converged", "stalled") and best < epochs:
            history.conclude(None, True, epochs)
        if history.status == "diverged":
            history.message = history.message.replace("the last finite", "the best epoch's")
        history.message += f" The best epoch was {best:,}."
