"""Seeded, shuffled and stratified splits, and splits by order."""

import numpy as np

from ..support import seeds
from ..support.errors import InputError
from ..support.words import count_of


def split(
    rows: int, share: float, seed: int | None, labels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the rows kept and of the rows held out, each in rising order.

    Without a seed, the last rows are held out. With one and with `labels`, each class gives up
    the same share, as nearly as whole rows allow.
    """
    order = np.arange(rows)[::-1] if seed is None else np.random.default_rng(seed).permutation(rows)
    if labels is not None and seed is not None:
        # Spread each class evenly from 0 to 1, and hold out the rows nearest 0.
        order = order[np.argsort(labels[order], kind="stable")]
        counts = np.bincount(labels)
        rank = np.arange(rows) - np.repeat(np.cumsum(counts) - counts, counts)
        order = order[np.argsort((rank + 0.5) / np.repeat(counts, counts), kind="stable")]
    held = max(1, round(rows * share)) if share else 0
    return np.sort(order[held:]), np.sort(order[:held])


def divide(
    rows: int, validation: float, test: float, seed: int, labels: np.ndarray | None, ordered: bool
) -> dict[str, np.ndarray]:
    """Returns the positions of the "train" rows, and of any "val" and "test" rows."""
    parts = {"train": np.arange(rows)}
    for name, purpose, share in (("test", "test", test), ("val", "validation", validation)):
        if share:
            left = parts["train"]
            split_seed = None if ordered else seeds.derive(seed, purpose)
            kept, held = split(
                len(left), share, split_seed, None if labels is None else labels[left]
            )
            if not len(kept):
                raise InputError(
                    f"holding out {share:g} of {count_of(len(left), 'row')} leaves none to "
                    "train on."
                )
            parts |= {"train": left[kept], name: left[held]}
    return parts
