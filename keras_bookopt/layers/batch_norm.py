"""Batch normalisation (section 8.7.1; Ioffe and Szegedy, 2015)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from ..backend import Tensor, tensors
from ..support import checks
from . import masks


class Moments(NamedTuple):
    """How many entries each feature has, their mean and their biased variance."""

    size: Tensor
    mean: Tensor
    variance: Tensor


def _moments(z: Tensor, kept: Tensor | None) -> tuple[Moments, Tensor, Tensor]:
    """Returns the moments of a matrix's `kept` rows over all replicas, `shifted` and `offset`.

    `z - mean` is `shifted - offset`. Leaving that subtraction to the caller saves a pass over `z`.
    """

    def mean_of(values: Tensor) -> Tensor:
        total = ops.sum(values if kept is None else ops.where(kept, values, 0), axis=0)
        return total / ops.maximum(size, 1)

    size = ops.shape(z)[0] if kept is None else ops.sum(ops.cast(kept, "int32"))
    size = ops.cast(size, z.dtype)
    # The moments are the same about any origin, so the origin needs no gradient. That saves
    # passes over `z`, and what is left of the mean corrects the origin's rounding.
    origin = mean_of(ops.stop_gradient(z))
    shifted = z - origin
    offset = mean_of(shifted)
    variance = ops.relu(mean_of(shifted * shifted) - offset * offset)
    if tensors.replicas() == 1:
        return Moments(size, origin + offset, variance), shifted, offset
    sizes, means, variances = tensors.stack_over_replicas([size, origin + offset, variance])
    shares = ops.expand_dims(sizes / ops.maximum(ops.sum(sizes), 1), 1)
    mean = ops.sum(shares * means, axis=0)
    variance = ops.sum(shares * (variances + ops.square(means - mean)), axis=0)
    return Moments(ops.sum(sizes), mean, variance), shifted, mean - origin


def _as_matrix(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns `x` with a column for each feature, and which rows are neither masked nor padding."""
    z = ops.reshape(x, (-1, x.shape[-1]))
    kept = None if mask is None else _as_column(mask, ops.shape(x)[:-1])
    if (real := masks.real_rows()) is not None:
        real = ops.repeat(real, ops.shape(z)[0] // ops.shape(real)[0])[:, None]
        kept = real if kept is None else kept & real
    return z, kept


def mean_and_variance(axis: int, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each feature's mean and biased variance over all replicas."""
    moments, _, _ = _moments(*_as_matrix(ops.moveaxis(x, axis, -1), mask))
    return moments.mean, moments.variance


@keras.saving.register_keras_serializable("keras_bookopt")
class BatchNorm(keras.layers.Layer):
    """Standardises each feature, then gives it a learnt scale and offset.

        y = gamma * (z - mean) / sqrt(variance + epsilon) + beta

    Training uses the batch's mean and biased variance, with gradients through both. Inference,
    and a frozen layer, use moving averages of them, corrected as Adam's are so that they owe
    nothing to their starting values; Keras's start from 0 and 1 and need hundreds of steps.
    `keras_bookopt.recompute_batch_norm` replaces them with exact statistics.

    Args:
        axis: The feature axis; 1 for channels first.
        momentum: How much of the moving averages each batch leaves in place.
        epsilon: The book's 1e-8 would multiply a feature that was constant in training by
            10,000, hence 1e-5.
        center: Whether to learn the offset `beta`.
        scale: Whether to learn the scale `gamma`.
        beta_initializer: The initial value of `beta`.
        gamma_initializer: The initial value of `gamma`.
        beta_regularizer: A penalty on `beta`.
        gamma_regularizer: A penalty on `gamma`.
        beta_constraint: A constraint on `beta`.
        gamma_constraint: A constraint on `gamma`.
        **kwargs: Keras's common layer arguments, such as `name`, `dtype` and `trainable`.

    Example:
        >>> normalised = bookopt.layers.BatchNorm()(100 + 5 * x, training=True)
        >>> round(float(np.std(normalised)), 3)
        1.0
    """

    def __init__(
        self,
        *,
        axis: int = -1,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis = axis
        self.momentum = checks.number("momentum", momentum, at_least=0, below=1)
        self.epsilon = checks.number("epsilon", epsilon, above=0)
        self.center = center
        self.scale = scale
        self.beta_initializer = keras.initializers.get(beta_initializer)
        self.gamma_initializer = keras.initializers.get(gamma_initializer)
        self.beta_regularizer = keras.regularizers.get(beta_regularizer)
        self.gamma_regularizer = keras.regularizers.get(gamma_regularizer)
        self.beta_constraint = keras.constraints.get(beta_constraint)
        self.gamma_constraint = keras.constraints.get(gamma_constraint)
        self.supports_masking = True
        self.autocast = False
        self.observer: Callable[[Moments], None] | None = None
        """While set, it is shown the moments of each batch before inference normalises it."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        rank = len(input_shape)
        if self.axis not in range(1 - rank, rank) or not input_shape[self.axis] or self.axis == 0:
            raise ValueError(
                f"axis={self.axis} must be a feature axis of known size, but the input has shape "
                f"{tuple(input_shape)}. Use -1, or 1 for channels first."
            )
        features = input_shape[self.axis]
        self.input_spec = keras.InputSpec(ndim=rank, axes={self.axis: features})
        self._dtype_of_statistics = "float64" if self.variable_dtype == "float64" else "float32"

        def weight(name: str, shape: Any = (features,), **options: Any) -> keras.Variable:
            return self.add_weight(
                name=name, shape=shape, dtype=self._dtype_of_statistics, autocast=False, **options
            )

        def learnt(name: str) -> keras.Variable:
            return weight(
                name, **{kind: getattr(self, f"{name}_{kind}") for kind in _WEIGHT_OPTIONS}
            )

        self.gamma = learnt("gamma") if self.scale else None
        self.beta = learnt("beta") if self.center else None
        self.moving_mean = weight("moving_mean", initializer="zeros", trainable=False)
        self.moving_variance = weight("moving_variance", initializer="ones", trainable=False)
        # How many entries the averages stand for, with older ones counting for less.
        self.moving_weight = weight("moving_weight", (), initializer="zeros", trainable=False)

    def call(self, inputs: Tensor, training: bool | None = False, mask: Tensor = None) -> Tensor:
        features_last = self.axis in (-1, len(inputs.shape) - 1)
        x = ops.cast(inputs, self._dtype_of_statistics)
        x = x if features_last else ops.moveaxis(x, self.axis, -1)
        z, kept = _as_matrix(x, mask)
        gamma = ops.ones((), z.dtype) if self.gamma is None else ops.cast(self.gamma, z.dtype)
        beta = ops.zeros((), z.dtype) if self.beta is None else ops.cast(self.beta, z.dtype)
        if training and self.trainable:
            y, moments = tensors.fused(self._normalize_by_batch, z, kept, gamma, beta)
            self._update_moving_averages(moments)
        else:
            if self.observer is not None:
                self.observer(_moments(z, kept)[0])
            y = self._normalize(z - self.moving_mean, 0, self.moving_variance, gamma, beta)
        y = ops.reshape(y, ops.shape(x))
        return ops.cast(y if features_last else ops.moveaxis(y, -1, self.axis), self.compute_dtype)

    def _normalize_by_batch(
        self, z: Tensor, kept: Tensor, gamma: Tensor, beta: Tensor
    ) -> tuple[Tensor, Moments]:
        moments, shifted, offset = _moments(z, kept)
        return self._normalize(shifted, offset, moments.variance, gamma, beta), moments

    def _normalize(
        self, shifted: Tensor, offset: Tensor, variance: Tensor, gamma: Tensor, beta: Tensor
    ) -> Tensor:
        gain = gamma * ops.rsqrt(variance + self.epsilon)
        return shifted * gain + (beta - offset * gain)

    def _update_moving_averages(self, moments: Moments) -> None:
        # A short batch counts for less, and one that is all padding for nothing.
        decay = 1 - ops.cast(moments.size > 0, moments.size.dtype) * (1 - self.momentum)
        weight = decay * self.moving_weight + moments.size
        share = ops.divide_no_nan(moments.size, weight)
        self.moving_weight.assign(weight)
        self.moving_mean.assign((1 - share) * self.moving_mean + share * moments.mean)
        self.moving_variance.assign((1 - share) * self.moving_variance + share * moments.variance)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ["axis", "momentum", "epsilon", "center", "scale"]
        names += [f"{name}_{kind}" for name in ("beta", "gamma") for kind in _WEIGHT_OPTIONS]
        own = {name: getattr(self, name) for name in names}
        return super().get_config() | keras.saving.serialize_keras_object(own)


_WEIGHT_OPTIONS = ("initializer", "regularizer", "constraint")


def _as_column(mask: Tensor, shape: Sequence[Tensor]) -> Tensor:
    """Broadcasts a mask of the leading axes to `shape`, and flattens it into one column."""
    mask = ops.reshape(mask, (*ops.shape(mask), *[1] * (len(shape) - len(mask.shape))))
    return ops.reshape(ops.broadcast_to(ops.cast(mask, "bool"), shape), (math.prod(shape), 1))
