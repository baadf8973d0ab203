"""The loop over epochs: training, validation and callbacks, in Keras's order."""

import contextlib
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from .. import keras_internals
from ..backend.types import Plan
from . import averaging, hooks
from .runner import Runner
from .sources import Arrays, Block, Source

Logs = dict[str, Any]

_EPOCHS_PER_CALL = 1024


def _plain(logs: Logs) -> Logs:
    """Python numbers in place of scalar tensors."""
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    return {name: a.item() if a.ndim == 0 else a for name, a in arrays.items()}


def _of_validation(logs: Logs) -> Logs:
    return {f"val_{name}": value for name, value in logs.items()}


@dataclass
class Epochs:
    """One call of `fit`. `epoch` and `step` say how far it has come."""

    model: keras.Model
    callbacks: keras.callbacks.CallbackList
    training: Source
    validation: Source | None
    validation_freq: int | Container[int]
    plan: Plan | None

    def __post_init__(self) -> None:
        self.epoch = self.step = 0
        self.logs: Logs | None = None
        self.trainer = self._runner(self.model.train_step, guarded=True)
        self._tester = self._runner(self.model.test_step, guarded=False)

    def _runner(self, step: Callable[..., Any], guarded: bool) -> Runner:
        return Runner(self.model, step, identity=step, plan=self.plan, guarded=guarded)

    def run(self, first: int, last: int) -> None:
        self.epoch = first
        if self._epochs_can_share_a_call():
            self._run_together(last)
            return
        while self.epoch < last and not self.model.stop_training:
            self.model.reset_metrics()
            self.callbacks.on_epoch_begin(self.epoch)
            logs = self._pass("train", self.trainer, self.training)
            swaps = any(
                isinstance(c, keras.callbacks.SwapEMAWeights) for c in self.callbacks.callbacks
            )
            with averaging.averaged_weights(None if swaps else self.model.optimizer):
                if self._validates():
                    logs |= _of_validation(self._validate())
                self._end_epoch(logs)

    def _end_epoch(self, logs: Logs) -> None:
        self.callbacks.on_epoch_end(self.epoch, logs)
        self.logs = logs
        self.epoch, self.step = self.epoch + 1, 0

    def _validates(self) -> bool:
        if isinstance(self.validation_freq, int):
            return self.validation is not None and (self.epoch + 1) % self.validation_freq == 0
        return self.validation is not None and self.epoch + 1 in self.validation_freq

    def _validate(self) -> Logs:
        assert self.validation is not None
        self.model.stop_evaluating = False
        self.callbacks.on_test_begin()
        self.model.reset_metrics()
        logs = self._pass("test", self._tester, self.validation)
        self.callbacks.on_test_end(logs)
        return logs

    def _pass(self, mode: str, runner: Runner, source: Source) -> Logs:
        """One epoch of training, or one evaluation."""
        training = mode == "train"
        begin = getattr(self.callbacks, f"on_{mode}_batch_begin")
        end = getattr(self.callbacks, f"on_{mode}_batch_end")
        watched = hooks.need_each_batch(self.callbacks.callbacks, mode)
        at_most = self.model.steps_per_execution if watched else None
        done, logs = 0, {}
        with contextlib.closing(source.epoch(self.epoch if training else 0, not watched)) as blocks:
            for block in blocks:
                calls, left = runner.run(block, at_most), block.stop - block.start
                while left:
                    begin(done)
                    outcome = next(calls)
                    done, left, logs = done + outcome.steps, left - outcome.steps, outcome.logs
                    self.step = done if training else self.step
                    end(done - 1, logs)
                    if self.model.stop_training if training else self.model.stop_evaluating:
                        return self._summary(runner, logs)
        return self._summary(runner, logs)

    def _summary(self, runner: Runner, logs: Logs) -> Logs:
        """As in Keras, metrics replace the last step's logs where their names agree."""
        if not keras_internals.has_stock_steps(self.model):
            metrics = self.model.get_metrics_result()
            logs = metrics if metrics.keys() == logs.keys() else logs
        return _plain(logs)

    def _epochs_can_share_a_call(self) -> bool:
        """Whether an epoch is one step, and nothing outside has to act between two of them."""
        return (
            self.training.whole
            and (self.validation is None or (self.validation.whole and self.validation_freq == 1))
            and self.plan != "eager"
            and keras_internals.has_stock_steps(self.model)
            and not keras_internals.moving_averages(self.model.optimizer)
            and not hooks.need_each_epoch(self.callbacks.callbacks)
        )

    def _run_together(self, last: int) -> None:
        model = self.model
        train_step, test_step = model.train_step, model.test_step

        def epoch(data: tuple[Any, ...]) -> Logs:
            model.reset_metrics()
            logs = train_step(data[0])
            for batch in data[1:]:
                model.reset_metrics()
                logs |= _of_validation(test_step(batch))
            return logs

        self.trainer = Runner(
            model,
            epoch,
            identity=(train_step, test_step),
            plan=self.plan,
            guarded=True,
            record=_EPOCHS_PER_CALL,
        )
        data = tuple(s.data for s in (self.training, self.validation) if isinstance(s, Arrays))
        for outcome in self.trainer.run(Block(data, None, self.epoch, last)):
            tables = _plain(outcome.logs)
            for row in range(outcome.steps):
                self.callbacks.on_epoch_begin(self.epoch)
                self._end_epoch(_plain({name: table[row] for name, table in tables.items()}))
