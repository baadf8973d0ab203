"""The one loop that tries a step, checks it, commits it and names the outcome."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import keras
from keras import ops

from ...backend import Tensor, tensors
from ...compat.optimizers import UPDATE_HOOKS, OptimizerInternals
from ...objective import Objective, Point
from ...objective.base import widest_dtype
from ...support import checks, memory
from . import outcomes
from .controls import StepControl
from .numerics import all_finite, finfo, norm, select
from .outcomes import Reason
from .scales import Scales, evaluate_start, measure_scales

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

# This many steps without a new lowest loss or gradient count as one failed step.
_IDLE_STEPS_TO_FAIL = 5
# The last restart before a run stops is made with the measured scales of the weights.
FAILURES_TO_MEASURE_SCALES = 3
_FAILURES_TO_STOP = FAILURES_TO_MEASURE_SCALES + 1


class StepContext(NamedTuple):
    """What an optimizer knows at the start of a step.

    Attributes:
        objective: The loss as a function of the flat weights, with its second derivatives.
        start: The weights `w`, with the loss `f` and the gradient `g` divided by `loss_unit`.
        loss_unit: The power of two nearest the run's first gradient. Dividing by it makes the
            steps independent of the scale of the loss. What `objective` returns is not divided.
        unchanged: Whether the objective and the weights are as the last step left them. A new
            batch, new dropout masks or a callback that sets the weights make it false.
        failures: How many steps have failed since the last that made progress.
        scales: The scales of the weights, valid from `FAILURES_TO_MEASURE_SCALES` failures on.
    """

    objective: Objective
    start: Point
    loss_unit: Tensor
    unchanged: Tensor
    failures: Tensor
    scales: Scales


class StepResult(NamedTuple):
    """How a step ended.

    Attributes:
        end: The point that is kept, scaled as `StepContext.start` is.
        failed: Whether the step moved no weight, or several in a row have made no progress.
        control: What `step_control` returned.
        control_state: Its state after the last trial.
    """

    end: Point
    failed: Tensor
    control: Any
    control_state: Any


def _is_close(new: Tensor, old: Tensor) -> Tensor:
    """Returns whether two tensors agree in the first half of the digits of their largest entry."""
    tolerance = float(finfo(new).eps) ** 0.5
    return ops.max(ops.abs(new - old)) <= tolerance * ops.max(ops.abs(new))


class SecondOrderOptimizer(OptimizerInternals):
    """An optimizer that chooses its own step by evaluating the loss.

    It needs more than gradients, so it runs through `keras_bookopt.fit`, `attach`, `minimize` or
    `least_squares`. By default it goes on for as long as the precision allows progress.

    A subclass writes `step_control`, or `direction` if its base is `LineSearchOptimizer`. One that
    remembers anything between steps also writes `build_state` and `update_state`. These methods
    are traced, so they choose between tensors with `numerics.select`, not with `if`.

    Args:
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: Evaluate a model's batch this many rows at a time. By default that is done
            when the batch is large and its rows are independent.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.
    """

    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that a subclass adds to `get_config`."""

    dense_matrices: ClassVar[int] = 0
    """How many N-by-N matrices a step holds at once, for N weights."""

    def __init__(
        self,
        *,
        gradient_tolerance: float | None = None,
        target_loss: float | None = None,
        chunk_size: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        for argument in kwargs:
            if argument not in _FIRST_ORDER_ONLY:
                raise TypeError(f"{type(self).__name__} has no argument `{argument}`.")
            raise ValueError(
                f"{type(self).__name__} chooses its own step from the exact gradient, so it can't "
                f"honour `{argument}`. Leave it out. Weight penalties go on the layers, as in "
                "`kernel_regularizer`."
            )
        # TensorFlow keeps some memory for each new name of a variable, so names are not numbered.
        super().__init__(learning_rate=1.0, name=name or type(self).__name__.lower())
        self._refuse_unused_overrides()
        if gradient_tolerance is not None:
            gradient_tolerance = checks.number("gradient_tolerance", gradient_tolerance, at_least=0)
        self.gradient_tolerance = gradient_tolerance
        self.target_loss = (
            None if target_loss is None else checks.number("target_loss", target_loss)
        )
        self.chunk_size = None if chunk_size is None else checks.integer("chunk_size", chunk_size)

    def build_state(self) -> None:
        """Creates the method's variables with `add_state_variable`, for `self.size` weights."""

    def step_control(self, context: StepContext) -> StepControl:
        """Chooses a direction, and returns the object that will decide how far to go."""
        raise NotImplementedError

    def update_state(self, context: StepContext, result: StepResult) -> None:
        """Updates the method's variables after a step, or resets them if the step failed."""

    def add_state_variable(
        self, name: str, shape: tuple[int, ...] = (), dtype: str | None = None
    ) -> keras.Variable:
        """Returns a new variable of zeros, by default in the dtype of the weights."""
        return self.add_variable(shape, dtype=dtype or self.dtype, name=name)

    def _refuse_unused_overrides(self) -> None:
        hooks = ("apply", "apply_gradients", "scale_loss", *UPDATE_HOOKS)
        self.refuse_overrides(
            hooks, SecondOrderOptimizer, "Override `direction` or `step_control` instead."
        )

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
            self.dense_matrices * size**2,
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
        # Saved optimizers hold their variables in this order.
        self.loss = self.add_state_variable("loss")
        self.gradient = self.add_state_variable("gradient", (self.size,))
        self._loss_unit = self.add_state_variable("unit")
        self._lowest = self.add_state_variable("lowest_loss_and_gradient", (2,))
        self.evaluations = self.add_state_variable("evaluations", dtype="int32")
        self._fingerprint = self.add_state_variable("fingerprint", dtype="int32")
        self._idle_steps = self.add_state_variable("idle", dtype="int32")
        self._failures = self.add_state_variable("failures", dtype="int32")
        self._reason = self.add_state_variable("reason", dtype="int32")
        self._cache_is_trusted = self.add_state_variable("trusted", dtype="int32")
        self._recent_gradient = self.add_state_variable("recent_gradient")
        self.build_state()

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        raise self._needs_the_loss("apply")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        raise self._needs_the_loss("update_step")

    def _needs_the_loss(self, method: str) -> ValueError:
        return ValueError(
            f"{type(self).__name__} needs the loss itself, and `{method}` gives it only gradients. "
            "Use `keras_bookopt.fit(model, x, y)`, or `keras_bookopt.attach(model).fit(x, y)`; "
            "a loaded or cloned model must be attached again. For a function of your own, use "
            "`keras_bookopt.minimize`."
        )

    def step(self, objective: Objective) -> Tensor:
        """Takes one step, line search included, and returns the loss at the new weights."""
        self._refuse_unused_overrides()
        self.build(objective.weights)
        if list(map(id, objective.weights)) != list(map(id, self.weights_in_training)):
            raise ValueError(
                f"This {type(self).__name__} was built for other weights. After freezing or "
                "unfreezing a layer, compile the model with a new optimizer."
            )
        evaluate, fingerprint, fingerprint_is_complete = objective.traced()
        w = objective.current()

        # The last step ended by evaluating these weights, so its result can often be used again.
        unchanged = ops.equal(fingerprint(w), self._fingerprint)
        reused = unchanged & (self._cache_is_trusted > 0) & fingerprint_is_complete
        cached = tensors.read(self.loss), tensors.read(self.gradient)
        measures = unchanged & (self._failures >= FAILURES_TO_MEASURE_SCALES)
        f, g, nudged_g = evaluate_start(evaluate, w, cached, reused, measures)
        # No fingerprint covers the code of the loss, so a new run checks what the last one left.
        unchanged &= reused | (_is_close(f, cached[0]) & _is_close(g, cached[1]))
        f, g = select(unchanged, cached, (f, g))

        start_is_finite = all_finite(f, g)
        unit = self._settle_loss_unit(g)
        state = [tensors.read(variable) for variable in objective.changed]
        start = Point(w, f / unit, select(start_is_finite, g / unit, 0.0), state)
        failures = select(unchanged, tensors.read(self._failures), 0)
        measured = measure_scales(w, (nudged_g - g) / unit)
        context = StepContext(objective, start, unit, unchanged, failures, measured)
        control = self.step_control(context)

        def try_step(control_state: Any, _: Point, count: Tensor) -> tuple[Any, Point, Tensor]:
            step, control_state = control.propose(control_state)
            trial = evaluate(w + select(start_is_finite, step, 0.0))
            trial = trial._replace(f=trial.f / unit, g=trial.g / unit)
            control_state = control.assess(control_state, trial)
            done = control_state.done | ~start_is_finite
            return control_state._replace(done=done), trial, count + 1

        control_state, end, evaluations = ops.while_loop(
            lambda control_state, *_: ~control_state.done,
            try_step,
            (
                control.initial_state(),
                start,
                ops.cast(~reused, "int32") + ops.cast(measures, "int32"),
            ),
        )
        failed = self._record_progress(context, end)
        self._record_reason_to_stop(context, end, failed, start_is_finite)
        self.update_state(context, StepResult(end, failed, control, control_state))
        objective.commit(end, start_is_finite)
        self.loss.assign(end.f * unit)
        self.gradient.assign(end.g * unit)
        self._fingerprint.assign(fingerprint(end.w))
        self._cache_is_trusted.assign(1)
        self.evaluations.assign_add(evaluations)
        self.calls.assign_add(1)
        return end.f * unit

    def _settle_loss_unit(self, g: Tensor) -> Tensor:
        """Returns `StepContext.loss_unit`, which the first finite, nonzero gradient fixes."""
        largest = ops.max(ops.abs(g))
        power = ops.power(ops.ones_like(largest) * 2, ops.round(ops.log2(largest)))
        earlier = tensors.read(self._loss_unit)
        unit = select(earlier > 0, earlier, select(all_finite(power), power, 0.0))
        self._loss_unit.assign(unit)
        return select(unit > 0, unit, 1.0)

    def _record_progress(self, context: StepContext, end: Point) -> Tensor:
        """Counts idle and failed steps, and returns whether this step failed.

        Progress is a new lowest loss, or a gradient a tenth below the lowest so far.
        """
        start = context.start
        at_start, at_end = (ops.stack([point.f, norm(point.g)]) for point in (start, end))
        lowest = select(context.unchanged, tensors.read(self._lowest), at_start)
        is_lower = at_end < lowest * ops.convert_to_tensor([1, 0.9], self.dtype)
        moved = ops.any(ops.not_equal(end.w, start.w))
        resets_counts = (moved & ops.any(is_lower)) | ~context.unchanged
        idle_steps = select(resets_counts, 0, self._idle_steps + 1)
        failed = ~moved | (idle_steps >= _IDLE_STEPS_TO_FAIL)
        failures = select(resets_counts, 0, tensors.read(self._failures))
        self._lowest.assign(select(is_lower, at_end, lowest))
        self._idle_steps.assign(select(failed, 0, idle_steps))
        self._failures.assign(failures + ops.cast(failed, "int32"))

        # The largest gradient so far, scaled down as the loss has fallen since.
        recent = ops.maximum(tensors.read(self._recent_gradient), ops.max(ops.abs(start.g)))
        loss_ratio = ops.abs(end.f / start.f)
        self._recent_gradient.assign(recent * select(loss_ratio < 1, loss_ratio, 1.0))
        return failed

    def _record_reason_to_stop(
        self, context: StepContext, end: Point, failed: Tensor, start_is_finite: Tensor
    ) -> None:
        # One mini-batch or one dropout mask says nothing about the whole loss. So failures add up,
        # and a zero gradient counts, only while the objective is unchanged.
        is_stuck = self._failures >= _FAILURES_TO_STOP
        is_stationary = outcomes.is_stationary(end, tensors.read(self._recent_gradient))
        hides_a_slope = outcomes.hides_a_slope(end, context.scales)
        largest = ops.max(ops.abs(end.g))
        gradient_is_zero = largest < float(finfo(largest).tiny)
        reasons = {
            Reason.NO_DESCENT: is_stuck,
            Reason.PRECISION: is_stuck & is_stationary,
            Reason.BAD_SCALING: is_stuck & is_stationary & hides_a_slope,
            Reason.ZERO_GRADIENT: context.unchanged & failed & gradient_is_zero,
        }
        if self.gradient_tolerance is not None:
            reasons[Reason.TOLERANCE] = largest * context.loss_unit <= self.gradient_tolerance
        if self.target_loss is not None:
            reasons[Reason.TARGET] = end.f * context.loss_unit <= self.target_loss
        reasons[Reason.UNBOUNDED] = outcomes.is_unbounded(end)
        reasons[Reason.NOT_FINITE] = ~start_is_finite
        # Where several reasons hold, the last is reported.
        code = ops.zeros((), "int32")
        for reason, holds in reasons.items():
            code = select(holds, int(reason), code)
        self._reason.assign(code)

    def halted(self) -> Tensor:
        """Returns, as a tensor, whether the last step found a reason to stop."""
        return self._reason > 0

    def exhausted(self) -> bool:
        """Returns whether it stopped for lack of progress, which new sample points may bring."""
        stuck = (Reason.ZERO_GRADIENT, Reason.PRECISION, Reason.NO_DESCENT, Reason.BAD_SCALING)
        return int(self._reason.numpy()) in stuck

    def at_standstill(self) -> bool:
        """Returns whether it stopped for lack of progress, or at `gradient_tolerance`."""
        return self.exhausted() or int(self._reason.numpy()) == Reason.TOLERANCE

    def carry_on(self) -> None:
        """Forgets why the last run stopped, since the next may have another objective."""
        self._reason.assign(0)
        self._cache_is_trusted.assign(0)

    def outcome(self) -> tuple[str, str] | None:
        """Returns the status and a message, if the last step found a reason to stop."""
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
        raise ValueError(
            f"{type(self).__name__} chooses its own step, so it has no learning rate to set."
        )

    def get_config(self) -> dict[str, Any]:
        names = ("name", "gradient_tolerance", "target_loss", "chunk_size", *self.settings)
        return {name: getattr(self, name) for name in names}
