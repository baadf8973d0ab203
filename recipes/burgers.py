"""u_t + u u_x = (0.01 / pi) u_xx for x in [-1, 1] and t in [0, 1].

It starts from u = -sin(pi x), is 0 at both ends, and forms a steep front at x = 0.
"""

import numpy as np
import tensorflow as tf
from scipy import stats

VISCOSITY = 0.01 / np.pi


def exact(x, t):
    """The Cole-Hopf solution, with its two integrals taken by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = np.pi * (x - np.sqrt(4 * VISCOSITY * t) * nodes)
    kernel = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    return -np.sum(np.sin(y) * kernel, 1, keepdims=True) / np.sum(kernel, 1, keepdims=True)


def points(rng, model):
    """A Sobol sequence, spread along x so that half of the points crowd around the front."""
    quantile, t = stats.qmc.Sobol(2, seed=rng).random(2048).T
    grid = np.linspace(-1, 1, 4001)
    shares = (stats.uniform(-1, 2).cdf(grid) + stats.laplace(0, 0.02).cdf(grid)) / 2
    x = np.interp(quantile, shares, grid)
    return {
        "inside": np.c_[x, t],
        "start": np.c_[np.linspace(-1, 1, 100), np.zeros(100)],
        "ends": np.c_[np.repeat([-1, 1], 50), np.tile(np.linspace(0, 1, 50), 2)],
    }


def residuals(model, inside, start, ends):
    x, t = inside[:, :1], inside[:, 1:]
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch([x, t])
            u = model(tf.concat([x, t], axis=1))
        u_x, u_t = inner.gradient(u, [x, t])
    return {
        "pde": u_t + u * u_x - VISCOSITY * outer.gradient(u_x, x),
        "initial": model(start) + tf.sin(np.pi * start[:, :1]),
        "boundary": model(ends),
    }


def report(model):
    x, t = (a.reshape(-1, 1) for a in np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101)))
    truth = exact(x, t)
    error = np.array(model(np.c_[x, t])) - truth
    return {"relative_l2_error": np.linalg.norm(error) / np.linalg.norm(truth)}
