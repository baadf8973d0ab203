import numpy as np


def points(rng, model):
    x = rng.uniform(-1, 1, (12, 1))
    return {"x": x, "u": np.sin(2 * x)}


def residuals(model, x, u):
    return {"fit": model(x) - u}
