"""After early stopping, trains on the validation rows too (algorithms 7.2 and 7.3)."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from keras import ops

from .. import backend
from . import hooks
from .callbacks import EarlyStopping
from .epochs import Epochs
from .evaluation import evaluate
from .history import History
from .sources import Arrays, Source


class _UntilLoss(keras.callbacks.Callback):
    def __init__(self, target: float) -> None:
        super().__init__()
        self._target = target

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training |= logs["val_loss"] <= self._target


def check(training: Source, validation: Source | None) -> None:
    if not (isinstance(training, Arrays) and isinstance(validation, Arrays) and training.dense):
        raise ValueError(
            "EarlyStopping(then=...) needs the training and validation data as arrays."
        )


def _joined(training: Arrays, validation: Arrays, class_weight: Any) -> tuple[Any, ...]:
    """Rows without sample weights get 1. Class weights are left for `fit` to apply to all."""
    data = backend.compiler().data
    a, b = (list(keras.utils.unpack_x_y_sample_weight(s.data)) for s in (training, validation))
    if class_weight is not None:
        a[2] = b[2] = None
    for own, other, rows in ((a, b, training.rows), (b, a, validation.rows)):
        if own[2] is None and other[2] is not None:
            own[2] = data.map_tensors(
                lambda w, n=rows: ops.ones((n, *w.shape[1:]), w.dtype), other[2]
            )
    return tuple(data.concatenate([a, b]))


def train(
    fit: Callable[..., History],
    run: Epochs,
    stopping: EarlyStopping,
    history: History,
    first_epoch: int,
    checkpoint_dir: Path | None,
    **options: Any,
) -> None:
    """Runs the second stage through `fit`, and adds it to `history`."""
    assert isinstance(run.training, Arrays)
    assert isinstance(run.validation, Arrays)
    assert stopping.best_epoch is not None
    model, best = run.model, stopping.best_epoch + 1 - first_epoch
    x, y, sample_weight = _joined(run.training, run.validation, options["class_weight"])
    callbacks = [c for c in run.callbacks.callbacks if isinstance(c, hooks.Passive)]
    epochs = stopping.max_extra_epochs or best
    if stopping.then == "restart":
        stopping.go_back_to(stopping.initial_weights)
    else:
        target = evaluate(model, run.training.data, run.validation.batch_size)["loss"]
        callbacks.append(_UntilLoss(target))
        options |= {
            "validation_data": run.validation.data,
            "validation_batch_size": run.validation.batch_size,
        }
    if checkpoint_dir is not None:
        # An extended first stage leads to another second one.
        current = checkpoint_dir / f"state-all-data-{run.epoch:09d}"
        for stale in set(checkpoint_dir.glob(f"state-all-data-{'[0-9]' * 9}")) - {current}:
            shutil.rmtree(stale)
        checkpoint_dir = current
    second = fit(
        model,
        x,
        y,
        batch_size=run.training.batch_size + run.training.whole * run.validation.rows,
        sample_weight=sample_weight,
        initial_epoch=run.epoch,
        epochs=run.epoch + epochs,
        callbacks=callbacks,
        checkpoint_dir=checkpoint_dir,
        **options,
    )
    for epoch, logs in second.records:
        history.on_epoch_end(epoch, logs)
    history.message += f" Then trained on all the rows for {len(second.epoch):,} epochs."
    if second.status in ("converged", "stalled", "diverged"):
        history.status, history.message = second.status, f"{history.message} {second.message}"
    elif history.status != "max_steps":
        history.status = "early_stopped"
