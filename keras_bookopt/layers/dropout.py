"""Dropout as Srivastava et al. (2014) describe it."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from ..backend import Tensor
from ..support import checks
from . import masks

_KEEP_PROB_HELP = (
    "Dropout takes the probability of keeping a unit, by name: Keras's rate of 0.2 is "
    "keep_prob 0.8."
)


@keras.saving.register_keras_serializable("keras_bookopt")
class Dropout(keras.layers.Layer):
    """Keeps each unit with probability `keep_prob` in training, and scales by it afterwards.

        training:   y = x * mask,  mask ~ Bernoulli(keep_prob), drawn for each example
        inference:  y = x * keep_prob

    The paper advises 0.8 on inputs and 0.5 on hidden layers. Keras's `Dropout` takes the
    probability of dropping, and scales during training.

    Args:
        *positional: Refused, so that Keras's `Dropout(0.2)` is never read as keeping 20%.
        keep_prob: The probability that a unit is kept. It is required.
        noise_shape: The mask's shape. A 1 shares the mask along that axis, and None takes
            the input's size: `(1, None)` gives a whole batch one mask.
        seed: Fixes the sequence of masks, whose position is saved with the model.
        inverted: Divide by `keep_prob` in training and leave inference alone, as Keras does.
        **kwargs: Keras's common layer arguments, such as `name`, `dtype` and `trainable`.

    Example:
        >>> dropout = bookopt.layers.Dropout(keep_prob=0.5)
        >>> float(dropout(np.ones((1, 1)))[0, 0])
        0.5
    """

    def __init__(
        self,
        *positional: Any,
        keep_prob: float | None = None,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        inverted: bool = False,
        **kwargs: Any,
    ) -> None:
        if positional or "rate" in kwargs or keep_prob is None:
            raise TypeError(_KEEP_PROB_HELP)
        super().__init__(**kwargs)
        self.keep_prob = checks.number("keep_prob", keep_prob, above=0, at_most=1)
        if noise_shape is not None:
            noise_shape = tuple(
                None if n is None else checks.integer("noise_shape", n) for n in noise_shape
            )
        self.noise_shape = noise_shape
        self.seed = None if seed is None else checks.integer("seed", seed, at_least=0)
        self.inverted = inverted
        self.seed_generator = keras.random.SeedGenerator(self.seed)
        self.supports_masking = True
        self.ensemble_member: Tensor | None = None
        """While set to a (key, step) pair, every row of every call gets that one mask."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        wanted = self.noise_shape or ()
        sizes = zip(reversed(wanted), reversed(input_shape), strict=False)
        if len(wanted) > len(input_shape) or any(
            n not in (None, 1, size) and size is not None for n, size in sizes
        ):
            raise ValueError(
                f"noise_shape={wanted} does not fit inputs of shape {tuple(input_shape)}. "
                "Each entry must be 1, None or the input's size on that axis."
            )

    def call(self, inputs: Tensor, training: bool | None = False) -> Tensor:
        x = ops.cast(inputs, self.compute_dtype)
        if self.keep_prob == 1:
            return x
        if not training and self.ensemble_member is None:
            return x if self.inverted else x * self.keep_prob
        x = x * ops.cast(self._mask(ops.shape(x)), x.dtype)
        return x / self.keep_prob if self.inverted else x

    def _mask(self, input_shape: Sequence[Tensor]) -> Tensor:
        wanted = self.noise_shape or (None,) * len(input_shape)
        wanted = (1,) * (len(input_shape) - len(wanted)) + tuple(wanted)
        rows, *rest = (
            size if n is None else n for n, size in zip(wanted, input_shape, strict=True)
        )
        if self.ensemble_member is not None:
            state, rows, first_row = self.ensemble_member, 1, 0
        else:
            state = self.seed_generator.next()
            first_row = 0 if wanted[0] == 1 else masks.first_row(rows)
        mask = masks.keep_mask(self.keep_prob, state, first_row, rows, math.prod(rest))
        return ops.reshape(mask, (rows, *rest))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def save_own_variables(self, store: Any) -> None:
        store["state"] = ops.convert_to_numpy(self.seed_generator.state)

    def load_own_variables(self, store: Any) -> None:
        # Weights saved from Keras's own Dropout have no state.
        if "state" in store.keys():  # noqa: SIM118 (the store is not a dict)
            self.seed_generator.state.assign(store["state"][...])

    def get_config(self) -> dict[str, Any]:
        names = ("keep_prob", "noise_shape", "seed", "inverted")
        return super().get_config() | {name: getattr(self, name) for name in names}
