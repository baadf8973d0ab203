"""`fit`: `Model.fit` on the compiled loop."""

import warnings
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import keras

from .. import backend
from ..callbacks.history import History
from ..compat.data_adapters import split_off_validation
from ..support import checks
from . import all_data, data_checks, model_steps
from .model_task import ModelTask
from .opening import open_source
from .session import TrainingOptions, say_if_nothing_was_trained, train_task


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
    """Trains a compiled model as `model.fit` would, with many steps in each compiled call.

    Unlike `model.fit`, it shuffles arrays afresh each epoch, validates the Polyak averages
    if the optimizer keeps them, and stops with the last finite weights if training diverges.
    `docs/fit.md` lists every difference.

    Args:
        model: A compiled model, with any optimizer.
        x: The inputs as arrays, or batches from a `tf.data.Dataset`, a generator or a `PyDataset`.
        y: The targets, if `x` is arrays.
        batch_size: For arrays. By default 32, or all the rows with a second-order optimizer.
        epochs: The number of the epoch after which to stop.
        verbose: 0 for silence, 1 for a progress bar, 2 for a line each epoch.
        callbacks: Any Keras callbacks.
        validation_split: The share of the arrays, from their end, to validate on.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset to validate on.
        shuffle: Whether each epoch has a new order of an array's rows or a `PyDataset`'s batches.
        class_weight: The weight in the loss of each class number.
        sample_weight: The weight in the loss of each row.
        initial_epoch: How many epochs an earlier call has trained.
        steps_per_epoch: The most batches in an epoch. An endless dataset needs it.
        validation_steps: The most batches in a validation.
        validation_batch_size: By default, `batch_size`.
        validation_freq: Validate after every so many epochs, or after the epochs listed.
        seed: Fixes the order of the rows, and the masks of layers that have no seed of their own.
        jit_compile: True for XLA and False for a plain graph. "auto" chooses from the model's
            operations and the device. What XLA can't compile runs as a graph.
        checkpoint_dir: Where to keep checkpoints. The same call again resumes from them, and a
            larger `epochs` extends the run.
        checkpoint_every: Seconds between checkpoints. By default 10, or more for a large model.

    Returns:
        Keras's `History`, with a `status` and a `message` that say why training ended.

    Example:
        >>> model.compile(bookopt.optimizers.Adam(), "mse")
        >>> history = bookopt.fit(model, x, y, epochs=10, seed=0, verbose=0)
        >>> history.status
        'max_steps'
    """
    task = ModelTask(model)
    if backend.devices.replicas(task.strategy) > 1 and model_steps.has_custom_train_step(model):
        warnings.warn(
            f"{type(model).__name__} has its own `train_step`, so each replica takes the whole "
            "batch and no speed is gained. Move the loss into `compute_loss`, or call `model.fit`.",
            stacklevel=2,
        )
    _check_counts(batch_size=batch_size, validation_batch_size=validation_batch_size)
    _check_counts(steps_per_epoch=steps_per_epoch, validation_steps=validation_steps, unlimited=-1)
    options = TrainingOptions(
        epochs=_limited(checks.integer("epochs", epochs, at_least=0)),
        initial_epoch=initial_epoch,
        callbacks=keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or []),
        verbose=verbose,
        validation_freq=validation_freq,
        shuffle=shuffle,
        seed=seed,
        jit_compile=jit_compile,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
    )
    if validation_split and validation_data is None:
        checks.number("validation_split", validation_split, above=0, below=1)
        (x, y, sample_weight), validation_data = split_off_validation(
            (x, y, sample_weight), validation_split
        )
    full_batch = task.second_order is not None
    training = open_source(
        x,
        y,
        sample_weight,
        batch_size=batch_size,
        steps=steps_per_epoch,
        class_weight=class_weight,
        shuffle=shuffle,
        full_batch=full_batch,
    )
    validation = None
    if validation_data is not None:
        validation = open_source(
            *keras.utils.unpack_x_y_sample_weight(validation_data),
            batch_size=validation_batch_size or batch_size,
            steps=validation_steps,
            full_batch=full_batch,
        )
    data_checks.refuse_unknown_ids(model, training, validation)
    second_stage = all_data.second_stage(task, training, validation, options, class_weight)
    history = train_task(task, training, validation, options)
    if second_stage:
        second_stage.train(history)
    say_if_nothing_was_trained(history, options)
    model.history = history
    return history


def _check_counts(unlimited: int | None = None, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count != unlimited:
            checks.integer(name, count)


def _limited(epochs: int) -> int:
    """Applies the limit that `keras.config.set_max_epochs` sets for debugging."""
    most = keras.config.max_epochs()
    if most and most < epochs:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=3)
        return most
    return epochs
