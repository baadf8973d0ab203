"""Shows validation the Polyak averages (section 8.7.3) that `fit` is going to return."""

import contextlib
from collections.abc import Iterator

import keras
from keras import ops

from ..compat.optimizers import moving_averages


@contextlib.contextmanager
def averaged_weights(optimizer: keras.Optimizer | None) -> Iterator[None]:
    """Puts the averages into the model for a while, if the optimizer has any yet."""
    pairs = moving_averages(optimizer)
    if optimizer is None or not pairs or not int(ops.convert_to_numpy(optimizer.iterations)):
        yield
        return
    raw_values = [weight.numpy() for weight, _ in pairs]
    for weight, average in pairs:
        weight.assign(average)
    try:
        yield
    finally:
        for (weight, average), value in zip(pairs, raw_values, strict=True):
            # A callback that set the weights meanwhile has the last word.
            if ops.all(ops.equal(weight, average)):
                weight.assign(value)
