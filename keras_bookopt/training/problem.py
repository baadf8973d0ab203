"""A user's function dressed as a model, so that `minimize` can run on `fit`'s loop."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import backend
from ..backend import Tensor
from ..objective import Objective, ResidualObjective
from ..optimizers.second_order.driver import SecondOrderOptimizer


class Problem(keras.Model):
    """Its step ignores the batch.

    Args:
        owner: The model that the variables belong to, whose other state is then kept with them.
    """

    def __init__(
        self,
        objective: Callable[[], Objective],
        variables: Sequence[keras.Variable],
        owner: keras.Model | None = None,
    ) -> None:
        super().__init__()
        self.objective, self.unknowns, self.owner = objective, tuple(variables), owner
        self.built = True

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return list(self.unknowns)

    trainable_variables = trainable_weights

    def step(self, data: Any) -> dict[str, Tensor]:
        objective, optimizer = self.objective(), self.optimizer
        if isinstance(optimizer, SecondOrderOptimizer):
            return {"loss": optimizer.step(objective)}
        loss, gradients = backend.calculus().variable_gradients(
            lambda: objective.loss(()), objective.weights, optimizer.scale_loss
        )
        objective.check(loss, gradients)
        optimizer.apply(gradients, objective.weights)
        return {"loss": ops.reshape(loss, ())}


def measure(objective: Objective) -> tuple[float, dict[str, float]]:
    """The loss and any named terms, with no effect on the variables."""
    with objective.scope(objective.unflatten(objective.current())):
        terms = objective.terms() if isinstance(objective, ResidualObjective) else {}
        loss = (
            objective.total(terms)
            if isinstance(objective, ResidualObjective)
            else objective.loss(())
        )
    return np.asarray(loss).item(), {
        name: np.mean(np.square(r)).item() for name, r in terms.items()
    }
