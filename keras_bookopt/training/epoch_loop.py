"""The loop over epochs: training, validation and callbacks, in Keras's order."""

import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import keras
import numpy as np

from .. import backend
from ..backend.types import Batch, Logs, Plan
from ..compat.optimizers import moving_averages
from ..support.hashes import digest
from . import callback_needs
from .averaging import averaged_weights
from .sources import Block, Source
from .step_runner import StepRunner
from .task import Task

_EPOCHS_PER_CALL = 1024


class Position(NamedTuple):
    """How far training has come. With the variables, this is all that is needed to go on.

    Attributes:
        epoch: How many epochs are finished.
        step: How many steps of the next epoch are finished.
        stopped: Whether a callback has ended training.
        plan: How the steps have run.
        standstill: If a second-order optimizer can do no more, a hash of the variables that it
            stopped on, and its last logs.
    """

    epoch: int
    step: int = 0
    stopped: bool = False
    plan: Plan | None = None
    standstill: tuple[str, dict[str, Any]] | None = None


def as_numbers(logs: Logs) -> dict[str, Any]:
    """Puts Python numbers in place of scalar tensors, and arrays in place of the others."""
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    return {name: array.item() if array.ndim == 0 else array for name, array in arrays.items()}


def _has_nan_loss(logs: Logs) -> bool:
    return bool(np.isnan(np.asarray(logs.get("loss", 0.0), float)).any())


def _last_of_group(steps_done: int, group: int) -> int:
    """Returns the number that Keras gives `on_batch_end`, even if the group was cut short."""
    return math.ceil(steps_done / group) * group - 1


