"""Nonlinear conjugate gradients (section 8.6.2)."""

from typing import Any

import keras
from keras import ops

from ...backend import Tensor
from ...objective import Point
from ...support import checks
from .driver import StepContext
from .line_search import LineSearchOptimizer, steepest_descent
from .numerics import choose, dot, finite


def polak_ribiere(g: Tensor, previous: Tensor) -> Tensor:
    """A negative value becomes 0, which is a restart."""
    return ops.relu(dot(g - previous, g) / dot(previous, previous))


def fletcher_reeves(g: Tensor, previous: Tensor) -> Tensor:
    """With Powell's restart when the gradients are far from orthogonal, lest it creep."""
    squared = dot(g, g)
    return choose(ops.abs(dot(g, previous)) < 0.2 * squared, squared / dot(previous, previous), 0.0)


_BETAS = {"polak_ribiere": polak_ribiere, "fletcher_reeves": fletcher_reeves}


@keras.saving.register_keras_serializable("keras_bookopt")
class ConjugateGradient(LineSearchOptimizer):
    """Searches along directions that do not undo each other's progress (algorithm 8.9).

        d <- -g + beta * d

    The book's first `beta` divides by zero, so the first direction is steepest descent.

    Args:
        method: "polak_ribiere" or "fletcher_reeves", for `beta`.
        restart_every: Also return to steepest descent after this many steps.
    """

    settings = ("method", "restart_every", "c1", "c2")

    def __init__(
        self,
        *,
        method: str = "polak_ribiere",
        restart_every: int | None = None,
        c2: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(c2=c2, **kwargs)
        if method not in _BETAS:
            raise ValueError(f"`method` must be one of {list(_BETAS)}, but method={method!r}.")
        self.method = method
        self.restart_every = restart_every and checks.integer("restart_every", restart_every)

    def add_state(self) -> None:
        self._direction = self.new("direction", self.size)
        self._previous = self.new("previous_gradient", self.size)
        self._promise = self.new("last_first_order_change")

    def _conjugate(self, now: StepContext) -> Tensor:
        g = now.here.g
        beta = _BETAS[self.method](g, self._previous * 1)
        if self.restart_every:
            beta = choose(self.calls % self.restart_every > 0, beta, 0.0)
        d = beta * self._direction - g
        # Conjugacy means nothing across batches.
        return choose(now.same & (self._promise < 0) & (dot(g, d) < 0), d, -g)

    def direction(self, now: StepContext) -> Tensor:
        # The first trial promises what the last step did (Nocedal and Wright, section 3.5).
        d = self._conjugate(now)
        length = self._promise / dot(now.here.g, d)
        return choose(finite(length) & (length > 0), length * d, steepest_descent(now))

    def learn(
        self, now: StepContext, control: Any, state: Any, there: Point, failed: Tensor
    ) -> None:
        self._direction.assign(self._conjugate(now))
        self._previous.assign(now.here.g)
        self._promise.assign(choose(failed, 0.0, dot(now.here.g, there.w - now.here.w)))
