"""Step controls: given where to go, they decide how far.

A control is a pure state machine. The driver evaluates the loss at `here.w + state.step` and
calls `judge` until `state.done`. The point evaluated last is the one committed, so a control
that gives up asks last for its best step, which may be zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from keras import ops

from ...backend import Tensor
from ...objective import Point
from .numerics import change, choose, constant, dot, finite, limits

_MAX_TRIALS = 40


class Control(Protocol):
    def start(self) -> Any: ...

    def step(self, state: Any) -> tuple[Tensor, Any]:
        """The next step to try, and the state."""

    def judge(self, state: Any, trial: Point) -> Any: ...


def _counter() -> Tensor:
    return ops.zeros((), "int32")


def _no() -> Tensor:
    return ops.convert_to_tensor(False)


class Probe(NamedTuple):
    """A step length, the rise of the loss there, and its slope along the line."""

    length: Tensor
    rise: Tensor
    slope: Tensor


class Bracket(NamedTuple):
    length: Tensor
    best: Probe
    other: Probe
    trials: Tensor
    last: Tensor
    done: Tensor


def _cubic_minimum(a: Probe, b: Probe) -> Tensor:
    """As a fraction of the way from `a` to `b` (Nocedal and Wright, eq. 3.59). NaN if none."""
    width = b.length - a.length
    first, second = a.slope * width, b.slope * width
    d1 = first + second - 3 * (b.rise - a.rise)
    unit = ops.abs(d1) + ops.abs(first) + ops.abs(second)
    d2 = unit * ops.sqrt(ops.square(d1 / unit) - (first / unit) * (second / unit))
    return 1 - (second + d2 - d1) / (second - first + 2 * d2)


class WolfeSearch:
    """Finds a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

    def __init__(
        self, here: Point, direction: Tensor, c1: float, c2: float, last_fall: Tensor = None
    ) -> None:
        """The first trial is `direction`, or less if that promises far more than `last_fall`."""
        slope = dot(here.g, direction)
        self._usable = finite(slope) & (slope <= 0) & ops.any(ops.not_equal(direction, 0))
        self._here, self._c1, self._c2 = here, c1, c2
        self.direction = choose(self._usable, direction, 0.0)
        self._slope, self._first = slope, ops.ones_like(slope)
        if last_fall is not None:
            # Nocedal and Wright, eq. 3.60: the minimum of a parabola that falls as far again.
            modest = ops.clip(2.02 * last_fall / -slope, 0.05, 1)
            self._first = choose((last_fall > 0) & finite(modest), modest, 1.0)
        # The shortest step that changes a weight.
        moves = ops.abs(self.direction) / (ops.abs(here.w) + float(limits(slope).tiny) ** 0.5)
        self._shortest = float(limits(slope).eps) / 2 / ops.max(moves)

    def start(self) -> Bracket:
        zero, slope = constant(0.0, self._slope), self._slope
        far = Probe(constant(float("inf"), slope), zero, zero)
        return Bracket(self._first, Probe(zero, zero, slope), far, _counter(), ~self._usable, _no())

    def step(self, state: Bracket) -> tuple[Tensor, Bracket]:
        return state.length * self.direction, state

    def judge(self, state: Bracket, trial: Point) -> Bracket:
        length, best, other = state.length, state.best, state.other
        now = Probe(length, change(self._here, trial), dot(trial.g, self.direction))
        too_short = length < self._shortest
        lower = (now.rise <= self._c1 * length * self._slope) & (now.rise < best.rise)
        lower |= too_short & ~finite(other.length)
        wolfe = lower & ~too_short & (ops.abs(now.slope) <= -self._c2 * self._slope)
        passed = choose(other.length > best.length, now.slope > 0, now.slope < 0)
        new_best = choose(lower, now, best)
        new_other = choose(lower, choose(passed, best, other), now)

        bracketed = finite(new_other.length)
        a, b = choose(bracketed, (new_best, new_other), (best, now))
        fraction = _cubic_minimum(a, b)
        inside = choose(finite(fraction), ops.clip(fraction, 0.05, 0.9), 0.1)
        beyond = choose(fraction > 1, ops.clip(fraction, 1.1, 10), 10.0)
        proposal = a.length + (b.length - a.length) * choose(bracketed, inside, beyond)

        narrowest = self._shortest + new_best.length * 1e-4
        spent = ops.abs(new_other.length - new_best.length) < narrowest
        spent |= state.trials >= _MAX_TRIALS
        done = state.last | wolfe | (spent & lower)
        length = choose(done, length, choose(spent, new_best.length, proposal))
        return Bracket(length, new_best, new_other, state.trials + 1, spent, done)


class Halving(NamedTuple):
    length: Tensor
    trials: Tensor
    done: Tensor


class FullStep:
    """Takes the step as given, uphill too, and shortens it only to keep the loss finite."""

    def __init__(self, direction: Tensor) -> None:
        self._direction = choose(finite(direction), direction, 0.0)

    def start(self) -> Halving:
        return Halving(constant(1.0, self._direction), _counter(), _no())

    def step(self, state: Halving) -> tuple[Tensor, Halving]:
        return state.length * self._direction, state

    def judge(self, state: Halving, trial: Point) -> Halving:
        done = finite(trial.f, trial.g) | ops.equal(state.length, 0)
        length = choose(state.trials < _MAX_TRIALS, state.length / 2, 0.0)
        return Halving(length, state.trials + 1, done)


class Damped(NamedTuple):
    damping: Tensor
    predicted: Tensor
    trials: Tensor
    last: Tensor
    done: Tensor


class Damping:
    """Adapts the damping of a quadratic model to how well the model predicts the loss.

    Args:
        metric: The diagonal matrix that the damping multiplies.
        solve: From a damping and the number of failed trials to the step, the damping that it
            took, and the predicted fall.
    """

    def __init__(
        self,
        here: Point,
        metric: Tensor,
        solve: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]],
        damping: Tensor,
    ) -> None:
        self._metric = metric
        self._here, self._solve, self._damping = here, solve, damping

    def start(self) -> Damped:
        return Damped(self._damping, self._damping * 0, _counter(), _no(), _no())

    def step(self, state: Damped) -> tuple[Tensor, Damped]:
        step, damping, predicted = self._solve(state.damping, state.trials)
        last = state.last | ~finite(step) | ~(predicted > 0)
        return choose(last, 0.0, step), state._replace(
            damping=damping, predicted=predicted, last=last
        )

    def judge(self, state: Damped, trial: Point) -> Damped:
        step = trial.w - self._here.w
        gain = -change(self._here, trial) / state.predicted
        accepted = gain > 1e-4
        # Nielsen's (1999) smooth rule, allowed to fall faster when the model is very good.
        eased = state.damping * ops.clip(1 - (2 * gain - 1) ** 3, 0.1, 2)
        # Adding the model's curvature along the step halves the step, whatever the scales.
        along = ops.abs(dot(self._here.g, step)) / dot(self._metric * step, step)
        urgency = ops.cast(state.trials + 1, gain.dtype)
        raised = state.damping + urgency * ops.maximum(along, state.damping)
        unmoved = ~ops.any(ops.not_equal(step, 0))
        done = state.last | accepted | unmoved
        damping = choose(done, choose(accepted, eased, state.damping), raised)
        return Damped(damping, state.predicted, state.trials + 1, state.trials >= _MAX_TRIALS, done)
