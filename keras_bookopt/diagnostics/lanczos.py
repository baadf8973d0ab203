"""The spectrum of a symmetric matrix that is known only by its products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_TOLERANCE = 1e-5


class Spectrum(NamedTuple):
    """Estimates of a matrix's eigenvalues.

    Attributes:
        values: The Ritz values, in rising order.
        shares: An estimate of the share of all the eigenvalues that lies near each value.
        error: The first and the last value are each within this distance of an eigenvalue.
    """

    values: np.ndarray
    shares: np.ndarray
    error: float


def spectrum(
    product: Callable[[np.ndarray], np.ndarray], start: np.ndarray, max_steps: int
) -> Spectrum | None:
    """Runs Lanczos's iteration, with full reorthogonalisation, from the vector `start`.

    `product` multiplies a vector by the matrix. Returns None if a product is not finite.
    """
    max_steps = min(max_steps, len(start))
    basis = np.empty((max_steps, len(start)), start.dtype)
    tridiagonal = np.zeros((max_steps + 1, max_steps + 1))
    v = start / np.linalg.norm(start)
    for k in range(max_steps):
        basis[k], known = v, basis[: k + 1]
        u = np.asarray(product(v))
        scale = float(np.abs(u).max()) or 1.0
        if not np.isfinite(scale):
            return None
        u = u / scale
        tridiagonal[k, k] = float(u @ v) * scale
        for _ in range(2):
            u = u - (known @ u) @ known
        length = float(np.linalg.norm(u))
        values, vectors = np.linalg.eigh(tridiagonal[: k + 1, : k + 1])
        error = length * scale * np.abs(vectors[-1, [0, -1]]).max()
        # A few more steps than the ends need give a picture of what lies between.
        if length < 1e-6 or (k >= 20 and error <= _TOLERANCE * np.abs(values).max()):
            break
        tridiagonal[k + 1, k], v = length * scale, u / length
    return Spectrum(values, vectors[0] ** 2, error)
