"""`fit`: `Model.fit` on the compiled path."""

import contextlib
import warnings
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from .. import backend, checks, keras_internals, seeds
from ..backend.types import Plan
from . import all_data, data_checks, hooks, identity, steps, workers
from .callbacks import EarlyStopping
from .checkpoints import Checkpoints
from .epochs import Epochs
from .history import History
from .interrupts import Interrupts
from .problem import Problem
from .runner import Diverged
from .sources import Source, open_source
from .store import Checkpoint, Store


def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    *,
    seed: int | None = None,
    jit_compile: bool | str = "auto",
    checkpoint_dir: str | Path | None = None,
    checkpoint_every: float | None = None,
) -> History:
    """Trains a compiled model as `model.fit` would, many steps to a compiled call.

    Unlike `model.fit`, it shuffles arrays afresh each epoch, validates the Polyak averages
    if the optimizer keeps them, and stops with the last finite weights if training diverges.
    With a second-order optimizer, arrays are one batch unless `batch_size` says otherwise.

    Args:
        seed: Fixes the order of the rows, and the masks of layers that have no seed of their own.
        jit_compile: True for XLA and False for a plain graph. "auto" chooses from the model's
            operations and the device. What XLA can't compile runs as a graph.
        checkpoint_dir: Where to keep checkpoints. The same call again resumes from them, and a
            larger `epochs` extends the run.
        checkpoint_every: Seconds between checkpoints. By default 10, or more for a large model.

    The other arguments are those of `keras.Model.fit`.
    """
    strategy = _checked_strategy(model)
    counts = {
        "batch_size": batch_size,
        "steps_per_epoch": steps_per_epoch,
        "validation_steps": validation_steps,
        "validation_batch_size": validation_batch_size,
        "validation_freq": None if isinstance(validation_freq, Container) else validation_freq,
    }
    for name, count in counts.items():
        if count is not None and not (count == -1 and "steps" in name):
            checks.integer(name, count)
    checks.integer("epochs", epochs, at_least=0)
    if checkpoint_every is not None:
        checks.number("checkpoint_every", checkpoint_every, at_least=0)
    plan = _plan(model, jit_compile)
    folder = None if checkpoint_dir is None else Path(checkpoint_dir)
    if validation_split and validation_data is None:
        checks.number("validation_split", validation_split, above=0, below=1)
        (x, y, sample_weight), validation_data = keras_internals.split_off_validation(
            (x, y, sample_weight), validation_split
        )
    history = History()
    with contextlib.ExitStack() as stack:
        store = saved = None
        if folder is not None:
            folder = stack.enter_context(workers.locked_folder(strategy, folder))
            store = Store(folder)
            saved = store.load()
        if seed is not None:
            history.seed = checks.integer("seed", seed, at_least=0)
        else:
            history.seed = saved.state["seed"] if saved else seeds.fresh()
        history.seed = workers.chiefs_number(strategy, history.seed)
        full_batch = steps.second_order(model) is not None
        training = open_source(
            x,
            y,
            sample_weight,
            batch_size=batch_size,
            steps=steps_per_epoch,
            class_weight=class_weight,
            shuffle=shuffle,
            seed=history.seed,
            full_batch=full_batch,
        )
        validation = None
        if validation_data is not None:
            validation = open_source(
                *keras.utils.unpack_x_y_sample_weight(validation_data),
                batch_size=validation_batch_size or batch_size,
                steps=validation_steps,
                restarts=True,
                full_batch=full_batch,
            )
        with backend.compiler().scope(strategy):
            _build(model, training)
        listeners = _listeners(model, callbacks, history, verbose, epochs, training, validation)
        if seed is not None:
            _seed_layers(model, seed)
        run = Epochs(model, listeners, training, validation, validation_freq, plan)
        data_checks.check(model, run.probe, training, validation)
        checkpoints = None
        if store is not None:
            same = identity.of(
                model,
                training,
                validation,
                seed=history.seed,
                shuffle=shuffle,
                jit_compile=jit_compile,
            )
            interrupts = stack.enter_context(Interrupts())
            checkpoints = Checkpoints(run, history, store, same, checkpoint_every, interrupts)
        _train(run, history, initial_epoch, epochs, checkpoints, saved)
        _after_early_stopping(
            run,
            history,
            initial_epoch,
            folder,
            checkpoint_every=checkpoint_every,
            class_weight=class_weight,
            jit_compile=jit_compile,
            seed=history.seed,
            shuffle=shuffle,
            verbose=verbose,
        )
    model.history = history
    if history.status == "diverged":
        warnings.warn(history.message, RuntimeWarning, stacklevel=2)
    return history


