"""A user's own function as an objective."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backend import Tensor
from ..backend.scopes import VariableScope
from ..support import checks
from ..support.errors import suggestion
from .base import CurvatureMatrix, Objective


class FunctionObjective(Objective):
    """The number that a function of no arguments computes from the weights."""

    def __init__(self, function: Callable[[], Tensor], weights: Sequence[keras.Variable]) -> None:
        super().__init__(weights)
        self._function = function

    def loss(self, batch: Any) -> Tensor:
        return ops.convert_to_tensor(self._function())


class ResidualObjective(Objective):
    """The sum, over named terms, of the term's weight times the mean square of its residuals."""

    def __init__(
        self,
        function: Callable[[], Any],
        weights: Sequence[keras.Variable],
        term_weights: Mapping[str, Any],
    ) -> None:
        super().__init__(weights)
        self._function = function
        self._term_weights = {
            name: w if isinstance(w, keras.Variable) else checks.number(name, w, at_least=0)
            for name, w in term_weights.items()
        }

    def terms(self) -> dict[str, Tensor]:
        """Returns each term's residuals as a vector."""
        found = self._function()
        terms = dict(found) if isinstance(found, Mapping) else {"residuals": found}
        for name in self._term_weights.keys() - terms.keys():
            raise ValueError(
                f"There is a weight for '{name}' but no such term. {suggestion(name, terms)}"
            )
        return {name: ops.reshape(ops.convert_to_tensor(r), (-1,)) for name, r in terms.items()}

    def _weight(self, name: str, like: Tensor) -> Tensor:
        return ops.convert_to_tensor(self._term_weights.get(name, 1.0), like.dtype)

    def loss(self, batch: Any) -> Tensor:
        return self.total(self.terms())

    def total(self, terms: dict[str, Tensor]) -> Tensor:
        return sum(self._weight(name, r) * ops.mean(r * r) for name, r in terms.items())

    def measure(self) -> tuple[float, dict[str, float]]:
        with VariableScope():
            terms = self.terms()
            loss = np.asarray(self.total(terms)).item()
        return loss, {name: np.mean(np.square(r)).item() for name, r in terms.items()}

    def gauss_newton(self, w: Tensor) -> CurvatureMatrix:
        def scaled(batch: Any) -> Tensor:
            terms = self.terms().items()
            return ops.concatenate(
                [r * ops.sqrt(2 * self._weight(n, r) / r.shape[0]) for n, r in terms]
            )

        length = self.function_of_weights(scaled, ())(self.unflatten(w))[0].shape[0]
        return self.curvature_from(self.jacobian(w, scaled, length), ops.zeros_like(w))
