"""Nonlinear conjugate gradients (section 8.6.2)."""

from typing import Any

import keras
from keras import ops

from ...backend import Tensor, tensors
from ...support import checks
from .driver import StepContext, StepResult
from .line_search import LineSearchOptimizer, steepest_descent
from .numerics import all_finite, dot, select


def polak_ribiere(g: Tensor, previous: Tensor) -> Tensor:
    """Returns `beta`. A negative value becomes 0, which restarts from steepest descent."""
    return ops.relu(dot(g - previous, g) / dot(previous, previous))


def fletcher_reeves(g: Tensor, previous: Tensor) -> Tensor:
    """Returns `beta`, or 0 if the gradients are far from orthogonal (Powell's restart)."""
    squared = dot(g, g)
    return select(ops.abs(dot(g, previous)) < 0.2 * squared, squared / dot(previous, previous), 0.0)


_BETAS = {"polak_ribiere": polak_ribiere, "fletcher_reeves": fletcher_reeves}


@keras.saving.register_keras_serializable("keras_bookopt")
class ConjugateGradient(LineSearchOptimizer):
    """Searches along directions that do not undo each other's progress (algorithm 8.9).

        d <- -g + beta * d

    The book's first `beta` divides by zero, so the first direction is steepest descent.

    Args:
        method: "polak_ribiere" or "fletcher_reeves", for `beta`.
        restart_every: Also return to steepest descent after this many steps.
        c2: The share of the slope that may remain after a step. Smaller is a more exact search.
        c1: The share of the decrease predicted by the slope that a step must deliver.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> optimizer = bookopt.optimizers.ConjugateGradient(method="fletcher_reeves")
        >>> model.compile(optimizer, "mse")  # Train it with `bookopt.fit`.
    """

    settings = ("method", "restart_every", "c1", "c2")

    def __init__(
        self,
        *,
        method: str = "polak_ribiere",
        restart_every: int | None = None,
        c2: float = 0.1,
        c1: float = 1e-4,
        gradient_tolerance: float | None = None,
        target_loss: float | None = None,
        chunk_size: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            c1=c1,
            c2=c2,
            gradient_tolerance=gradient_tolerance,
            target_loss=target_loss,
            chunk_size=chunk_size,
            name=name,
            **kwargs,
        )
        if method not in _BETAS:
            raise ValueError(f"`method` must be one of {list(_BETAS)}, but method={method!r}.")
        self.method = method
        self.restart_every = restart_every and checks.integer("restart_every", restart_every)

    def build_state(self) -> None:
        self._direction = self.add_state_variable("direction", (self.size,))
        self._previous_gradient = self.add_state_variable("previous_gradient", (self.size,))
        # The change in the loss that the gradient predicted for the last step, or 0 to restart.
        self._predicted_change = self.add_state_variable("last_first_order_change")

    def _conjugate_direction(self, context: StepContext) -> Tensor:
        g = context.start.g
        beta = _BETAS[self.method](g, tensors.read(self._previous_gradient))
        if self.restart_every:
            beta = select(self.calls % self.restart_every > 0, beta, 0.0)
        d = beta * self._direction - g
        # Conjugacy means nothing across batches, so a changed objective restarts too.
        return select(context.unchanged & (self._predicted_change < 0) & (dot(g, d) < 0), d, -g)

    def direction(self, context: StepContext) -> Tensor:
        # The first trial predicts the same change as the last step (Nocedal and Wright, 3.5).
        d = self._conjugate_direction(context)
        length = self._predicted_change / dot(context.start.g, d)
        return select(all_finite(length) & (length > 0), length * d, steepest_descent(context))

    def update_state(self, context: StepContext, result: StepResult) -> None:
        start = context.start
        self._direction.assign(self._conjugate_direction(context))
        self._previous_gradient.assign(start.g)
        predicted_change = dot(start.g, result.end.w - start.w)
        self._predicted_change.assign(select(result.failed, 0.0, predicted_change))