def _listeners(
    model: keras.Model,
    callbacks: Any,
    history: History,
    verbose: int | str,
    epochs: int,
    training: Source,
    validation: Source | None,
) -> keras.callbacks.CallbackList:
    given = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])
    hooks.refuse_conflicts(given, model.optimizer)
    if any(isinstance(c, EarlyStopping) and c.then for c in given):
        all_data.check(training, validation)
    foreign = (c for c in given if not isinstance(c, EarlyStopping) and not hooks.is_passive(c))
    return keras.callbacks.CallbackList(
        [*given, history],
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=training.steps,
        validates=validation is not None,
        own_logs=steps.has_own_steps(model) or any(foreign),
    )


def _train(
    run: Epochs,
    history: History,
    first: int,
    last: int,
    checkpoints: Checkpoints | None,
    saved: Checkpoint | None,
) -> None:
    model = run.model
    if checkpoints and saved:
        checkpoints.check(saved, last)
    model.stop_training = False
    if run.driver:
        run.driver.carry_on()
    run.callbacks.on_train_begin()
    run.epoch = keras_internals.restored_epoch(model) or first
    if checkpoints:
        run.pause = checkpoints.pause
        if saved:
            checkpoints.restore(saved)
    try:
        run.run(last)
    except Diverged as failure:
        history.status, history.message = "diverged", _explained(failure, run)
    else:
        history.conclude(run.outcome(), model.stop_training, run.epoch)
        # Before averaging and early stopping touch the weights, so that the run can be extended.
        if checkpoints:
            checkpoints.save()
    history.plan = run.trainer.plan
    if model.optimizer is not None and model.optimizer.built and history.epoch:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    run.callbacks.on_train_end(run.logs)


def _after_early_stopping(
    run: Epochs, history: History, first: int, folder: Path | None, **options: Any
) -> None:
    for stopping in run.callbacks.callbacks:
        if not isinstance(stopping, EarlyStopping) or stopping.best_epoch is None:
            continue
        # The optimizer's verdict was on weights that have now been replaced.
        if history.status in ("converged", "stalled") and stopping.best_epoch + 1 < run.epoch:
            history.conclude(None, True, run.epoch)
        history.message += f" The best epoch was {stopping.best_epoch + 1:,}."
        if stopping.then:
            all_data.train(fit, run, stopping, history, first, folder, **options)


def _explained(failure: Diverged, run: Epochs) -> str:
    cause = "Try a lower learning rate or `global_clipnorm`. `diagnose` looks for the cause."
    if not run.training.whole and (
        entry := data_checks.non_finite_entry(failure.block.batch(failure.step))
    ):
        cause = f"Row {entry[1]} of that batch's `{entry[0]}` holds a NaN or an infinity."
    return (
        f"Training diverged at step {run.step + 1} of epoch {run.epoch + 1}: the loss or a "
        f"weight was no longer finite. The model holds the last finite weights. {cause}"
    )


def _checked_strategy(model: keras.Model) -> Any:
    if not getattr(model, "compiled", False):
        raise ValueError("Call `model.compile(optimizer=..., loss=...)` before `fit`.")
    strategy = backend.compiler().strategy_of(model)
    if backend.compiler().replicas(strategy) > 1 and steps.has_own_train_step(model):
        warnings.warn(
            f"{type(model).__name__} has its own `train_step`, so each replica takes the whole "
            "batch and none is gained. Move the loss into `compute_loss`, or call `model.fit`.",
            stacklevel=3,
        )
    return strategy


def _plan(model: keras.Model, jit_compile: bool | str) -> Plan | None:
    if jit_compile not in (True, False, "auto"):
        raise ValueError(f"`jit_compile` must be True, False or 'auto', not {jit_compile!r}.")
    if model.run_eagerly:
        return "eager"
    if not jit_compile or not all(x.supports_jit for x in keras_internals.all_layers(model)):
        return "graph"
    return None if jit_compile == "auto" else "xla"


def _build(model: keras.Model, training: Source) -> None:
    """Creates the variables first, which spares a second trace of the step."""
    # A model with its own step, such as a GAN, may not be callable on a batch at all.
    if steps.second_order(model):
        steps.refuse_own_train_step(model)
    if not steps.has_own_train_step(model) and not isinstance(model, Problem):
        keras_internals.build_for_training(model, training.spec)
    elif isinstance(model, Problem) and not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
    for weight in model.trainable_weights:
        if not np.isfinite(weight.numpy()).all():
            raise ValueError(
                f"The weight '{weight.path}' is not finite before training. "
                "Build the model again, or load earlier weights."
            )


def _seed_layers(model: keras.Model, seed: int) -> None:
    """Keys the layers' unseeded generators. Their counters go on, so no mask comes twice."""
    layers = keras_internals.all_layers(model)
    generators = [g for layer in layers for g in keras_internals.seed_generators(layer)]
    for position, generator in enumerate(generators):
        if generator.get_config()["seed"] is None:
            counter = generator.state.numpy()[1]
            generator.state.assign(np.array([seeds.derive(seed, "masks", position), counter]))
