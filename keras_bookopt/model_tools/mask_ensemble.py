"""Prediction by an ensemble of thinned networks."""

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


class Ensemble(NamedTuple):
    """The mean and the standard deviation of the predictions, each nested as the outputs are."""

    mean: Any
    std: Any


def predict_ensemble(
    model: keras.Model, x: Any, samples: int = 100, *, seed: int = 0, batch_size: int = 1024
) -> Ensemble:
    """Averages the predictions of `samples` networks drawn by the model's `Dropout` layers.

    `model.predict` approximates this average by scaling (Srivastava et al., 2014, section 7.5).
    Every row meets the same networks, so its result does not depend on the other rows. Batch
    norm stays in inference mode, and the model is left as it was.
    """
    dropouts = [x for x in all_layers(model) if isinstance(x, Dropout)]
    if not dropouts:
        raise ValueError("The model has no keras_bookopt.layers.Dropout to draw networks from.")
    samples = checks.integer("samples", samples)
    seed = checks.integer("seed", seed, at_least=0)

    def member(batch: Any, number: Tensor) -> Any:
        try:
            for position, layer in enumerate(dropouts):
                key = seeds.derive(seed, "ensemble", position)
                layer.ensemble_member = ops.stack([ops.convert_to_tensor(key, "int32"), number])
            return model(batch, training=False)
        finally:
            for layer in dropouts:
                layer.ensemble_member = None

    predict = backend.compiler.compile_function(member)
    means, spreads = [], []
    for batch in InputBatches(x, checks.integer("batch_size", batch_size)):
        # Welford's recurrence, which loses nothing when the spread is small beside the mean.
        mean: dict[int, np.ndarray] = {}
        squares: dict[int, np.ndarray] = {}
        for n in range(samples):
            outputs = predict(batch, ops.convert_to_tensor(n, "int32"))
            for i, output in enumerate(tree.flatten(outputs)):
                gap = np.asarray(output, np.float64) - mean.get(i, 0.0)
                mean[i] = mean.get(i, 0.0) + gap / (n + 1)
                squares[i] = squares.get(i, 0.0) + gap**2 * (n / (n + 1))
        means.append(list(mean.values()))
        spreads.append([np.sqrt(s / samples) for s in squares.values()])
    return Ensemble(
        *(
            tree.pack_sequence_as(outputs, [np.concatenate(p) for p in zip(*parts, strict=True)])
            for parts in (means, spreads)
        )
    )
