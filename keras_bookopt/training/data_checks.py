"""Finds faults in arrays before any weight moves. Streams can't be checked in advance."""

import keras
import numpy as np
from keras import ops

from .. import backend
from ..backend.types import Batch
from ..compat.layers import layers_fed_by
from .sources import ArraySource, Block, Source
from .step_runner import StepRunner


def non_finite_entry(batch: Batch) -> tuple[str, int] | None:
    """Returns the part ("x", "y" or "sample_weight") and the row of a NaN or an infinity."""
    parts = keras.utils.unpack_x_y_sample_weight(batch)
    for name, part in zip(("x", "y", "sample_weight"), parts, strict=True):
        row = backend.batches.first_non_finite(part)
        if row is not None:
            return name, row
    return None


def refuse_non_finite(runner: StepRunner, training: Source, validation: Source | None) -> None:
    """Raises ValueError for a NaN or an infinity, unless a trial step shows that the model copes.

    Some models mark missing values with NaN on purpose.
    """
    for source, which in ((training, "The"), (validation, "The validation")):
        if not (isinstance(source, ArraySource) and (entry := non_finite_entry(source.data))):
            continue
        size = training.batch_size if isinstance(training, ArraySource) else source.batch_size
        rows = (entry[1] + np.arange(size)) % source.rows
        if not runner.stays_finite(Block(backend.batches.take_rows(source.data, rows))):
            ruined = "the weights" if source is training else "the validation loss"
            raise ValueError(
                f"{which} `{entry[0]}` has a NaN or an infinity in row {entry[1]}, which would "
                f"ruin {ruined}. Fill in or remove such values."
            )


def refuse_unknown_ids(model: keras.Model, training: Source, validation: Source | None) -> None:
    """Raises ValueError if an input goes straight to an `Embedding` that is too small for it.

    Any other id is checked when its step runs.
    """
    for source, which in ((training, "The"), (validation, "The validation")):
        if not (isinstance(source, ArraySource) and source.is_dense):
            continue
        x = keras.utils.unpack_x_y_sample_weight(source.data)[0]
        for layer, ids in layers_fed_by(model, x):
            if isinstance(layer, keras.layers.Embedding):
                low, high = (int(ops.convert_to_numpy(f(ids))) for f in (ops.min, ops.max))
                if low < -layer.input_dim or high >= layer.input_dim:
                    raise ValueError(
                        f"{which} ids for '{layer.name}' run from {low} to {high}, but its "
                        f"input_dim={layer.input_dim} allows 0 to {layer.input_dim - 1}. "
                        "Raise `input_dim`, or renumber the ids."
                    )
