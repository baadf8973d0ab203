"""The two terms of equation 8.10, as training goes."""

from typing import Any

import keras

from ..objective.surface import Surface, as_batch, rows_between
from ..support import checks


class Curvature(keras.callbacks.Callback):
    """Adds `gg` and `gHg` to each epoch's logs, as in the book's figure 8.1.

    A plain step raises the loss once `learning_rate * gHg / 2` exceeds `gg`. Both are taken on
    one fixed sample of `rows` rows, and training is the same as without the callback.

    Args:
        x, y, sample_weight: The training data, as for `fit`.
        rows: How many of their rows to measure on.

    Example:
        >>> curvature = bookopt.callbacks.Curvature(x, y)
        >>> history = bookopt.fit(model, x, y, callbacks=[curvature], verbose=0)
        >>> sorted(history.history)
        ['gHg', 'gg', 'loss']
    """

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, rows: int = 512) -> None:
        super().__init__()
        self._batch = as_batch(x, y, sample_weight, rows=checks.integer("rows", rows), seed=0)

    def on_train_begin(self, logs: Any = None) -> None:
        self._surface = Surface(self.model, rows_between(self._batch, 0, 2))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # On JAX, asking for the model brings its variables up to date.
        assert self.model is not None
        w = self._surface.weights()
        g = self._surface.at(w, self._batch)[1]
        logs["gg"], logs["gHg"] = self._surface.along_gradient(w, g, self._batch)
