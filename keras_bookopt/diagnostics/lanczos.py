"""The spectrum of a symmetric matrix that is known only by its products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_TOLERANCE = 1e-5


class Spectrum(NamedTuple):
    """Ritz values in rising order. The first and the last are within `error` of eigenvalues.

    `shares` estimates what part of all the eigenvalues lies near each.
    """

    values: np.ndarray
    shares: np.ndarray
    error: float


def spectrum(
    product: Callable[[np.ndarray], np.ndarray], start: np.ndarray, most_steps: int
) -> Spectrum | None:
    """Lanczos's iteration with full reorthogonalisation. None if a product is not finite."""
    most_steps = min(most_steps, len(start))
    basis = np.empty((most_steps, len(start)), start.dtype)
    projected = np.zeros((most_steps + 1, most_steps + 1))
    v = start / np.linalg.norm(start)
    for k in range(most_steps):
        basis[k], known = v, basis[: k + 1]
        u = np.asarray(product(v))
        scale = float(np.abs(u).max()) or 1.0
        if not np.isfinite(scale):
            return None
        u = u / scale
        projected[k, k] = float(u @ v) * scale
        for _ in range(2):
            u = u - (known @ u) @ known
        length = float(np.linalg.norm(u))
        values, vectors = np.linalg.eigh(projected[: k + 1, : k + 1])
        error = length * scale * np.abs(vectors[-1, [0, -1]]).max()
        # A few more steps than the ends need give a picture of what lies between.
        if length < 1e-6 or (k >= 20 and error <= _TOLERANCE * np.abs(values).max()):
            break
        projected[k + 1, k], v = length * scale, u / length
    return Spectrum(values, vectors[0] ** 2, error)
