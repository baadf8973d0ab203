"""Step controls, which decide how far to go: a line search, a full step, or adaptive damping.

A control changes no variable. The driver asks it to `propose` a step, evaluates the loss there
and lets it `assess` the result, until the state is `done`. The point evaluated last is the one
that is kept, so a control that gives up proposes its best step once more, which may be zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from keras import ops

from ...backend import Tensor
from ...objective import Point
from .numerics import all_finite, any_nonzero, constant, dot, finfo, loss_change, select

_MAX_TRIALS = 40


class StepControl(Protocol):
    """Its state is a named tuple of tensors, with a boolean field `done`."""

    def initial_state(self) -> Any:
        """Returns the state before the first trial."""

    def propose(self, state: Any) -> tuple[Tensor, Any]:
        """Returns the change in the weights to try next, and the state."""

    def assess(self, state: Any, trial: Point) -> Any:
        """Returns the next state, given the loss and the gradient at the proposed point."""


def _zero_count() -> Tensor:
    return ops.zeros((), "int32")


def _false() -> Tensor:
    return ops.convert_to_tensor(False)


class LinePoint(NamedTuple):
    """A step length, how much the loss has risen there, and its slope along the line."""

    length: Tensor
    rise: Tensor
    slope: Tensor


class WolfeState(NamedTuple):
    """The state of a `WolfeSearch`.

    Attributes:
        length: The step length to try, as a multiple of the direction.
        best: The lowest point so far that meets the sufficient-decrease condition.
        other: The other end of the interval that brackets a minimum. At first it is at infinity.
        is_last: Whether the search has given up, so that the next trial is kept in any case.
    """

    length: Tensor
    best: LinePoint
    other: LinePoint
    trials: Tensor
    is_last: Tensor
    done: Tensor


def _cubic_minimum(a: LinePoint, b: LinePoint) -> Tensor:
    """Returns where the cubic through two points is lowest (Nocedal and Wright, eq. 3.59).

    The result is a fraction of the way from `a` to `b`, or NaN if the cubic has no minimum.
    """
    width = b.length - a.length
    slope_a, slope_b = a.slope * width, b.slope * width
    d1 = slope_a + slope_b - 3 * (b.rise - a.rise)
    # Dividing by `scale` keeps the squares from overflowing.
    scale = ops.abs(d1) + ops.abs(slope_a) + ops.abs(slope_b)
    d2 = scale * ops.sqrt(ops.square(d1 / scale) - (slope_a / scale) * (slope_b / scale))
    return 1 - (slope_b + d2 - d1) / (slope_b - slope_a + 2 * d2)


class WolfeSearch:
    """Finds a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5).

    Args:
        start: The point to search from.
        direction: The first step to try. One that is not finite or leads uphill counts as zero.
        c1: The constant of the sufficient-decrease condition.
        c2: The constant of the curvature condition.
        last_decrease: How much the previous step lowered the loss. If given, the first trial is
            shortened when it predicts a far larger decrease.
    """

    def __init__(
        self, start: Point, direction: Tensor, c1: float, c2: float, last_decrease: Tensor = None
    ) -> None:
        slope = dot(start.g, direction)
        self._is_descent = all_finite(slope) & (slope <= 0) & any_nonzero(direction)
        self._start, self._slope, self._c1, self._c2 = start, slope, c1, c2
        self.direction = select(self._is_descent, direction, 0.0)
        self._first_length = ops.ones_like(slope)
        if last_decrease is not None:
            # Nocedal and Wright, eq. 3.60: the minimum of a parabola that falls as far again.
            length = ops.clip(2.02 * last_decrease / -slope, 0.05, 1)
            self._first_length = select((last_decrease > 0) & all_finite(length), length, 1.0)
        # A step shorter than this is lost in the rounding of every weight.
        weight_sizes = ops.abs(start.w) + float(finfo(slope).tiny) ** 0.5
        relative_changes = ops.abs(self.direction) / weight_sizes
        self._min_length = float(finfo(slope).eps) / 2 / ops.max(relative_changes)

    def initial_state(self) -> WolfeState:
        zero = constant(0.0, self._slope)
        return WolfeState(
            length=self._first_length,
            best=LinePoint(zero, zero, self._slope),
            other=LinePoint(constant(float("inf"), zero), zero, zero),
            trials=_zero_count(),
            is_last=~self._is_descent,
            done=_false(),
        )

    def propose(self, state: WolfeState) -> tuple[Tensor, WolfeState]:
        return state.length * self.direction, state

    def assess(self, state: WolfeState, trial: Point) -> WolfeState:
        length, best, other = state.length, state.best, state.other
        tried = LinePoint(length, loss_change(self._start, trial), dot(trial.g, self.direction))
        too_short = length < self._min_length
        improves = (tried.rise <= self._c1 * length * self._slope) & (tried.rise < best.rise)
        # A step that moved no weight says nothing, so the search goes on outwards from it.
        improves |= too_short & ~all_finite(other.length)
        meets_wolfe = improves & ~too_short & (ops.abs(tried.slope) <= -self._c2 * self._slope)
        past_minimum = select(other.length > best.length, tried.slope > 0, tried.slope < 0)
        new_best = select(improves, tried, best)
        new_other = select(improves, select(past_minimum, best, other), tried)

        # Interpolate within the bracket if there is one, and otherwise extrapolate.
        is_bracketed = all_finite(new_other.length)
        a, b = select(is_bracketed, (new_best, new_other), (best, tried))
        fraction = _cubic_minimum(a, b)
        interpolated = select(all_finite(fraction), ops.clip(fraction, 0.05, 0.9), 0.1)
        extrapolated = select(fraction > 1, ops.clip(fraction, 1.1, 10), 10.0)
        fraction = select(is_bracketed, interpolated, extrapolated)
        next_length = a.length + (b.length - a.length) * fraction

        min_width = self._min_length + new_best.length * 1e-4
        gives_up = ops.abs(new_other.length - new_best.length) < min_width
        gives_up |= state.trials >= _MAX_TRIALS
        done = state.is_last | meets_wolfe | (gives_up & improves)
        length = select(done, length, select(gives_up, new_best.length, next_length))
        return WolfeState(length, new_best, new_other, state.trials + 1, gives_up, done)


class FullStepState(NamedTuple):
    length: Tensor
    trials: Tensor
    done: Tensor


class FullStep:
    """Takes the step as given, uphill too, and halves it only to keep the loss finite."""

    def __init__(self, step: Tensor) -> None:
        self._step = select(all_finite(step), step, 0.0)

    def initial_state(self) -> FullStepState:
        return FullStepState(constant(1.0, self._step), _zero_count(), _false())

    def propose(self, state: FullStepState) -> tuple[Tensor, FullStepState]:
        return state.length * self._step, state

    def assess(self, state: FullStepState, trial: Point) -> FullStepState:
        done = all_finite(trial.f, trial.g) | ops.equal(state.length, 0)
        length = select(state.trials < _MAX_TRIALS, state.length / 2, 0.0)
        return FullStepState(length, state.trials + 1, done)


class DampingState(NamedTuple):
    """The state of `AdaptiveDamping`. With `is_last`, it has given up and proposes a zero step."""

    damping: Tensor
    predicted_decrease: Tensor
    trials: Tensor
    is_last: Tensor
    done: Tensor


class AdaptiveDamping:
    """Adapts the damping of a quadratic model to how well the model predicts the loss.

    Args:
        start: The point to step from.
        scaling: The diagonal of the matrix that the damping multiplies.
        solve: Takes a damping and the number of rejected trials. Returns the step, the damping
            that it needed, and the decrease in the loss that the model predicts.
        damping: The damping of the first trial.
    """

    def __init__(
        self,
        start: Point,
        scaling: Tensor,
        solve: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]],
        damping: Tensor,
    ) -> None:
        self._start, self._scaling, self._solve, self._damping = start, scaling, solve, damping

    def initial_state(self) -> DampingState:
        zero = ops.zeros_like(self._damping)
        return DampingState(self._damping, zero, _zero_count(), _false(), _false())

    def propose(self, state: DampingState) -> tuple[Tensor, DampingState]:
        step, damping, decrease = self._solve(state.damping, state.trials)
        is_last = state.is_last | ~all_finite(step) | ~(decrease > 0)
        state = state._replace(damping=damping, predicted_decrease=decrease, is_last=is_last)
        return select(is_last, 0.0, step), state

    def assess(self, state: DampingState, trial: Point) -> DampingState:
        step = trial.w - self._start.w
        gain_ratio = -loss_change(self._start, trial) / state.predicted_decrease
        accepted = gain_ratio > 1e-4
        # Nielsen's (1999) smooth rule, allowed to fall faster when the model is very good.
        if_accepted = state.damping * ops.clip(1 - (2 * gain_ratio - 1) ** 3, 0.1, 2)
        # Adding the model's curvature along the step halves the step, whatever the scales.
        curvature = ops.abs(dot(self._start.g, step)) / dot(self._scaling * step, step)
        rejections = ops.cast(state.trials + 1, gain_ratio.dtype)
        if_rejected = state.damping + rejections * ops.maximum(curvature, state.damping)
        done = state.is_last | accepted | ~any_nonzero(step)
        return DampingState(
            damping=select(done, select(accepted, if_accepted, state.damping), if_rejected),
            predicted_decrease=state.predicted_decrease,
            trials=state.trials + 1,
            is_last=state.trials >= _MAX_TRIALS,
            done=done,
        )
