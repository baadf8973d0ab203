"""After early stopping, trains on the validation rows too (algorithms 7.2 and 7.3)."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
from keras import ops

from .. import backend
from ..backend.types import Batch
from ..callbacks import EarlyStopping, PassiveCallback
from ..callbacks.history import History
from ..support.words import count_of
from .checkpoints.store import Store
from .evaluation import evaluate
from .model_task import ModelTask
from .opening import open_source
from .session import TrainingOptions, train_task
from .sources import ArraySource, Source


class _UntilLoss(keras.callbacks.Callback):
    def __init__(self, loss: float) -> None:
        super().__init__()
        self._target = loss

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training |= logs["val_loss"] <= self._target


@dataclass(frozen=True)
class SecondStage:
    """What `EarlyStopping(then=...)` asks for. The other fields are those of the first stage."""

    stopping: EarlyStopping
    task: ModelTask
    training: ArraySource
    validation: ArraySource
    options: TrainingOptions
    class_weight: Any

    def train(self, history: History) -> None:
        """Trains on all the rows, and adds that to the first stage's history."""
        stopping, options = self.stopping, self.options
        epochs = stopping.max_extra_epochs
        # More training would hide a divergence, and the status must keep saying so.
        if stopping.best_epoch is None or history.status == "diverged" or epochs == 0:
            return
        epochs = epochs or stopping.best_epoch + 1 - options.initial_epoch
        callbacks = [c for c in options.callbacks if isinstance(c, PassiveCallback)]
        validation = None
        if stopping.then == "restart":
            stopping.go_back_to(stopping.initial_weights)
        else:
            validation = self.validation
            target = evaluate(self.task.subject, self.training.data, validation.batch_size)["loss"]
            callbacks.append(_UntilLoss(target))
        first_epoch = history.epoch[-1] + 1
        options = replace(
            options,
            initial_epoch=first_epoch,
            epochs=first_epoch + epochs,
            callbacks=callbacks,
            validation_freq=1,
            seed=history.seed,
            checkpoint_dir=self._checkpoint_dir(first_epoch),
        )
        second = train_task(self.task, self._all_rows(), validation, options)
        for epoch, logs in second.records:
            history.on_epoch_end(epoch, logs)
        history.was_already_finished &= second.was_already_finished
        history.message += (
            f" Then trained on all the rows for {count_of(len(second.epoch), 'epoch')}."
        )
        if second.status in ("converged", "stalled", "diverged"):
            history.status, history.message = second.status, f"{history.message} {second.message}"
        elif history.status != "max_steps":
            history.status = "early_stopped"

    def _checkpoint_dir(self, first_epoch: int) -> Path | None:
        """An extended first stage leads to another second one, which replaces the earlier."""
        if self.options.checkpoint_dir is None:
            return None
        parent = Path(self.options.checkpoint_dir)
        current = parent / f"state-all-data-{first_epoch:09d}"
        if backend.devices.is_chief(self.task.strategy):
            for stale in set(parent.glob(f"state-all-data-{'[0-9]' * 9}")) - {current}:
                Store(stale).remove()
        return current

    def _all_rows(self) -> Source:
        training, validation = self.training, self.validation
        extra_rows = validation.rows if training.is_one_batch else 0
        return open_source(
            *self._joined_arrays(),
            batch_size=training.batch_size + extra_rows,
            class_weight=self.class_weight,
            shuffle=self.options.shuffle,
        )

    def _joined_arrays(self) -> Batch:
        """Rows without sample weights get 1. Class weights are applied to all rows afterwards."""
        sources = self.training, self.validation
        parts = [keras.utils.unpack_x_y_sample_weight(source.data) for source in sources]
        weights = [None if self.class_weight is not None else part[2] for part in parts]
        given = next((weight for weight in weights if weight is not None), None)

        def ones(rows: int) -> Batch:
            return backend.batches.map_tensors(
                lambda like: ops.ones((rows, *like.shape[1:]), like.dtype), given
            )

        return backend.batches.concatenate(
            [
                (*part[:2], ones(source.rows) if weight is None else weight)
                for source, part, weight in zip(sources, parts, weights, strict=True)
            ]
        )


def second_stage(
    task: ModelTask,
    training: Source,
    validation: Source | None,
    options: TrainingOptions,
    class_weight: Any,
) -> SecondStage | None:
    """Returns the second stage that a callback asks for, or raises ValueError if it can't run."""
    for callback in options.callbacks:
        if isinstance(callback, EarlyStopping) and callback.then:
            if not (
                isinstance(training, ArraySource)
                and isinstance(validation, ArraySource)
                and training.is_dense
            ):
                raise ValueError(
                    "EarlyStopping(then=...) needs the training and validation data as arrays."
                )
            return SecondStage(callback, task, training, validation, options, class_weight)
    return None
