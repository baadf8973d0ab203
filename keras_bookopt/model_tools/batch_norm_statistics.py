"""Exact population statistics for batch norm."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

from ..compat.layers import all_layers
from ..layers.batch_norm import BatchNorm, Moments
from ..support import checks
from .input_batches import InputBatches


class _StopForwardPass(BaseException):
    """Ends a forward pass early. Keras would rewrite an ordinary `Exception` as an error."""


def recompute_batch_norm(model: keras.Model, x: Any, batch_size: int = 1024) -> None:
    """Gives each trainable `BatchNorm` the mean and variance of its inputs over all of `x`.

    This is the last step of Ioffe and Szegedy's algorithm 2, taken with dropout off. It goes
    layer by layer, each seeing the corrected outputs of those before it, so that the result
    depends neither on `batch_size` nor on the order of the rows. That takes one partial pass
    over `x` for each layer, or a single pass if `x` fits in one batch.

    Args:
        model: A built model. Only the moving statistics of its `BatchNorm` layers change.
        x: The training inputs: arrays, or a finite dataset of batches.
        batch_size: How many rows of arrays go through the model at a time.

    Example:
        >>> norm = bookopt.layers.BatchNorm()
        >>> bookopt.recompute_batch_norm(keras.Sequential([keras.Input((4,)), norm]), x)
        >>> np.allclose(norm.moving_mean.numpy(), x.mean(axis=0), atol=1e-5)
        True
    """
    layers = [
        layer for layer in all_layers(model) if isinstance(layer, BatchNorm) and layer.trainable
    ]
    if not layers:
        return
    source = InputBatches(x, checks.integer("batch_size", batch_size))
    calls: list[BatchNorm] = []
    with _observing(layers, lambda layer, moments: calls.append(layer)):
        model(next(iter(source)), training=False)
    if source.is_one_batch and len(set(calls)) == len(calls):
        with _observing(layers, lambda layer, moments: _assign(layer, _in_float64(moments))):
            model(next(iter(source)), training=False)
        return
    for layer in dict.fromkeys(calls):
        _assign(layer, _population_moments(model, layer, calls.count(layer), iter(source)))


def _population_moments(
    model: keras.Model, layer: BatchNorm, calls: int, batches: Iterator[Any]
) -> Moments:
    """Returns the moments of all the inputs of a layer that each batch calls `calls` times."""
    total, seen = Moments(0.0, 0.0, 0.0), 0

    def add(_: BatchNorm, moments: Moments) -> None:
        nonlocal total, seen
        total, seen = _pooled(total, _in_float64(moments)), seen + 1
        if seen % calls == 0:
            raise _StopForwardPass

    with _observing([layer], add):
        for batch in batches:
            with contextlib.suppress(_StopForwardPass):
                model(batch, training=False)
    return total


@contextlib.contextmanager
def _observing(
    layers: list[BatchNorm], observer: Callable[[BatchNorm, Moments], None]
) -> Iterator[None]:
    """Makes each call of the layers report the moments of its input to `observer`."""
    for layer in layers:
        layer.observer = partial(observer, layer)
    try:
        yield
    finally:
        for layer in layers:
            layer.observer = None


def _in_float64(moments: Moments) -> Moments:
    return Moments(*(np.asarray(value, np.float64) for value in moments))


def _pooled(a: Moments, b: Moments) -> Moments:
    """Returns the moments of two groups taken together, by the law of total variance."""
    share = b.size / max(a.size + b.size, 1)
    gap = b.mean - a.mean
    variance = (1 - share) * a.variance + share * b.variance + share * (1 - share) * gap**2
    return Moments(a.size + b.size, a.mean + share * gap, variance)


def _assign(layer: BatchNorm, moments: Moments) -> None:
    if not np.isfinite(moments.variance).all():
        raise ValueError(f"The inputs of '{layer.name}' are not all finite. Check `x` for NaN.")
    layer.moving_mean.assign(moments.mean)
    layer.moving_variance.assign(moments.variance)
    layer.moving_weight.assign(moments.size)
