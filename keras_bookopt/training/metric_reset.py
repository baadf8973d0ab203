"""Resets a model's metrics without Keras's conversions."""

from typing import Any

import keras

from .. import backend, keras_internals
from ..backend import tensors


class MetricReset:
    """`model.reset_metrics()`, which can take as long as a small model's epoch.

    Keras's own metrics always go back to the same values, so those are kept.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._kept: list[tuple[Any, Any]] = []

    def __call__(self) -> None:
        model, variables = self._model, self._model.metrics_variables
        if self._kept and list(map(id, variables)) == [id(v) for v, _ in self._kept]:
            for variable, value in self._kept:
                tensors.handle(variable).assign(value)
            return
        model.reset_metrics()
        metrics = keras_internals.all_metrics(model)
        stock = all(type(m).reset_state.__module__.startswith("keras.") for m in metrics)
        alone = backend.compiler().strategy_of(model) is None
        if stock and alone and keras_internals.is_stock(model, "reset_metrics"):
            self._kept = [(variable, variable.value * 1) for variable in variables]
