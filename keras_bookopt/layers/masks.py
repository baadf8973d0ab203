"""Bernoulli masks as a pure function of (key, step, row, column).

Hashing a counter gives the same mask eagerly, in a graph, under XLA and on any number of
replicas, at a fraction of the cost of the Philox generator that XLA would use.
"""

import numpy as np
from keras import ops

from ..backend import Tensor


def _word(value: int) -> Tensor:
    return ops.convert_to_tensor(np.uint32(value))


def mix(h: Tensor) -> Tensor:
    """The 32-bit finalizer of Austin Appleby's MurmurHash3, a bijection on uint32."""
    h = (h ^ ops.right_shift(h, _word(16))) * _word(0x85EBCA6B)
    h = (h ^ ops.right_shift(h, _word(13))) * _word(0xC2B2AE35)
    return h ^ ops.right_shift(h, _word(16))


def keep_mask(
    keep_prob: float, state: Tensor, first_row: Tensor, rows: Tensor, columns: Tensor
) -> Tensor:
    """Booleans of shape (rows, columns), for a `state` that holds the key and the step."""
    key, step = ops.unstack(ops.cast(state, "uint32"))
    # Odd constants keep a seed of 0 off the mixer's fixed point, and rows apart from columns.
    stream = mix(mix(key + _word(0x9E3779B9)) + step)
    row_words = mix(ops.cast(ops.arange(rows, dtype="int32") + first_row, "uint32") + stream)
    column_stream = mix(stream + _word(0x7F4A7C15))
    column_words = mix(ops.cast(ops.arange(columns, dtype="int32"), "uint32") + column_stream)
    words = mix(ops.expand_dims(row_words, 1) ^ ops.expand_dims(column_words, 0))
    return words < _word(min(round(keep_prob * 2**32), 2**32 - 1))
