"""Short training runs on a copy of a model's variables, at a range of learning rates."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from .. import backend, optimizers
from ..backend import Tensor
from ..backend.scopes import VariableScope
from ..backend.types import Logs, LoopSpec
from ..objective import ModelObjective
from ..objective.surface import count_rows, rows_between
from . import optimizer_settings, scores
from .scores import NEARLY_PERFECT, Score

FULL_TRIAL_STEPS = 300
"""The length of a trial, unless the model is too large for that."""

# A trial runs in this many parts, after each of which the loss is checked and the rate is set.
_PARTS = 10
_WARM_UP_PARTS = 3
# A loss wanders at a high learning rate, so a trial's result is the median over its last parts.
_SCORED_PARTS = 3
# The rates that are tried are powers of ten.
_LOWEST_EXPONENT, _FIRST_EXPONENT, _HIGHEST_EXPONENT = -12, -4, 1


class Trial(NamedTuple):
    """How one trial ended. Its losses are infinite if it diverged.

    Attributes:
        learning_rate: The rate that it used. Of several optimizers, the highest.
        loss: The loss on rows that it trained on.
        constant_loss: The loss of predicting its mean output for all of those rows.
        held_out_loss: The loss on rows that it did not train on.
        held_out_constant_loss: The loss of predicting its mean output for all of those.
    """

    learning_rate: float
    loss: float
    constant_loss: float
    held_out_loss: float
    held_out_constant_loss: float


class RateSearch(NamedTuple):
    """Trials that start from the same weights and differ only in their learning rate.

    Attributes:
        from_initial_weights: Whether they started again, instead of from the present weights.
        steps: The length of each.
        start_loss: The loss before their first step.
        own: The trial at the optimizer's own rate. None for a second-order optimizer, which has
            no rate, and for which the trials use Adam.
        trials: All the trials, by rising learning rate.
    """

    from_initial_weights: bool
    steps: int
    start_loss: float
    own: Trial | None
    trials: list[Trial]


class TrialTrainer:
    """Trains copies of a model's variables with copies of its optimizers.

    Args:
        model: A compiled and built model, which stays as it is.
        rows: Training rows in random order. The last quarter is held out.
        batch_size: The number of rows in a step.
        steps: The length of a trial.
        scored_rows: The most rows on which a loss is measured.
        seed: Decides which rows go into which batch.
    """

    def __init__(
        self,
        model: keras.Model,
        rows: Any,
        batch_size: int,
        steps: int,
        scored_rows: int,
        seed: int,
    ) -> None:
        self._model, self._steps = model, steps
        self._originals = list({id(v): v for v in [*model.variables, *model.weights]}.values())
        self._copies = {id(variable): _copy_of(variable) for variable in self._originals}
        self._weights = [self._copies[id(weight)] for weight in model.trainable_weights]
        self._copy_optimizers()

        total = count_rows(rows)
        count = total - total // 4
        self._training = rows_between(rows, 0, count)
        self._scored = rows_between(rows, 0, min(count, scored_rows))
        self._held_out = self._scored
        if total - count > 1:
            self._held_out = rows_between(rows, count, count + scored_rows)
        batch_size = min(batch_size, count)
        rng = np.random.default_rng(seed)
        batches = [rng.choice(count, batch_size, replace=False) for _ in range(steps)]
        self._batches = backend.batches.to_device(np.stack(batches))

        state = [v for optimizer in self._positions for v in optimizer.variables]
        self._variables = [*self._copies.values(), *state]
        self._start = [variable.numpy() for variable in self._variables]
        self._compiled_losses = backend.compiler.compile_function(self._losses)
        self._loop = backend.compiler.loop(
            LoopSpec(
                step=self._step,
                data_spec=backend.batches.spec_of(self._training),
                rows_shape=(steps, batch_size),
                plan="graph",
                variables=self._variables,
                check_finite=False,
                unchecked=(),
            )
        )

    def _copy_optimizers(self) -> None:
        """Copies each optimizer, and notes its weights and its rate relative to the highest."""
        assigned = optimizer_settings.optimizer_of_each_weight(self._model)
        self._has_own_rate = bool(assigned)
        if not assigned:
            adam = optimizers.Adam(name="adam")
            assigned = [adam for _ in self._weights]
        peaks = {o: optimizer_settings.peak_learning_rate(o) for o in dict.fromkeys(assigned)}
        self._own_rate = max(peaks.values())
        self._warms_up = any(
            (schedule := optimizer_settings.schedule_of(optimizer)) and schedule(0) < peak
            for optimizer, peak in peaks.items()
        )
        self._positions: dict[keras.Optimizer, list[int]] = {}
        self._shares: dict[keras.Optimizer, float] = {}
        for optimizer, peak in peaks.items():
            copy = optimizer_settings.fresh_copy(optimizer)
            self._positions[copy] = [i for i, own in enumerate(assigned) if own is optimizer]
            self._shares[copy] = peak / self._own_rate if self._own_rate else 1.0
            copy.build([self._weights[i] for i in self._positions[copy]])

    def _values(self) -> list[Tensor]:
        return [backend.tensors.read(copy) for copy in self._copies.values()]

    def _step(self, batch: Any) -> Logs:
        values = list(zip(self._originals, self._values(), strict=True))
        objective = ModelObjective(self._model, batch)
        changed: list[keras.Variable] = []

        def loss_and_state(weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            with VariableScope([*values, *zip(objective.weights, weights, strict=True)]) as scope:
                loss = objective.loss(batch)
            changed[:] = [variable for variable in scope.assigned if id(variable) in self._copies]
            return loss, [scope.get_current_value(variable) for variable in changed]

        weights = [backend.tensors.read(weight) for weight in self._weights]
        loss, state, gradients = backend.calculus.pull_back(loss_and_state, weights)
        for variable, value in zip(changed, state, strict=True):
            self._copies[id(variable)].assign(value)
        gradients = [
            ops.zeros_like(weight) if gradient is None else backend.tensors.to_dense(gradient)
            for weight, gradient in zip(weights, gradients, strict=True)
        ]
        for optimizer, positions in self._positions.items():
            optimizer.apply(
                [gradients[i] for i in positions], [self._weights[i] for i in positions]
            )
        return {"loss": loss}

    def _losses(self, values: list[Tensor], batch: Any) -> tuple[Tensor, Tensor]:
        # A trial is too short for batch norm's moving statistics to settle.
        with VariableScope(zip(self._originals, values, strict=True)):
            return scores.evaluate(self._model, batch, batch_statistics=True)[:2]

    def _measure(self) -> list[float]:
        values = self._values()
        trained_on = self._compiled_losses(values, self._scored)
        held_out = self._compiled_losses(values, self._held_out)
        return [np.asarray(value, float).item() for value in (*trained_on, *held_out)]

    def _reset(self, weights: Sequence[np.ndarray] | None) -> None:
        for variable, value in zip(self._variables, self._start, strict=True):
            variable.assign(value)
        for variable, value in zip(self._weights, weights or (), strict=False):
            variable.assign(value)

    def _trial(self, learning_rate: float, weights: Sequence[np.ndarray] | None) -> Trial:
        self._reset(weights)
        diverged = Trial(learning_rate, math.inf, math.inf, math.inf, math.inf)
        measured = []
        for part in range(_PARTS):
            warm_up = min((part + 1) / _WARM_UP_PARTS, 1) if self._warms_up else 1
            for optimizer, share in self._shares.items():
                optimizer.learning_rate = float(learning_rate * share * warm_up)
            start, stop = part * self._steps // _PARTS, (part + 1) * self._steps // _PARTS
            logs = self._loop.run(self._training, self._batches, start, stop).logs
            if not np.isfinite(np.asarray(logs["loss"], float)).all():
                return diverged
            if part >= _PARTS - _SCORED_PARTS:
                measured.append(self._measure())
        if not np.isfinite(measured).all():
            return diverged
        return Trial(learning_rate, *np.median(measured, axis=0).tolist())

    def search(self, initial_weights: Sequence[np.ndarray] | None, score: Score) -> RateSearch:
        """Tries the optimizer's own rate, and then the powers of ten that might do far better.

        Args:
            initial_weights: The trainable weights to start from, or None for the present ones.
            score: The model's own, which gives the scale of its losses.
        """
        self._reset(initial_weights)
        start_loss = self._measure()[0]
        own, improvement, highest_rate = None, 0.0, math.inf
        if self._has_own_rate:
            own = self._trial(self._own_rate, initial_weights)
            improvement = score.with_better_constant(own.constant_loss).improvement(own.loss)
            # A rate that halves both the constant's loss and the starting one is not far too low.
            if 1 - improvement < min(1, 1 - score.improvement(start_loss)) / 2:
                highest_rate = own.learning_rate
        trials = [] if own is None else [own]
        if not improvement > NEARLY_PERFECT:
            trials += self._powers_of_ten(initial_weights, highest_rate, own)
        return RateSearch(initial_weights is not None, self._steps, start_loss, own, sorted(trials))

    def _powers_of_ten(
        self, weights: Sequence[np.ndarray] | None, highest_rate: float, own: Trial | None
    ) -> list[Trial]:
        """Goes up from a low rate until a trial diverges, and then down while lower is better."""
        trials = [self._trial(10.0**_FIRST_EXPONENT, weights)]
        for exponent in range(_FIRST_EXPONENT + 1, _HIGHEST_EXPONENT + 1):
            if trials[-1].loss == math.inf or 10.0**exponent > highest_rate / 2:
                break
            trials.append(self._trial(10.0**exponent, weights))
        for exponent in range(_FIRST_EXPONENT - 1, _LOWEST_EXPONENT - 1, -1):
            lowest, *others = trials
            if own is not None and own.learning_rate > lowest.learning_rate:
                others.append(own)
            if lowest.loss < math.inf and any(other.loss <= lowest.loss for other in others):
                break
            trials.insert(0, self._trial(10.0**exponent, weights))
        return trials


def _copy_of(variable: keras.Variable) -> keras.Variable:
    copy = keras.Variable(
        variable.numpy(), dtype=variable.dtype, trainable=variable.trainable, name=variable.name
    )
    copy.constraint = variable.constraint
    return copy
