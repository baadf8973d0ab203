"""The layer that one-hot encodes a table's categories."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backend import Tensor
from .standardize import Fitted


@keras.saving.register_keras_serializable("keras_bookopt")
class OneHot(Fitted):
    """Replaces each column of category numbers by its indicators, less their training means.

    A category not seen in training has the number 0. It gives zeros, which is the mean of the
    known categories' encodings.

    Args:
        shares: For each column, how common its categories 1, 2, ... are. A column without any
            passes through, and those come first in the output.
        **kwargs: Keras's common layer arguments, such as `name`, `dtype` and `trainable`.
    """

    def __init__(self, shares: Sequence[Sequence[float]], **kwargs: Any) -> None:
        super().__init__([np.concatenate(shares)], **kwargs)
        self.shares = tuple(map(tuple, shares))

    def function(self, x: Tensor, *constants: Tensor) -> Tensor:
        counts = np.array(list(map(len, self.shares)))
        numbers = np.concatenate([np.arange(1, n + 1) for n in counts]).astype(self.compute_dtype)
        picked = ops.take(x, np.repeat(np.arange(len(counts)), counts), axis=1)
        is_known, indicators = (
            ops.cast(b, self.compute_dtype) for b in (picked > 0, ops.equal(picked, numbers))
        )
        plain = [ops.take(x, np.flatnonzero(counts == 0), axis=1)] if 0 in counts else []
        return ops.concatenate([*plain, indicators - is_known * constants[0]], axis=1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (input_shape[0], sum(len(shares) or 1 for shares in self.shares))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shares": list(map(list, self.shares))}
