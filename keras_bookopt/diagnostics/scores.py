"""A model's loss in inference, beside that of a model which ignores its inputs."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ..backend import Tensor
from ..backend.scopes import VariableScope
from ..compat.models import call_model, compute_loss
from .layer_statistics import BATCH_NORMS, intercepting, leaf_layers

NEARLY_PERFECT = 0.99
"""With this much `Score.improvement`, a model has nothing to gain from another learning rate."""


class Score(NamedTuple):
    """How well a model predicts some rows.

    Attributes:
        loss: The loss in inference.
        constant_loss: The loss of predicting the model's mean output for every row.
        least_loss: 0, or the loss of perfect predictions if that is negative, as Poisson's is.
        error_rate: The share of wrong labels, if the model is a classifier with one output.
    """

    loss: float
    constant_loss: float
    least_loss: float
    error_rate: float | None

    def improvement(self, loss: float) -> float:
        """Returns the share of the constant prediction's loss that `loss` has removed.

        That is 1 for perfect predictions, and negative for a model worse than a constant.
        """
        room = abs(self.constant_loss - self.least_loss)
        if room == 0:
            return 1.0 if loss <= self.constant_loss else -np.inf
        return (self.constant_loss - loss) / room

    def with_better_constant(self, *constant_losses: float) -> "Score":
        """Returns the score against the best of several constants, its own included."""
        return self._replace(constant_loss=min(self.constant_loss, *constant_losses))


def evaluate(model: keras.Model, batch: Any, batch_statistics: bool) -> tuple[Tensor, Tensor, Any]:
    """Returns the loss, the loss of the mean prediction, and the predictions.

    Call it inside a `VariableScope` that holds the weights. With `batch_statistics`, batch norm
    normalises by the statistics of these rows instead of by its moving ones.
    """

    def call_in_training(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs | {"training": True})

    def averaged(output: Tensor) -> Tensor:
        mean = ops.cast(ops.mean(output, axis=0, keepdims=True), output.dtype)
        return ops.zeros_like(output) + mean

    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    norms = [layer for layer in leaf_layers(model) if isinstance(layer, BATCH_NORMS)]
    with intercepting(norms if batch_statistics else [], call_in_training):
        prediction = call_model(model, x, training=False)
    constant = keras.tree.map_structure(averaged, prediction)
    return (
        compute_loss(model, x, y, prediction, sample_weight, training=False),
        compute_loss(model, x, y, constant, sample_weight, training=False),
        prediction,
    )


def score(model: keras.Model, batch: Any, batch_statistics: bool = False) -> Score:
    """Scores the model on a batch, and changes none of its variables."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    # Keras's regularizers find a weight's value only if the scope holds it.
    with VariableScope([(variable, variable.value) for variable in model.variables]):
        loss, constant_loss, prediction = evaluate(model, batch, batch_statistics)
        least_loss = 0.0
        if ops.is_tensor(y) and ops.is_tensor(prediction) and y.shape == prediction.shape:
            perfect = ops.cast(y, prediction.dtype)
            perfect_loss = compute_loss(model, x, y, perfect, sample_weight, training=False)
            least_loss = min(0.0, np.asarray(perfect_loss, float).item())
    return Score(
        np.asarray(loss, float).item(),
        np.asarray(constant_loss, float).item(),
        least_loss,
        _error_rate(model, y, prediction),
    )


def _error_rate(model: keras.Model, y: Any, prediction: Any) -> float | None:
    name = str(getattr(model.loss, "name", None) or getattr(model.loss, "__name__", model.loss))
    if "crossentropy" not in name or keras.tree.is_nested(prediction):
        return None
    prediction, y = np.asarray(prediction), np.asarray(y)
    if "binary" in name:
        threshold = 0 if getattr(model.loss, "from_logits", False) else 0.5
        return float(np.mean((prediction > threshold) != (y.reshape(prediction.shape) > 0.5)))
    is_one_hot = y.shape == prediction.shape
    labels = y.argmax(axis=-1) if is_one_hot else y.reshape(prediction.shape[:-1])
    return float(np.mean(prediction.argmax(axis=-1) != labels))
