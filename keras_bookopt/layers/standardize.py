"""The fixed scaling that a recipe puts in front of its model, and behind a regression."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backend import Tensor


class Fitted(keras.layers.Layer):
    """A fixed function of numbers that were fitted to the training rows.

    They are held in variables, so that one compiled step serves every split of a sweep.
    """

    def __init__(self, constants: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._constants = tuple(np.array(values, self.compute_dtype) for values in constants)
        self._constant_variables = [
            self.add_weight(
                shape=values.shape,
                initializer=lambda shape, dtype, values=values: ops.convert_to_tensor(values),
                trainable=False,
            )
            for values in self._constants
        ]

    def function(self, x: Tensor, *constants: Tensor) -> Tensor:
        """Returns the layer's output, given the constants in the order that they were passed."""
        raise NotImplementedError

    def call(self, inputs: Tensor) -> Tensor:
        return self.function(
            ops.cast(inputs, self.compute_dtype), *(v.value for v in self._constant_variables)
        )

    def as_operations(self, x: keras.KerasTensor) -> keras.KerasTensor:
        """Applies the function as plain operations, for a model that loads without this class."""
        return self.function(ops.cast(x, self.compute_dtype), *self._constants)


@keras.saving.register_keras_serializable("keras_bookopt")
class Standardize(Fitted):
    """`(x - mean) / spread` along the last axis, or its inverse.

    Keras's `Rescaling` multiplies first and rounds its constants to float32, either of which
    loses a column such as a timestamp, whose mean is large beside its spread.

    Args:
        mean: The mean of each feature.
        spread: The standard deviation of each feature.
        inverse: Whether to compute `x * spread + mean` instead.
        **kwargs: Keras's common layer arguments, such as `name`, `dtype` and `trainable`.
    """

    def __init__(
        self, mean: Sequence[float], spread: Sequence[float], inverse: bool = False, **kwargs: Any
    ) -> None:
        super().__init__([mean, spread if inverse else 1 / np.array(spread)], **kwargs)
        self.mean, self.spread, self.inverse = tuple(mean), tuple(spread), inverse
        self.supports_masking = True

    def function(self, x: Tensor, *constants: Tensor) -> Tensor:
        mean, factor = constants
        return x * factor + mean if self.inverse else (x - mean) * factor

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"mean": list(self.mean), "spread": list(self.spread), "inverse": self.inverse}
        return super().get_config() | own
