"""The fixed scaling that a recipe puts in front of its model, and behind a regression."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from ..backend import Tensor


@keras.saving.register_keras_serializable("keras_bookopt")
class Standardize(keras.layers.Layer):
    """`(x - mean) / spread` along the last axis, or its inverse.

    Keras's `Rescaling` multiplies first and rounds its constants to float32, either of which
    loses a column such as a timestamp, whose mean is large beside its spread.
    """

    def __init__(
        self, mean: Sequence[float], spread: Sequence[float], inverse: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.mean, self.spread, self.inverse = tuple(mean), tuple(spread), inverse
        self.supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, self.compute_dtype)
        mean, spread = (ops.convert_to_tensor(v, x.dtype) for v in (self.mean, self.spread))
        return x * spread + mean if self.inverse else (x - mean) * (1 / spread)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"mean": list(self.mean), "spread": list(self.spread), "inverse": self.inverse}
        return super().get_config() | own
