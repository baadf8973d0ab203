"""Whether a model's batch may be taken in parts."""

from typing import Any

import keras
import numpy as np

from .. import backend
from ..compat.layers import is_masked
from ..compat.models import compiled_losses
from .models import ModelObjective

_PROBE_ROWS = 24


def rows_are_independent(model: keras.Model, batch: Any) -> bool:
    """Whether the outputs and the loss of some rows are those of their parts put together.

    Trying it covers the user's own layers and losses, which a list of classes would not.
    """
    data = backend.batches
    rows = data.leaves(batch)[0].shape[0]
    if rows < 2 or not data.is_dense(batch):
        return False
    # A few rows may well miss the rare weights that these reductions divide by.
    losses = compiled_losses(model) if model.loss is not None else []
    if any(loss.reduction not in ("sum_over_batch_size", "mean") for _, loss, _ in losses):
        return False
    sample = data.take_rows(batch, np.unique(np.linspace(0, rows - 1, _PROBE_ROWS).astype(int)))
    rows = data.leaves(sample)[0].shape[0]
    objective = ModelObjective(model, sample)
    pieces = objective.unflatten(objective.current())

    def run(start: int, stop: int) -> tuple[float, list[Any]]:
        part = data.take_rows(sample, np.arange(start, stop))
        function = objective.function_of_weights(objective.loss_and_prediction, part, start)
        loss, prediction = function(pieces)[0]
        return float(np.asarray(loss).item()) * (stop - start) / rows, data.leaves(prediction)

    cut = max(1, rows // 3)
    (loss, whole), (head_loss, head), (tail_loss, tail) = run(0, rows), run(0, cut), run(cut, rows)
    tolerance = np.finfo(objective.dtype).eps ** 0.7

    def close(a: Any, b: Any) -> bool:
        a, b = np.asarray(a), np.asarray(b)
        return a.shape == b.shape and np.allclose(a, b, 0, tolerance * np.abs(a).max())

    # A masked loss is a mean over tokens, of which the parts need not have equal shares.
    return (
        not any(map(is_masked, whole))
        and close(loss, head_loss + tail_loss)
        and all(
            close(a, np.concatenate(parts)) for a, *parts in zip(whole, head, tail, strict=True)
        )
    )


def bytes_per_row(model: keras.Model, batch: Any) -> int:
    """Roughly the memory that a gradient takes for each row."""
    return backend.calculus.bytes_per_row(
        lambda part: (o := ModelObjective(model, part)).evaluate(o.current()).g, batch
    )
