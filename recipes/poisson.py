"""u_aa + u_bb = -2 pi^2 sin(pi a) sin(pi b) on the unit square, with u = 0 on its edge."""

import numpy as np
import tensorflow as tf


def exact(x):
    return np.sin(np.pi * x[:, :1]) * np.sin(np.pi * x[:, 1:])


def points(rng, model):
    along = np.linspace(0, 1, 50)
    edge = [np.c_[along, along * 0 + side] for side in (0, 1)]
    inside = rng.uniform(size=(1000, 2))
    return {
        "inside": inside,
        "source": -2 * np.pi**2 * exact(inside),
        "edge": np.concatenate(edge + [side[:, ::-1] for side in edge]),
    }


def residuals(model, inside, source, edge):
    a, b = inside[:, :1], inside[:, 1:]
    with tf.GradientTape(persistent=True) as outer:
        outer.watch([a, b])
        with tf.GradientTape() as inner:
            inner.watch([a, b])
            u = model(tf.concat([a, b], axis=1))
        u_a, u_b = inner.gradient(u, [a, b])
    laplacian = outer.gradient(u_a, a) + outer.gradient(u_b, b)
    return {"pde": laplacian - source, "boundary": model(edge)}


def report(model):
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), axis=-1).reshape(-1, 2)
    error = np.array(model(grid)) - exact(grid)
    return {"relative_l2_error": np.linalg.norm(error) / np.linalg.norm(exact(grid))}
