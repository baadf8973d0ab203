"""The loss of a regression recipe."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from .backend import Tensor


@keras.saving.register_keras_serializable("keras_bookopt")
class InStandardUnits(keras.Loss):
    """Takes a loss on targets and predictions divided by the targets' standard deviations.

    The model can then predict in the original units, while no learning rate depends on them.

    Args:
        loss: The loss to take of the scaled values.
        spread: The standard deviation of each target.

    Example:
        >>> loss = bookopt.losses.InStandardUnits(keras.losses.MeanSquaredError(), spread=[2.0])
        >>> float(loss(np.array([[4.0]]), np.array([[0.0]])))
        4.0
    """

    def __init__(self, loss: keras.Loss, spread: Sequence[float]) -> None:
        super().__init__(name=loss.name, reduction=loss.reduction, dtype=loss.dtype)
        self.loss, self.spread = loss, list(spread)
        # A variable, so that one compiled step serves every split of a sweep.
        self.divisor = keras.Variable(self.spread, dtype=self.dtype, trainable=False)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        spread = ops.convert_to_tensor(self.divisor.value)
        y_true = ops.reshape(y_true, ops.shape(y_pred))
        return self.loss.call(y_true / spread, y_pred / spread)

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.saving.serialize_keras_object(self.loss), "spread": self.spread}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "InStandardUnits":
        return cls(**keras.saving.deserialize_keras_object(config))
