"""The one loop that tries a step, checks it, commits it and names the outcome."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import keras
from keras import ops

from ...backend import Tensor
from ...compat.optimizers import OptimizerInternals
from ...objective import Objective, Point
from ...objective.base import widest_dtype
from ...support import checks, memory
from . import outcomes
from .controls import Control
from .numerics import choose, finite, limits, norm
from .outcomes import Reason

_FIRST_ORDER_ONLY = (
    "learning_rate",
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)

# So many steps without a new lowest loss or gradient count as one failure to move.
_IDLE_STEPS = 5
_FAILURES_TO_STOP = 3


class StepContext(NamedTuple):
    """What a method is told at the start of a step.

    Attributes:
        here: The current point, with the loss and gradient divided by `unit`.
        unit: The power of two nearest the first gradient. It makes the scale of the loss moot.
        same: Whether the objective and the weights are as the last step left them.
        failures: How many steps have failed since the last that made progress.
    """

    objective: Objective
    here: Point
    unit: Tensor
    same: Tensor
    failures: Tensor


class SecondOrderOptimizer(OptimizerInternals):
    """An optimizer that chooses its own step by evaluating the loss.

    It needs more than gradients, so it runs through `keras_bookopt.fit`, `attach`, `minimize` or
    `least_squares`. By default it goes on for as long as the precision allows progress.

    Args:
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: Evaluate a model's batch this many rows at a time. By default that is done
            when the batch is large and its rows are independent.
    """

    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that a subclass adds to `get_config`."""

    matrices: ClassVar[int] = 0
    """How many N-by-N matrices a step holds at once."""

    def __init__(
        self,
        *,
        gradient_tolerance: float | None = None,
        target_loss: float | None = None,
        chunk_size: int | None = None,
        name: str | None = None,
        **refused: Any,
    ) -> None:
        for argument in refused:
            if argument not in _FIRST_ORDER_ONLY:
                raise TypeError(f"{type(self).__name__} has no argument `{argument}`.")
            raise ValueError(
                f"{type(self).__name__} chooses its own step from the exact gradient, so it can't "
                f"honour `{argument}`. Leave it out. Weight penalties go on the layers, as in "
                "`kernel_regularizer`."
            )
        super().__init__(learning_rate=1.0, name=name)
        if gradient_tolerance is not None:
            gradient_tolerance = checks.number("gradient_tolerance", gradient_tolerance, at_least=0)
        self.gradient_tolerance = gradient_tolerance
        self.target_loss = (
            None if target_loss is None else checks.number("target_loss", target_loss)
        )
        self.chunk_size = None if chunk_size is None else checks.integer("chunk_size", chunk_size)

    def add_state(self) -> None:
        """Creates the method's variables with `new`, for `size` weights of `dtype`."""

    def control(self, now: StepContext) -> Control:
        """Chooses a direction, and returns what will decide how far to go."""
        raise NotImplementedError

    def learn(
        self, now: StepContext, control: Any, state: Any, there: Point, failed: Tensor
    ) -> None:
        """Updates the method's variables after a step, or resets them if it `failed`."""

    def new(self, name: str, *shape: int, dtype: str | None = None) -> keras.Variable:
        return self.add_variable(shape, dtype=dtype or self.dtype, name=name)

    def check_weights(self, weights: Sequence[Any]) -> None:
        """Refuses what the method can't train, before anything is allocated."""
        name = type(self).__name__
        if not weights:
            raise ValueError("There are no trainable weights.")
        for weight in weights:
            if not isinstance(weight, keras.Variable) or weight.dtype not in ("float32", "float64"):
                raise ValueError(
                    f"{name} trains float32 or float64 `keras.Variable`s, not {weight!r:.80}."
                )
            if weight.constraint is not None:
                raise ValueError(
                    f"{name} can't honour the constraint on '{weight.path}': projecting a step "
                    "would spoil its curvature. Use a penalty, or a first-order optimizer."
                )
        size = sum(math.prod(weight.shape) for weight in weights)
        memory.require(
            self.matrices * size**2,
            widest_dtype(weights),
            f"{name} on {size:,} weights",
            "Use LBFGS or NewtonCG, whose memory is linear in the weights.",
        )

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        # Keras builds with `trainable_variables`, so a saved model's optimizer loads alike.
        variables = list(variables)
        self.check_weights(variables)
        super().build(variables)
        self.size = sum(math.prod(weight.shape) for weight in variables)
        self.dtype = widest_dtype(variables)
        self.loss, self.gradient = self.new("loss"), self.new("gradient", self.size)
        self._unit = self.new("unit")
        self._records = self.new("lowest_loss_and_gradient", 2)
        self.evaluations = self.new("evaluations", dtype="int32")
        self._fingerprint, self._idle, self._failures, self._reason = (
            self.new(name, dtype="int32") for name in ("fingerprint", "idle", "failures", "reason")
        )
        self._trusted = self.new("trusted", dtype="int32")
        self._recent = self.new("recent_gradient")
        self.add_state()

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        raise ValueError(
            f"{type(self).__name__} needs the loss itself, and `apply` gives it only gradients. "
            "Use `keras_bookopt.fit(model, x, y)`, or `keras_bookopt.attach(model).fit(x, y)`; "
            "a loaded or cloned model must be attached again. For a function of your own, use "
            "`keras_bookopt.minimize`."
        )

    def step(self, objective: Objective) -> Tensor:
        """One iteration, line search included. Returns the loss at the weights that it leaves."""
        self.build(objective.weights)
        if list(map(id, objective.weights)) != list(map(id, self.weights_in_training)):
            raise ValueError(
                f"This {type(self).__name__} was built for other weights. After freezing or "
                "unfreezing a layer, compile the model with a new optimizer."
            )
        evaluate, fingerprint, complete = objective.traced()
        w = objective.current()
        same = ops.equal(fingerprint(w), self._fingerprint)
        reused = same & (self._trusted > 0) & complete
        cached = self.loss * 1, self.gradient * 1
        f, g = ops.cond(
            reused if complete else False, lambda: cached, lambda: tuple(evaluate(w)[1:3])
        )
        # No fingerprint covers the code of the loss, so a new run checks what the last one left.
        slack = float(limits(f).eps) ** 0.5
        same &= (ops.abs(f - cached[0]) <= slack * ops.abs(f)) | reused
        same &= (ops.max(ops.abs(g - cached[1])) <= slack * ops.max(ops.abs(g))) | reused
        f, g = choose(same, cached, (f, g))
        sound = finite(f, g)
        unit = self._choose_unit(g)
        state = [variable * 1 for variable in objective.changed]
        here = Point(w, f / unit, choose(sound, g / unit, 0.0), state)
        now = StepContext(objective, here, unit, same, choose(same, self._failures * 1, 0))
        control = self.control(now)

        def attempt(search: Any, _: Point, count: Tensor) -> tuple[Any, Point, Tensor]:
            step, search = control.step(search)
            trial = evaluate(w + choose(sound, step, 0.0))
            trial = trial._replace(f=trial.f / unit, g=trial.g / unit)
            search = control.judge(search, trial)
            return search._replace(done=search.done | ~sound), trial, count + 1

        search, there, count = ops.while_loop(
            lambda search, *_: ~search.done,
            attempt,
            (control.start(), here, 1 - ops.cast(reused, "int32")),
        )
        failed = self._take_stock(now, there, sound)
        self.learn(now, control, search, there, failed)
        objective.commit(there, sound)
        self.loss.assign(there.f * unit)
        self.gradient.assign(there.g * unit)
        self._fingerprint.assign(fingerprint(there.w))
        self._trusted.assign(1)
        self.evaluations.assign_add(count)
        self.calls.assign_add(1)
        return there.f * unit

    def _choose_unit(self, g: Tensor) -> Tensor:
        largest = ops.max(ops.abs(g))
        power = ops.power(ops.ones_like(largest) * 2, ops.round(ops.log2(largest)))
        unit = choose(self._unit > 0, self._unit * 1, choose(finite(power), power, 0.0))
        self._unit.assign(unit)
        return choose(unit > 0, unit, 1.0)

    def _take_stock(self, now: StepContext, there: Point, sound: Tensor) -> Tensor:
        """Records whether the step made progress, and why to stop if so. Returns if it failed."""
        here = now.here
        records = choose(now.same, self._records * 1, ops.stack([here.f, norm(here.g)]))
        latest = ops.stack([there.f, norm(there.g)])
        beaten = latest < records * ops.convert_to_tensor([1, 0.9], self.dtype)
        moved = ops.any(ops.not_equal(there.w, here.w))
        progress = moved & ops.any(beaten)
        idle = choose(progress | ~now.same, 0, self._idle + 1)
        failed = ~moved | (idle >= _IDLE_STEPS)
        failures = choose(progress | ~now.same, 0, self._failures * 1) + ops.cast(failed, "int32")
        self._records.assign(choose(beaten, latest, records))
        self._idle.assign(choose(failed, 0, idle))
        self._failures.assign(failures)

        # The largest gradient so far, scaled down as the loss has fallen since.
        largest, shrinkage = ops.max(ops.abs(there.g)), ops.abs(there.f / here.f)
        recent = ops.maximum(self._recent * 1, ops.max(ops.abs(here.g)))
        recent = recent * choose(shrinkage < 1, shrinkage, 1.0)
        self._recent.assign(recent)

        # One mini-batch or one dropout mask says nothing of the whole, so these need `same`.
        stuck = failures >= _FAILURES_TO_STOP
        reasons = {
            Reason.NO_DESCENT: stuck,
            Reason.PRECISION: stuck & outcomes.is_stationary(there, recent),
            Reason.ZERO_GRADIENT: now.same & failed & (largest < float(limits(largest).tiny)),
        }
        if self.gradient_tolerance is not None:
            reasons[Reason.TOLERANCE] = largest * now.unit <= self.gradient_tolerance
        if self.target_loss is not None:
            reasons[Reason.TARGET] = there.f * now.unit <= self.target_loss
        reasons |= {Reason.UNBOUNDED: outcomes.is_unbounded(there), Reason.NOT_FINITE: ~sound}
        code = ops.zeros((), "int32")
        for reason, holds in reasons.items():
            code = choose(holds, int(reason), code)
        self._reason.assign(code)
        return failed

    def halted(self) -> Tensor:
        return self._reason > 0

    def exhausted(self) -> bool:
        """Whether it has stopped for want of progress, which new sample points may bring."""
        stuck = (Reason.ZERO_GRADIENT, Reason.PRECISION, Reason.NO_DESCENT)
        return int(self._reason.numpy()) in stuck

    def at_standstill(self) -> bool:
        """Whether it has stopped where the gradient leads no further, short of any `target_loss`."""
        return self.exhausted() or int(self._reason.numpy()) == Reason.TOLERANCE

    def carry_on(self) -> None:
        """Forgets why the last run stopped, since the next may have another objective."""
        self._reason.assign(0)
        self._trusted.assign(0)

    def outcome(self) -> tuple[str, str] | None:
        """The status and a sentence, if the last step found a reason to stop."""
        reason = Reason(int(self._reason.numpy())) if self.built else Reason.RUNNING
        if reason is Reason.RUNNING:
            return None
        status, why = outcomes.EXPLANATIONS[reason]
        return status, (
            f"{type(self).__name__} {status} at step {int(self.calls.numpy()):,}, with loss "
            f"{float(self.loss.numpy()):.6g}: {why.format(dtype=self.dtype)}"
        )

    @property
    def learning_rate(self) -> Tensor:
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        raise ValueError(f"{type(self).__name__} chooses its own step, and has no rate to set.")

    def get_config(self) -> dict[str, Any]:
        names = ("name", "gradient_tolerance", "target_loss", "chunk_size", *self.settings)
        return {name: getattr(self, name) for name in names}
