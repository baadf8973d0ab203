"""`fit`: `Model.fit` on the compiled path."""

import warnings
from collections.abc import Container, Sequence
from typing import Any

import keras
import numpy as np

from .. import backend, checks, keras_internals, seeds
from ..backend.types import Plan
from . import data_checks, hooks
from .epochs import Epochs
from .history import History, Status
from .runner import Diverged
from .sources import Source, open_source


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
) -> History:
    """Trains a compiled model as `model.fit` would, many steps to a compiled call.

    Unlike `model.fit`, it shuffles arrays afresh each epoch, validates the Polyak averages
    if the optimizer keeps them, and stops with the last finite weights if training diverges.

    Args:
        seed: Fixes the order of the rows, and the masks of layers that have no seed of their own.
        jit_compile: True for XLA and False for a plain graph. "auto" chooses from the model's
            operations and the device. What XLA can't compile runs as a graph.

    The other arguments are those of `keras.Model.fit`.
    """
    _check_model(model)
    counts = {
        "batch_size": batch_size,
        "steps_per_epoch": steps_per_epoch,
        "validation_steps": validation_steps,
        "validation_batch_size": validation_batch_size,
        "validation_freq": None if isinstance(validation_freq, Container) else validation_freq,
    }
    for name, count in counts.items():
        if count is not None:
            checks.integer(name, count)
    checks.integer("epochs", epochs, at_least=0)
    plan = _plan(model, jit_compile)
    history = History()
    history.seed = seeds.fresh() if seed is None else checks.integer("seed", seed, at_least=0)

    if validation_split and validation_data is None:
        checks.number("validation_split", validation_split, above=0, below=1)
        (x, y, sample_weight), validation_data = keras_internals.split_off_validation(
            (x, y, sample_weight), validation_split
        )
    training = open_source(
        x,
        y,
        sample_weight,
        batch_size=batch_size,
        steps=steps_per_epoch,
        class_weight=class_weight,
        shuffle=shuffle,
        seed=history.seed,
    )
    validation = None
    if validation_data is not None:
        validation = open_source(
            *keras.utils.unpack_x_y_sample_weight(validation_data),
            batch_size=validation_batch_size or batch_size,
            steps=validation_steps,
            restarts=True,
        )
    _build(model, training)

    given = (
        callbacks.callbacks if isinstance(callbacks, keras.callbacks.CallbackList) else callbacks
    )
    listeners = keras.callbacks.CallbackList(
        [*keras.tree.flatten(given or []), history],
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=training.steps,
    )
    hooks.refuse_conflicts(listeners.callbacks, model.optimizer)
    if seed is not None:
        _seed_layers(model, seed)
    run = Epochs(model, listeners, training, validation, validation_freq, plan)
    data_checks.check(model, run.trainer, training, validation)

    model.stop_training = False
    listeners.on_train_begin()
    history.status, history.message = _train(
        run, keras_internals.restored_epoch(model) or initial_epoch, epochs
    )
    history.plan = run.trainer.plan
    if model.optimizer is not None and model.optimizer.built and history.epoch:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    listeners.on_train_end(run.logs)
    if history.status == "diverged":
        warnings.warn(history.message, RuntimeWarning, stacklevel=2)
    return history


def _train(run: Epochs, first: int, last: int) -> tuple[Status, str]:
    try:
        run.run(first, last)
    except Diverged as failure:
        entry = (
            None
            if run.training.whole
            else data_checks.non_finite_entry(failure.block.batch(failure.step))
        )
        cause = (
            f"Row {entry[1]} of that batch's `{entry[0]}` holds a NaN or an infinity."
            if entry
            else "Try a lower learning rate, `global_clipnorm`, or inputs of smaller scale."
        )
        return "diverged", (
            f"Training diverged at step {run.step + 1} of epoch {run.epoch + 1}: the loss or a "
            f"weight was no longer finite. The model holds the last finite weights. {cause}"
        )
    if run.model.stop_training:
        return "early_stopped", f"A callback stopped training in epoch {run.epoch}."
    return "max_steps", f"Trained to the end of epoch {max(first, last)}."


def _check_model(model: keras.Model) -> None:
    if not getattr(model, "compiled", False):
        raise ValueError("Call `model.compile(optimizer=..., loss=...)` before `fit`.")
    if backend.compiler().replicas_of(model) > 1:
        raise NotImplementedError(
            "keras_bookopt.fit runs on one replica. Under this strategy, call `model.fit`."
        )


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
    if keras_internals.has_stock_steps(model):
        keras_internals.build_for_training(model, training.example())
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