class EpochLoop:
    """Trains a task that has been built, for the length of one call of `fit` or `minimize`.

    Args:
        plan: None chooses from the step's operations and the device.
        seed: Decides the order of the rows.

    Attributes:
        logs: Those of the last epoch.
        on_pause: Is called at each position from which training could be resumed.
    """

    def __init__(
        self,
        task: Task,
        callbacks: keras.callbacks.CallbackList,
        training: Source,
        validation: Source | None,
        validation_freq: int | Container[int],
        plan: Plan | None,
        seed: int,
    ) -> None:
        self._task, self._callbacks, self._plan, self._seed = task, callbacks, plan, seed
        self._training, self._validation = training, validation
        self._validation_freq = validation_freq
        listed = callbacks.callbacks
        self._resamplers = [c for c in listed if isinstance(c, callback_needs.Resampler)]
        self._callbacks_may_act = callback_needs.need_each_epoch(listed)
        self._objective_may_change = callback_needs.may_change_objective(listed)
        self._sees_batches = {
            m: callback_needs.need_each_batch(listed, m) for m in ("train", "test")
        }
        self._swaps_averages = any(isinstance(c, keras.callbacks.SwapEMAWeights) for c in listed)
        self._epochs_share_calls = self._epochs_can_share_calls()
        self._epoch = self._step = self._epochs_to_skip = 0
        self._latest_block: Block | None = None
        self._earlier_plan: Plan | None = None
        self._standstill: tuple[str, dict[str, Any]] | None = None
        self.logs: dict[str, Any] | None = None
        self.on_pause: Callable[[Position], None] = lambda position: None
        self._make_runners()

    def _epochs_can_share_calls(self) -> bool:
        """Whether an epoch is one step, and nothing outside has to act between two of them."""
        validation = self._validation
        return (
            self._training.is_one_batch
            and (validation is None or (validation.is_one_batch and self._validation_freq == 1))
            and self._plan != "eager"
            and not self._task.has_custom_steps
            and not moving_averages(self._task.optimizer)
            and not self._callbacks_may_act
        )

    def _make_runners(self) -> None:
        task, second_order = self._task, self._task.second_order
        self._loops = task.compiled_loops()
        step = task.train_step(self._training)
        self.trial_runner = StepRunner(task, step, self._plan, check_finite=True)
        self._trainer = StepRunner(
            task,
            task.whole_epoch_step(step) if self._epochs_share_calls else step,
            self._plan,
            # A second-order optimizer never commits what is not finite.
            check_finite=second_order is None,
            logged_steps=_EPOCHS_PER_CALL if self._epochs_share_calls else 0,
            halted=second_order.halted if second_order else None,
        )
        if self._validation is not None:
            self._tester = StepRunner(task, task.test_step(), self._plan, check_finite=False)

    def _follow_changes(self) -> None:
        """Traces anew if a callback has compiled the model again or frozen a layer."""
        if self._task.compiled_loops() is not self._loops:
            self._earlier_plan, self._standstill = self.position.plan, None
            self._task.build(self._training)
            self._make_runners()

    @property
    def position(self) -> Position:
        plan = self._earlier_plan or self._trainer.plan
        stopped = bool(self._task.subject.stop_training)
        return Position(self._epoch, self._step, stopped, plan, self._standstill)

    def start_at(self, epoch: int) -> None:
        """Numbers the first epoch, as `initial_epoch` does."""
        self._epoch = epoch

    def resume_at(self, position: Position, epochs_trained: int) -> None:
        """Goes to a saved position. Restore the variables afterwards."""
        self._epoch, self._step, self._earlier_plan = position.epoch, position.step, position.plan
        self._task.subject.stop_training = position.stopped
        self._standstill = position.standstill
        self._epochs_to_skip = epochs_trained
        if position.step:
            # Restoring the variables undoes whatever a callback does here for the second time.
            self._callbacks.on_epoch_begin(position.epoch)

    def latest_batch(self) -> Batch:
        """Returns the batch of the last training step."""
        block = self._latest_block
        return self._training.example() if block is None else block.batch(block.stop - 1)

    def variables(self) -> list[Any]:
        """Returns the handle of every variable of the task, and of any other that a step uses."""
        block = self._whole_epochs(1) if self._epochs_share_calls else self._training.first_block()
        known = map(backend.tensors.handle, self._task.variables())
        handles = [*known, *self._trainer.loop(block).variables]
        return list({id(handle): handle for handle in handles}.values())

    def optimizer_outcome(self) -> tuple[str, str] | None:
        """Returns the status and the message of a second-order optimizer that has stopped."""
        second_order = self._task.second_order
        return second_order.outcome() if second_order else None

    def run(self, epochs: int) -> None:
        """Trains until so many epochs are finished, or until something stops it.

        Raises:
            Diverged: With the variables as they were before the step that diverged.
        """
        subject = self._task.subject
        if self._epoch < epochs and not subject.stop_training:
            self._skip_finished_epochs()
            self._compile_in_parallel()
        while self._epoch < epochs and not subject.stop_training and self._may_go_on():
            if self._epochs_share_calls:
                self._run_many_epochs(epochs)
            else:
                self._run_epoch()

    def _skip_finished_epochs(self) -> None:
        """Brings streams to where they were when the checkpoint was taken."""
        self._training.skip_epochs(self._epochs_to_skip)
        for epoch in range(self._epoch - self._epochs_to_skip, self._epoch):
            if self._validation is not None and self._validation_is_due(epoch):
                self._validation.reset()
                self._validation.skip_epochs(1)

    def _compile_in_parallel(self) -> None:
        """Full batches, a short one and validation each compile, mostly on a single core.

        What goes wrong here does so again in the first real call, which deals with it.
        """
        if self._epochs_share_calls:
            return
        runners = [(self._trainer, self._training)]
        runners += [] if self._validation is None else [(self._tester, self._validation)]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for runner, source in runners:
                for block in source.blocks_of_each_shape():
                    if work := runner.loop(block).compilation(block.data, block.rows):
                        pool.submit(work)

    def _may_go_on(self) -> bool:
        """Resamples if that is due, and returns whether another epoch could change anything."""
        second_order = self._task.second_order
        exhausted = second_order is not None and second_order.exhausted()
        if exhausted or self.optimizer_outcome() is None:
            for resampler in self._resamplers:
                if exhausted or (self._epoch and self._epoch % resampler.every == 0):
                    resampler.resample(self._epoch)
            if second_order and exhausted and self._resamplers:
                second_order.carry_on()
        running = self.optimizer_outcome() is None or self._waits_for_callbacks()
        return running and not self._task.subject.stop_training

    def _waits_for_callbacks(self) -> bool:
        """Whether the optimizer has stopped on an objective that a callback may yet change."""
        second_order = self._task.second_order
        return self._objective_may_change and bool(second_order and second_order.at_standstill())

    def _run_epoch(self) -> None:
        if not self._step:
            self._task.reset_metrics()
            self._callbacks.on_epoch_begin(self._epoch)
        if self._callbacks_may_act:
            self._follow_changes()
        logs = self._train_epoch()
        with averaged_weights(None if self._swaps_averages else self._task.optimizer):
            if self._validation is not None and self._validation_is_due(self._epoch):
                logs |= {f"val_{k}": value for k, value in self._validate(self._validation).items()}
            self._end_epoch(logs)
        if self._task.second_order and self._task.is_stale():
            self._follow_changes()  # The new optimizer is about to be asked whether it has stopped.
        self.on_pause(self.position)

    def _train_epoch(self) -> dict[str, Any]:
        """Takes no step if the optimizer has stopped and nothing has changed since."""
        if self._standstill and self._standstill[0] == self._state_digest():
            return dict(self._standstill[1])
        if (second_order := self._task.second_order) and second_order.outcome():
            second_order.carry_on()
        logs = self._run_pass("train", self._training)
        # An eager step may depend on more than variables, and a batch hook may change anything.
        may_skip = self._plan != "eager" and not self._sees_batches["train"]
        stands_still = may_skip and self._waits_for_callbacks()
        self._standstill = (self._state_digest(), dict(logs)) if stands_still else None
        return logs

    def _state_digest(self) -> str:
        """Hashes the variables that the objective depends on."""
        own = [*self._task.optimizer.variables, *self._task.metric_variables()]
        ignored = {id(backend.tensors.handle(variable)) for variable in own}
        return digest(backend.devices.read(v) for v in self.variables() if id(v) not in ignored)

    def _whole_epochs(self, stop: int) -> Block:
        sources = filter(None, (self._training, self._validation))
        return Block(tuple(source.example() for source in sources), None, self._epoch, stop)

    def _run_many_epochs(self, epochs: int) -> None:
        resamplings = [(self._epoch // c.every + 1) * c.every for c in self._resamplers]
        result = self._trainer.run_some(self._whole_epochs(min([epochs, *resamplings])))
        tables = as_numbers(result.logs)
        if self._validation is not None and np.isnan(tables["val_loss"]).any():
            self._tester.raise_hidden_fault(self._validation.first_block())
        for row in range(result.steps):
            self._callbacks.on_epoch_begin(self._epoch)
            self._end_epoch(as_numbers({name: table[row] for name, table in tables.items()}))
        self.on_pause(self.position)

    def _end_epoch(self, logs: dict[str, Any]) -> None:
        self._callbacks.on_epoch_end(self._epoch, logs)
        self.logs = logs
        self._epoch, self._step = self._epoch + 1, 0

    def _validation_is_due(self, epoch: int) -> bool:
        if isinstance(self._validation_freq, Container):
            return epoch + 1 in self._validation_freq
        return (epoch + 1) % self._validation_freq == 0

    def _validate(self, validation: Source) -> dict[str, Any]:
        validation.reset()
        self._task.subject.stop_evaluating = False
        self._callbacks.on_test_begin()
        self._task.reset_metrics()
        logs = self._run_pass("test", validation)
        self._callbacks.on_test_end(logs)
        return logs

    def _run_pass(self, mode: str, source: Source) -> dict[str, Any]:
        """Runs what is left of an epoch of training, or one evaluation, and returns its logs."""
        trains, watched = mode == "train", self._sees_batches[mode]
        begin = getattr(self._callbacks, f"on_{mode}_batch_begin")
        end = getattr(self._callbacks, f"on_{mode}_batch_end")
        # Callbacks that watch hear of each group of so many steps. The others hear of each call.
        group = self._task.steps_per_execution if watched else 1
        epoch, first = (self._epoch, self._step) if trains else (0, 0)
        done, in_group = first, False
        logs: Logs = {}
        with contextlib.closing(source.epoch(epoch, self._seed, not watched, first)) as blocks:
            for block in blocks:
                while block.start < block.stop:
                    if not in_group:
                        # Only before a step, so that a resumed epoch has one left for its logs.
                        if trains and done > first and source.resumes_mid_epoch:
                            self.on_pause(self.position)
                        begin(done)
                    at_most = group - done % group if watched else None
                    if trains:
                        steps, logs = self._train(block, at_most)
                    else:
                        steps, logs = self._test(block, at_most, logs)
                    done, block = done + steps, block.split(steps)[1]
                    in_group = done % group != 0 and done != source.steps
                    if not in_group:
                        end(_last_of_group(done, group), logs)
                    if self._is_cut_short(trains, in_group):
                        return as_numbers(self._task.epoch_logs(logs))
        if in_group:
            end(_last_of_group(done, group), logs)
        return as_numbers(self._task.epoch_logs(logs))

    def _train(self, block: Block, at_most: int | None) -> tuple[int, Logs]:
        """Makes one compiled call, and returns how many steps it took, with their logs."""
        if self._task.is_stale():
            self._follow_changes()
        if self._task.subject.stop_training:  # Keras looks at the flag only after a call.
            at_most = at_most or self._task.steps_per_execution
        result = self._trainer.run_some(block, at_most)
        self._step += result.steps
        self._latest_block = block.split(result.steps)[0]
        return result.steps, result.logs

    def _test(self, block: Block, at_most: int | None, logs: Logs) -> tuple[int, Logs]:
        """As `_train`. `logs` are those of the call before."""
        result = self._tester.run_some(block, at_most)
        if _has_nan_loss(result.logs) and not _has_nan_loss(logs):
            self._tester.raise_hidden_fault(block.split(result.steps)[0])
        return result.steps, result.logs

    def _is_cut_short(self, trains: bool, in_group: bool) -> bool:
        subject = self._task.subject
        if trains and self.optimizer_outcome() is not None:
            return True
        return not in_group and (subject.stop_training if trains else subject.stop_evaluating)
