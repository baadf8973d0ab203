"""The loop over epochs: training, validation and callbacks, in Keras's order."""

import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from .. import keras_internals
from ..backend.types import Plan, Step
from . import averaging, hooks, steps
from .metric_reset import MetricReset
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


@dataclass(frozen=True)
class _WholeEpoch:
    """An epoch of one batch, with its validation, as a single step."""

    model: keras.Model
    train_step: Step

    def __call__(self, data: tuple[Any, ...]) -> Logs:
        self.model.reset_metrics()
        logs = self.train_step(data[0])
        for batch in data[1:]:
            self.model.reset_metrics()
            logs |= _of_validation(steps.KerasStep(self.model, trains=False)(batch))
        return logs


@dataclass
class Epochs:
    """One call of `fit`.

    `epoch` and `step` say how far it has come. `pause` is called wherever they and the
    variables are all that is needed to go on.
    """

    model: keras.Model
    callbacks: keras.callbacks.CallbackList
    training: Source
    validation: Source | None
    validation_freq: int | Container[int]
    plan: Plan | None
    epoch: int = 0
    step: int = 0
    logs: Logs | None = None
    pause: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        model, self._listeners = self.model, self.callbacks.callbacks
        self.driver = steps.second_order(model)
        self._periodic = [c for c in self._listeners if isinstance(c, hooks.Periodic)]
        self._together = self._epochs_can_share_a_call()
        step = steps.train_step_of(model, self.training.example)
        self.probe = Runner(model, step, plan=self.plan, guarded=True)
        # The driver of a second-order optimizer never commits what is not finite.
        self.trainer = Runner(
            model,
            _WholeEpoch(model, step) if self._together else step,
            plan=self.plan,
            guarded=self.driver is None,
            record=_EPOCHS_PER_CALL if self._together else 0,
            halted=self.driver.halted if self.driver else None,
        )
        self._reset_metrics = MetricReset(model)
        self._test_step = steps.KerasStep(model, trains=False)
        self._tester = Runner(model, self._test_step, plan=self.plan, guarded=False)

    def _epochs_can_share_a_call(self) -> bool:
        """Whether an epoch is one step, and nothing outside has to act between two of them."""
        return (
            self.training.whole
            and (self.validation is None or (self.validation.whole and self.validation_freq == 1))
            and self.plan != "eager"
            and not steps.has_own_steps(self.model)
            and not keras_internals.moving_averages(self.model.optimizer)
            and not hooks.need_each_epoch(self._listeners)
        )

    def _all_data(self) -> tuple[Any, ...]:
        return tuple(s.data for s in (self.training, self.validation) if isinstance(s, Arrays))

    def variables(self) -> list[Any]:
        """Every variable that a step uses, the model's or not."""
        block = Block(self._all_data()) if self._together else self.training.first_block()
        return self.trainer.variables(block)

    def outcome(self) -> tuple[str, str] | None:
        """Why a second-order optimizer has stopped, if it has."""
        return self.driver.outcome() if self.driver else None

    def _compile_side_by_side(self) -> None:
        """Full batches, a short one and validation each compile, mostly on a single core.

        What goes wrong here does so again in the first real call, which deals with it.
        """
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for runner, source in ((self.trainer, self.training), (self._tester, self.validation)):
                for block in source.kinds_of_block() if isinstance(source, Arrays) else ():
                    if work := runner.compilation(block):
                        pool.submit(work)

    def run(self, last: int) -> None:
        if self.epoch < last and not self.model.stop_training and not self._together:
            self._compile_side_by_side()
        while self.epoch < last and not self.model.stop_training and self._may_go_on():
            if self._together:
                self._run_together(last)
            else:
                self._run_one()

    def _may_go_on(self) -> bool:
        exhausted = self.driver is not None and self.driver.exhausted()
        if self.outcome() is not None and not exhausted:
            return False
        for callback in self._periodic:
            if exhausted or (self.epoch and self.epoch % callback.every == 0):
                callback.act(self.epoch)
        if exhausted and self._periodic:
            self.model.optimizer.carry_on()
        return self.outcome() is None and not self.model.stop_training

    def _run_one(self) -> None:
        if not self.step:
            self._reset_metrics()
            self.callbacks.on_epoch_begin(self.epoch)
        if hooks.need_each_epoch(self._listeners):
            self.trainer.refresh()
        logs = self._pass("train", self.trainer, self.training)
        swaps = any(isinstance(c, keras.callbacks.SwapEMAWeights) for c in self._listeners)
        with averaging.averaged_weights(None if swaps else self.model.optimizer):
            if self._validates():
                logs |= _of_validation(self._validate())
            self._end_epoch(logs)
        self.pause()

    def _run_together(self, last: int) -> None:
        stop = min([last, *((self.epoch // c.every + 1) * c.every for c in self._periodic)])
        for outcome in self.trainer.run(Block(self._all_data(), None, self.epoch, stop)):
            tables = _plain(outcome.logs)
            for row in range(outcome.steps):
                self.callbacks.on_epoch_begin(self.epoch)
                self._end_epoch(_plain({name: table[row] for name, table in tables.items()}))
            self.pause()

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
        self._reset_metrics()
        logs = self._pass("test", self._tester, self.validation)
        if self._tester.plan == "xla" and math.isnan(logs.get("loss", 0)):
            # XLA turns some faults, such as a label out of range, into NaN. A graph names them.
            self._reset_metrics()
            in_graph = Runner(self.model, self._test_step, plan="graph", guarded=False)
            self._pass("test", in_graph, self.validation)
        self.callbacks.on_test_end(logs)
        return logs

    def _pass(self, mode: str, runner: Runner, source: Source) -> Logs:
        """What is left of an epoch of training, or one evaluation."""
        training = mode == "train"
        begin = getattr(self.callbacks, f"on_{mode}_batch_begin")
        end = getattr(self.callbacks, f"on_{mode}_batch_end")
        watched = hooks.need_each_batch(self._listeners, mode)
        at_most = self.model.steps_per_execution if watched else None
        epoch, first = (self.epoch, self.step) if training else (0, 0)
        done, logs = first, {}
        with contextlib.closing(source.epoch(epoch, not watched, first)) as blocks:
            for block in blocks:
                calls, left = runner.run(block, at_most), block.stop - block.start
                while left:
                    # Only before a step, so that a resumed epoch has one left to give its logs.
                    if training and done > first and isinstance(source, Arrays):
                        self.pause()
                    begin(done)
                    outcome = next(calls)
                    done, left, logs = done + outcome.steps, left - outcome.steps, outcome.logs
                    self.step = done if training else self.step
                    end(done - 1, logs)
                    if self._interrupted(training):
                        return self._summary(logs)
        return self._summary(logs)

    def _interrupted(self, training: bool) -> bool:
        if training:
            return self.model.stop_training or self.outcome() is not None
        return self.model.stop_evaluating

    def _summary(self, logs: Logs) -> Logs:
        """As in Keras, metrics replace the last step's logs where their names agree."""
        if steps.has_own_steps(self.model):
            metrics = self.model.get_metrics_result()
            logs = metrics if metrics.keys() == logs.keys() else logs
        return _plain(logs)
