"""Monte Carlo dropout: the average prediction over many dropout masks."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from .. import backend
from ..backend import Tensor
from ..compat.layers import all_layers
from ..layers import Dropout
from ..support import checks, seeds
from .input_batches import InputBatches


class EnsemblePrediction(NamedTuple):
    """The result of `predict_ensemble`. Each field is nested as the model's outputs are.

    Attributes:
        mean: The mean prediction of the networks, for each row.
        std: The standard deviation of their predictions, for each row.
    """

    mean: Any
    std: Any


def predict_ensemble(
    model: keras.Model, x: Any, samples: int = 100, *, seed: int = 0, batch_size: int = 1024
) -> EnsemblePrediction:
    """Averages the predictions of `samples` networks drawn by the model's `Dropout` layers.

    `model.predict` approximates this average by scaling (Srivastava et al., 2014, section 7.5).
    Every row meets the same networks, so its result does not depend on the other rows. Batch
    norm stays in inference mode, and the model is left as it was.

    Args:
        model: A model with at least one `keras_bookopt.layers.Dropout`.
        x: The inputs: arrays, or a finite dataset of batches.
        samples: How many dropout masks to draw for each layer.
        seed: Decides which masks are drawn.
        batch_size: How many rows of arrays go through the model at a time.

    Returns:
        An `EnsemblePrediction`, which unpacks as `mean, std`.

    Example:
        >>> dropout = bookopt.layers.Dropout(keep_prob=0.8)
        >>> network = keras.Sequential([keras.Input((4,)), dropout, keras.layers.Dense(1)])
        >>> mean, std = bookopt.predict_ensemble(network, x, samples=20)
        >>> std.shape
        (50, 1)
    """
    dropouts = [layer for layer in all_layers(model) if isinstance(layer, Dropout)]
    if not dropouts:
        raise ValueError("The model has no keras_bookopt.layers.Dropout to draw networks from.")
    samples = checks.integer("samples", samples)
    seed = checks.integer("seed", seed, at_least=0)

    def predict_with_member(batch: Any, number: Tensor) -> Any:
        try:
            for position, layer in enumerate(dropouts):
                key = seeds.derive(seed, "ensemble", position)
                layer.ensemble_member = ops.stack([ops.convert_to_tensor(key, "int32"), number])
            return model(batch, training=False)
        finally:
            for layer in dropouts:
                layer.ensemble_member = None

    predict = backend.compiler.compile_function(predict_with_member)
    means, stds = [], []
    for batch in InputBatches(x, checks.integer("batch_size", batch_size)):
        # Welford's recurrence for each output. It stays exact when the variance is tiny.
        mean: dict[int, np.ndarray] = {}
        squared_deviations: dict[int, np.ndarray] = {}
        for n in range(samples):
            outputs = predict(batch, ops.convert_to_tensor(n, "int32"))
            for i, output in enumerate(tree.flatten(outputs)):
                gap = np.asarray(output, np.float64) - mean.get(i, 0.0)
                mean[i] = mean.get(i, 0.0) + gap / (n + 1)
                squared_deviations[i] = squared_deviations.get(i, 0.0) + gap**2 * (n / (n + 1))
        means.append(list(mean.values()))
        stds.append([np.sqrt(total / samples) for total in squared_deviations.values()])
    if not means:
        raise ValueError("The dataset has no batches.")
    return EnsemblePrediction(_joined(means, outputs), _joined(stds, outputs))


def _joined(batches: list[list[np.ndarray]], structure: Any) -> Any:
    """Concatenates each output over the batches, and nests the outputs like `structure`."""
    outputs = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    return tree.pack_sequence_as(structure, outputs)
