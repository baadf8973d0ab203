"""Bernoulli masks as a pure function of (key, step, row, column).

Hashing a counter gives the same mask eagerly, in a graph, under XLA and on any number of
replicas, at a fraction of the cost of the Philox generator that XLA would use.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from keras import ops

from ..backend import Tensor, tensors
from ..support.hashes import fold, mix, scramble, word

_batch_part: contextvars.ContextVar[tuple[Tensor, Tensor]] = contextvars.ContextVar(
    "batch_part", default=(None, None)
)


@contextlib.contextmanager
def rows_from(first: Tensor, real: Tensor = None) -> Iterator[None]:
    """Declares that the model is being called on part of a batch, starting at row `first`.

    `real` says which of its rows hold data, as opposed to padding.
    """
    token = _batch_part.set((first, real))
    try:
        yield
    finally:
        _batch_part.reset(token)


def first_row(rows: Tensor) -> Tensor:
    """Returns the index, in the whole batch, of the first of this call's `rows`."""
    declared = _batch_part.get()[0]
    return tensors.row_offset(rows) if declared is None else declared


def real_rows() -> Tensor | None:
    """Returns which of this call's rows are not padding, or None if there is no padding."""
    return _batch_part.get()[1]


def keep_mask(
    keep_prob: float, state: Tensor, start: Tensor, rows: Tensor, columns: Tensor
) -> Tensor:
    """Returns booleans of shape (rows, columns), for a `state` that holds the key and the step."""
    key, step = ops.unstack(ops.cast(state, "uint32"))
    # Odd constants keep a seed of 0 off the mixer's fixed point, and rows apart from columns.
    stream = mix(mix(key + word(0x9E3779B9)) + step)
    row_numbers = ops.cast(ops.arange(rows, dtype="int32") + start, "uint32") + stream
    column_stream = mix(stream + word(0x7F4A7C15))
    column_numbers = ops.cast(ops.arange(columns, dtype="int32"), "uint32") + column_stream
    # This is `mix(mix(row) ^ mix(column))` in half the passes. `mix` is `fold`, `scramble` and
    # `fold` again. Two folds in a row cancel, and the last would not change the high bits.
    row_words, column_words = scramble(fold(row_numbers)), scramble(fold(column_numbers))
    words = scramble(ops.expand_dims(row_words, 1) ^ ops.expand_dims(column_words, 0))
    return words < word(min(round(keep_prob * 2**32), 2**32 - 1))
