"""Seeded, shuffled and stratified splits."""

import numpy as np


def split(
    rows: int, share: float, seed: int, labels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows kept and of the rows held out, each in rising order.

    With `labels`, each class gives up the same share, as nearly as whole rows allow.
    """
    order = np.random.default_rng(seed).permutation(rows)
    if labels is not None:
        # Spread each class evenly from 0 to 1, and hold out the rows nearest 0.
        order = order[np.argsort(labels[order], kind="stable")]
        counts = np.bincount(labels)
        rank = np.arange(rows) - np.repeat(np.cumsum(counts) - counts, counts)
        order = order[np.argsort((rank + 0.5) / np.repeat(counts, counts), kind="stable")]
    held = max(1, round(rows * share)) if share else 0
    return np.sort(order[held:]), np.sort(order[:held])
