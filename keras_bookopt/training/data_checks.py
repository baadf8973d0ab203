"""Finds faults in the data that compiled code would hide."""

from typing import Any

import keras
import numpy as np
from keras import ops

from .. import backend, keras_internals
from .runner import Runner
from .sources import Arrays, Block, Source

_WAY_OUT = "Fill in or remove such values."


def non_finite_entry(batch: Any) -> tuple[str, int] | None:
    """The part of the batch ("x", "y" or "sample_weight") and the row of a NaN or infinity."""
    parts = keras.utils.unpack_x_y_sample_weight(batch)
    for name, part in zip(("x", "y", "sample_weight"), parts, strict=True):
        found = backend.compiler().data.first_non_finite(part)
        if found is not None:
            return name, found[1]
    return None


def check(model: keras.Model, probe: Runner, training: Source, validation: Source | None) -> None:
    """Raises ValueError before any weight moves. Streams can't be checked in advance."""
    tolerated = False
    if isinstance(training, Arrays) and training.dense:
        _check_embedding_ids(model, training, "")
        if entry := non_finite_entry(training.data):
            # Some models mark missing values with NaN and cope, so try one step and see.
            rows = (entry[1] + np.arange(training.batch_size)) % training.rows
            tolerated = probe.survives(Block(Block(training.data, rows[None]).batch(0)))
            if not tolerated:
                raise ValueError(
                    f"`{entry[0]}` has a NaN or an infinity in row {entry[1]}, which would ruin "
                    f"the weights. {_WAY_OUT}"
                )
    if isinstance(validation, Arrays) and validation.dense:
        _check_embedding_ids(model, validation, "validation ")
        entry = non_finite_entry(validation.data)
        if entry and not tolerated:
            raise ValueError(
                f"The validation `{entry[0]}` has a NaN or an infinity in row {entry[1]}, though "
                f"the training data have none. {_WAY_OUT}"
            )


def _check_embedding_ids(model: keras.Model, source: Arrays, which: str) -> None:
    """XLA reads the nearest row for an id that is out of range, without a word."""
    x = keras.utils.unpack_x_y_sample_weight(source.data)[0]
    for layer, ids in keras_internals.layers_fed_by(model, x):
        if isinstance(layer, keras.layers.Embedding):
            low, high = (int(ops.convert_to_numpy(f(ids))) for f in (ops.min, ops.max))
            if low < -layer.input_dim or high >= layer.input_dim:
                raise ValueError(
                    f"The {which}ids for '{layer.name}' run from {low} to {high}, but its "
                    f"input_dim={layer.input_dim} allows 0 to {layer.input_dim - 1}. "
                    "Raise `input_dim`, or renumber the ids."
                )
