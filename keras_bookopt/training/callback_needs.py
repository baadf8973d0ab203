"""What callbacks need to see and may change, which decides how much one compiled call may do."""

from collections.abc import Callable, Iterable

import keras
from keras import callbacks as stock

from ..callbacks import Curvature, EarlyStopping, PassiveCallback
from ..callbacks.history import History
from ..compat.models import profiles_batches
from ..compat.optimizers import rate_setting
from ..optimizers.second_order.driver import SecondOrderOptimizer

Callbacks = Iterable[stock.Callback]

# These are matched by their exact type, since a subclass may do anything.
# `TerminateOnNaN` is passive because `fit` itself stops at a NaN, and then tells it.
_PASSIVE = (History, stock.History, stock.ProgbarLogger, stock.CSVLogger, stock.TerminateOnNaN)
_LEAVE_THE_OBJECTIVE_ALONE = (
    *(Curvature, EarlyStopping, stock.EarlyStopping),
    *(stock.ModelCheckpoint, stock.BackupAndRestore, stock.TensorBoard),
)


class Resampler(PassiveCallback):
    """Changes the objective every so many epochs, which may share a compiled call in between.

    Args:
        resample: Is called with the number of epochs so far.
    """

    def __init__(self, every: int, resample: Callable[[int], object]) -> None:
        super().__init__()
        self.every, self.resample = every, resample


def is_passive(callback: stock.Callback) -> bool:
    """Returns whether the callback only reads the logs."""
    return isinstance(callback, PassiveCallback) or type(callback) in _PASSIVE


def need_each_epoch(callbacks: Callbacks) -> bool:
    """Returns whether any callback must see the model between two epochs."""
    return not all(map(is_passive, callbacks))


def need_each_batch(callbacks: Callbacks, mode: str) -> bool:
    """Returns whether any callback must see each batch of `mode`, which is "train" or "test"."""
    hooks = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    hooks += ["on_batch_begin", "on_batch_end"] if mode == "train" else []
    return any(
        _overrides(c, hooks) and not is_passive(c) and not _acts_by_epoch(c) for c in callbacks
    )


def may_change_objective(callbacks: Callbacks) -> bool:
    """Returns whether any callback might change the loss or the weights in a later epoch."""
    return not all(is_passive(c) or type(c) in _LEAVE_THE_OBJECTIVE_ALONE for c in callbacks)


def _overrides(callback: stock.Callback, hooks: list[str]) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(stock.Callback, hook)
        for hook in hooks
    )


def _acts_by_epoch(callback: stock.Callback) -> bool:
    if type(callback) in (stock.ModelCheckpoint, stock.BackupAndRestore):
        return callback.save_freq == "epoch"
    if type(callback) is stock.TensorBoard:
        return callback.update_freq == "epoch" and not profiles_batches(callback)
    return False


def refuse_conflicts(callbacks: Callbacks, optimizer: keras.Optimizer | None) -> None:
    """Raises ValueError now for what Keras would fail on when a callback first acts."""
    for callback in callbacks:
        if not isinstance(callback, stock.ReduceLROnPlateau | stock.LearningRateScheduler):
            continue
        name = type(callback).__name__
        if isinstance(optimizer, SecondOrderOptimizer):
            raise ValueError(
                f"{name} sets the learning rate, but {type(optimizer).__name__} chooses its own "
                "step. Drop the callback."
            )
        if optimizer is not None and not isinstance(rate_setting(optimizer), keras.Variable):
            raise ValueError(
                f"{name} sets the learning rate, but the optimizer's rate follows "
                f"{type(rate_setting(optimizer)).__name__}. Give the optimizer a number as its "
                "`learning_rate`, or drop the callback."
            )
