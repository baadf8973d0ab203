"""Gives Keras variables other values in one thread, and finds the variables that code uses."""

from collections.abc import Iterable

import keras

from .types import Tensor


class VariableScope(keras.StatelessScope):
    """A stateless scope that can be nested, and that notes which variables are used inside it.

    Assignments stay in the scope. A variable that it holds no value for is looked up in the scope
    around it, where Keras's own class would go straight to the variable.
    """

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__(list(values), collect_losses=True)
        self._used: dict[int, keras.Variable] = {}
        self._assigned: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self._used[id(variable)] = variable
        value = super().get_current_value(variable)
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable = update[0]
        self._used[id(variable)] = self._assigned[id(variable)] = variable
        super().add_update(update)

    @property
    def used(self) -> list[keras.Variable]:
        """The variables that were read or assigned, in the order of first use."""
        return list(self._used.values())

    @property
    def assigned(self) -> list[keras.Variable]:
        """The variables that were assigned, in the order of first assignment."""
        return list(self._assigned.values())
