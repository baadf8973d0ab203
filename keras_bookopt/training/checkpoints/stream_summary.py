"""Summarises a stream's contents, in a way that does not depend on the order of its rows."""

import contextlib
import zlib
from typing import Any

import numpy as np

from ... import backend
from ...backend.types import Batch, Tensor
from ..stream_source import StreamSource

# How much of a stream is read for its summary, in batches and in bytes.
_DATASET_LIMITS = 4096, 256 << 20
_GENERATOR_LIMITS = 64, 32 << 20

_ROUNDING = 3e-7
_STANDARD_ERRORS = 6


def _projected(array: np.ndarray) -> np.ndarray:
    """Returns one number for each row, which depends on all of the row's entries."""
    rows = np.atleast_1d(array)
    rows = rows.reshape(len(rows), rows[:1].size)
    if rows.dtype.kind in "OSU":
        rows = np.vectorize(lambda text: zlib.crc32(repr(text).encode()) / 2**32, [float])(rows)
    finite = np.nan_to_num(np.real(rows).astype(float), nan=0.5, posinf=1.5, neginf=-1.5)
    return finite @ np.cos(np.arange(rows.shape[1]) ** 2 + 1.0)


def _row_numbers(leaf: Tensor, rows: int) -> np.ndarray:
    parts = list(map(_projected, backend.batches.to_numpy(leaf)))
    if len(parts) == 1 and len(parts[0]) == rows:
        return parts[0]
    # A sparse or ragged tensor does not have one entry for each row, so its total is spread out.
    return np.full(rows, sum(part.sum() for part in parts) / max(rows, 1))


def _statistics(batch: Batch) -> np.ndarray:
    """Returns, for each row, a number for each tensor and the products of those numbers."""
    leaves = backend.batches.leaves(batch)
    rows = (tuple(leaves[0].shape) or (1,))[0] or 0
    numbers = np.stack([_row_numbers(leaf, rows) for leaf in leaves], axis=1)
    # The products with the last tensor tie each row's inputs to its target or its weight.
    return np.concatenate([numbers, numbers**2, numbers * np.roll(numbers, 1, axis=1)], axis=1)


def summary(source: StreamSource, anew: bool = False) -> dict[str, Any]:
    """Returns the means of some statistics over the stream's first rows, or over all of them.

    Args:
        anew: Whether to read another pass of a dataset than the first.
    """
    stream = source.stream
    # Training gets the very batches that are read here, so they must not be many epochs' worth.
    reads_little = stream.is_generator or (stream.wraps_generator and source.limit)
    most_batches, most_bytes = _GENERATOR_LIMITS if reads_little else _DATASET_LIMITS
    sums, squares, counts, size = [], [], [], 0
    with contextlib.closing(stream.preview(anew)) as batches:
        for batch in batches:
            statistics = _statistics(batch)
            sums.append(statistics.sum(axis=0))
            squares.append(np.square(statistics).sum(axis=0))
            counts.append(len(statistics))
            size += backend.batches.size_in_bytes(batch)
            if len(counts) >= most_batches or size >= most_bytes:
                break
    rows = max(sum(counts), 1)
    means, mean_squares = np.sum(sums, axis=0) / rows, np.sum(squares, axis=0) / rows
    # The rows of one batch may be alike, so the error is the larger of two estimates.
    by_row = np.maximum(mean_squares - means**2, 0) / rows
    by_batch = np.square(sums - np.outer(counts, means)).sum(axis=0) / rows**2
    return {
        "rows": rows,
        "largest_batch": max(counts, default=0),
        "means": means.tolist(),
        "sizes": np.sqrt(mean_squares).tolist(),
        "standard_errors": np.sqrt(np.maximum(by_row, by_batch)).tolist(),
    }


def has_changed(saved: dict[str, Any], now: dict[str, Any], source: StreamSource) -> bool:
    """Compares two summaries. What varies between two passes may differ by its sampling error."""
    if len(saved["means"]) != len(now["means"]):
        return True
    gaps = np.abs(np.subtract(saved["means"], now["means"]))
    rounding = _ROUNDING * np.array(now["sizes"])
    same_counts = all(saved[count] == now[count] for count in ("rows", "largest_batch"))
    if same_counts and (gaps <= rounding).all():
        return False
    source.stream.end_epoch()  # This is where a `PyDataset` shuffles.
    again = summary(source, anew=True)
    if not again["largest_batch"]:  # The dataset could be read only once.
        return True
    if saved["largest_batch"] != now["largest_batch"] == again["largest_batch"]:
        return True
    varies = np.abs(np.subtract(again["means"], now["means"])) > rounding
    if saved["rows"] != now["rows"] == again["rows"] and not varies.any():
        return True
    errors = np.hypot(saved["standard_errors"], now["standard_errors"])
    return bool((gaps > rounding + varies * _STANDARD_ERRORS * errors).any())
