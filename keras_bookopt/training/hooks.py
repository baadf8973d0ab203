"""What callbacks need to see, which decides how many steps one compiled call may run."""

from collections.abc import Callable, Iterable

import keras
from keras import callbacks as stock

from .. import keras_internals
from ..optimizers.second_order.driver import SecondOrderOptimizer
from .history import History

Callbacks = Iterable[stock.Callback]


class Passive(stock.Callback):
    """A callback that only reads the logs, and so may hear of steps and epochs late."""


class Periodic(Passive):
    """Changes the objective every so many epochs, which may share a compiled call in between."""

    def __init__(self, every: int, act: Callable[[int], object]) -> None:
        super().__init__()
        self.every, self.act = every, act


def _overrides(callback: stock.Callback, *hooks: str) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(stock.Callback, hook)
        for hook in hooks
    )


def is_passive(callback: stock.Callback) -> bool:
    # Exact types, since a subclass may do anything. `fit` itself stops at a NaN.
    readers = (History, stock.History, stock.ProgbarLogger, stock.CSVLogger, stock.TerminateOnNaN)
    return isinstance(callback, Passive) or type(callback) in readers


def _acts_by_epoch(callback: stock.Callback) -> bool:
    if type(callback) in (stock.ModelCheckpoint, stock.BackupAndRestore):
        return callback.save_freq == "epoch"
    return type(callback) is stock.TensorBoard and callback.update_freq == "epoch"


def need_each_batch(callbacks: Callbacks, mode: str) -> bool:
    """Whether a callback must see each batch of `mode`, which is "train" or "test"."""
    hooks = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    hooks += ["on_batch_begin", "on_batch_end"] if mode == "train" else []
    return any(
        _overrides(c, *hooks) and not is_passive(c) and not _acts_by_epoch(c) for c in callbacks
    )


def need_each_epoch(callbacks: Callbacks) -> bool:
    return not all(map(is_passive, callbacks))


def refuse_conflicts(callbacks: Callbacks, optimizer: keras.Optimizer | None) -> None:
    """Keras fails on these only when the callback first acts, perhaps hours into a run."""
    for callback in callbacks:
        sets_rate = isinstance(callback, stock.ReduceLROnPlateau | stock.LearningRateScheduler)
        if sets_rate and isinstance(optimizer, SecondOrderOptimizer):
            raise ValueError(
                f"{type(callback).__name__} sets the learning rate, but "
                f"{type(optimizer).__name__} chooses its own step. Drop the callback."
            )
        if sets_rate and optimizer is not None:
            rate = keras_internals.rate_setting(optimizer)
            if not isinstance(rate, keras.Variable):
                raise ValueError(
                    f"{type(callback).__name__} sets the learning rate, but the optimizer's rate "
                    f"follows {type(rate).__name__}. Give the optimizer a number as its "
                    "`learning_rate`, or drop the callback."
                )
