"""The initial weights of section 8.4 that Keras lacks. It has Glorot's and orthogonal ones."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from .backend import Tensor
from .backend.process_settings import draw_seed
from .support import checks, precision

__all__ = ["Chrono", "FanInUniform", "Sparse"]


@keras.saving.register_keras_serializable("keras_bookopt")
class FanInUniform(keras.initializers.VarianceScaling):
    """Draws uniformly from `-1/sqrt(fan_in)` to `1/sqrt(fan_in)`.

    Args:
        seed: Fixes the weights. By default `keras.utils.set_random_seed` does.

    Example:
        >>> layer = keras.layers.Dense(8, kernel_initializer=bookopt.initializers.FanInUniform())
    """

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(scale=1 / 3, mode="fan_in", distribution="uniform", seed=seed)

    def get_config(self) -> dict[str, Any]:
        return {"seed": super().get_config()["seed"]}


@keras.saving.register_keras_serializable("keras_bookopt")
class Sparse(keras.initializers.Initializer):
    """Gives each unit exactly `nonzero` incoming weights, drawn from a normal distribution.

    From Martens (2010). A unit's total input then does not depend on the size of the layer
    before it. Units lie along the last axis, and one with fewer inputs gets them all.

    Args:
        nonzero: How many of each unit's incoming weights are not zero.
        stddev: The standard deviation of those weights.
        seed: Fixes the weights. By default `keras.utils.set_random_seed` does.

    Example:
        >>> kernel = bookopt.initializers.Sparse(nonzero=3)((10, 2))
        >>> np.count_nonzero(kernel, axis=0).tolist()
        [3, 3]
    """

    def __init__(self, nonzero: int = 15, stddev: float = 1.0, seed: int | None = None) -> None:
        self.nonzero = checks.integer("nonzero", nonzero)
        self.stddev = checks.number("stddev", stddev, above=0)
        self.seed = None if seed is None else checks.integer("seed", seed, at_least=0)
        self._seed_in_use = draw_seed() if self.seed is None else self.seed

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        if len(shape) < 2:
            raise ValueError(f"Sparse initialises kernels, not weights of shape {tuple(shape)}.")
        rng = np.random.default_rng(self._seed_in_use)
        dtype = keras.backend.standardize_dtype(dtype)
        inputs, units = math.prod(shape[:-1]), shape[-1]
        weights = np.zeros((inputs, units), dtype)
        count = min(self.nonzero, inputs)
        for unit in range(units):
            chosen = rng.choice(inputs, count, replace=False)
            weights[chosen, unit] = rng.normal(0, self.stddev, count)
        return ops.convert_to_tensor(weights.reshape(shape))

    def get_config(self) -> dict[str, Any]:
        return {"nonzero": self.nonzero, "stddev": self.stddev, "seed": self.seed}


@keras.saving.register_keras_serializable("keras_bookopt")
class Chrono(keras.initializers.Initializer):
    """An LSTM's bias, for memories of 2 up to `steps` steps (Tallec and Ollivier, 2018).

        forget = log(uniform(1, steps - 1)),  input = -forget,  the rest 0

    Give the layer `unit_forget_bias=False`. The times are spread evenly, not drawn.

    Args:
        steps: The longest dependency to expect, such as the length of the sequences.

    Example:
        >>> bias = bookopt.initializers.Chrono(steps=100)
        >>> layer = keras.layers.LSTM(8, unit_forget_bias=False, bias_initializer=bias)
    """

    def __init__(self, steps: int) -> None:
        self.steps = checks.integer("steps", steps, at_least=2)

    def __call__(self, shape: Sequence[int], dtype: Any = None) -> Tensor:
        if len(shape) != 1 or shape[0] % 4:
            raise ValueError("Chrono is for the bias of an LSTM with `unit_forget_bias=False`.")
        forget = np.log(np.linspace(self.steps - 1, 1, shape[0] // 4))
        bias = np.concatenate([-forget, forget, 0 * forget, 0 * forget])
        return ops.convert_to_tensor(bias, dtype or precision.floatx())

    def get_config(self) -> dict[str, Any]:
        return {"steps": self.steps}
