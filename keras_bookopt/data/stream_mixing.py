"""Shuffles a stream in windows of rows that fit in memory, and notices when that is not enough."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..callbacks.passive import PassiveCallback
from ..support import seeds

WINDOW_BYTES = 128 << 20

_WORDS_AT_ONCE = 1 << 18

# A stream counts as sorted above this chi-squared per row. Sorting by class gives at least 1.
_MOST_DEPENDENCE = 0.1
_STANDARD_ERRORS = 6


def scrambled(words: np.ndarray) -> np.ndarray:
    """Mixes the bits of each uint64. It maps no two words to one, and zero to zero."""
    words = words * np.uint64(0x9E3779B97F4A7C15)
    return (words ^ words >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


def row_hashes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns a uint64 for each example, which depends on its inputs and its targets."""
    return scrambled(scrambled(_array_hashes(x)) + _array_hashes(y))


def _array_hashes(array: np.ndarray) -> np.ndarray:
    """Trailing zero bytes add nothing, so it does not matter how wide an array of text is."""
    row_bytes = array[:1].nbytes
    width = -(-row_bytes // 8)
    odd_factors = scrambled(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    hashes, step = np.zeros(len(array), np.uint64), max(1, _WORDS_AT_ONCE // max(width, 1))
    for start in range(0, len(array), step):
        rows = np.ascontiguousarray(array[start : start + step])
        padded = np.zeros((len(rows), 8 * width), np.uint8)
        padded[:, :row_bytes] = rows.reshape(len(rows), -1).view(np.uint8)
        # Two rounds, because one leaves the low bits blind to the sign of a number.
        words = scrambled(scrambled(padded.view(np.uint64)) * odd_factors)
        hashes[start : start + step] = words.sum(axis=1)
    return hashes


class EpochOrder(PassiveCallback):
    """Orders each window's rows by the seed and the epoch alone, so that a run resumes exactly.

    It learns the epoch as a callback of `fit`. Without that it gives the first epoch's order.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._epoch = seed, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def of_window(self, number: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Returns the positions of a window's rows, in the order in which to train on them."""
        rng = np.random.default_rng(seeds.derive(self._seed, "window", self._epoch, int(number)))
        # Sorting first undoes any shuffling of the stream's own, which might not repeat.
        return rng.permutation(np.argsort(row_hashes(x, y)))


def differs_between_windows(chunks: Iterable[np.ndarray], kinds: int, window_rows: int) -> bool:
    """Tests whether a stream's windows hold the labels in clearly different shares.

    Args:
        chunks: The stream's labels in pieces, as whole numbers below `kinds`.
    """
    # For Pearson's chi-squared, each label needs only its total and its sum of count^2 / rows.
    totals, squares, window = np.zeros(kinds), np.zeros(kinds), np.zeros(kinds)
    windows = 0
    for labels in chunks:
        if window.sum() >= window_rows:
            squares += window**2 / window.sum()
            window, windows = np.zeros(kinds), windows + 1
        counts = np.bincount(labels, minlength=kinds)
        window, totals = window + counts, totals + counts
    squares += window**2 / max(window.sum(), 1)
    present, rows = totals > 0, totals.sum()
    chi_squared = rows * ((squares[present] / totals[present]).sum() - 1)
    by_chance = (present.sum() - 1) * windows
    allowed = max(_MOST_DEPENDENCE * rows, _STANDARD_ERRORS * np.sqrt(2 * by_chance))
    return bool(chi_squared > by_chance + allowed)
