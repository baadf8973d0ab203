"""Made-up data for the recipes that illustrate the chapter."""

import numpy as np


def valley():
    """A linear target of two inputs that nearly agree. The Hessian's condition number is 400."""
    shared, apart = np.random.default_rng(0).normal(size=(2, 500))
    return np.stack([shared + apart / 20, shared - apart / 20], axis=1), shared + apart


def cliffs():
    """A linear target. One row in a hundred is far out, which gives its batch a huge gradient."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 4))
    x[::100] *= 30
    return x, x.sum(axis=1) + rng.normal(size=2000) / 10
