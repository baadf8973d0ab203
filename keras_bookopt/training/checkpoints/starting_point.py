"""Describes the weights that a call starts from, as far as the user has chosen them.

A script need not seed its initializers, so what they may have drawn is left out. A bias starts as
a constant, which tells new weights from loaded ones, and one loaded file from another.
"""

import numpy as np

from ..task import Task
from .behaviour import summary

# Weights that were computed from data may differ by this much on other hardware.
_TOLERANCE = 1e-4

Description = dict[str, list[float]]


def describe(task: Task) -> Description:
    """Summarises, by position, the variables of no layer and those that start as constants."""
    constant = set()
    for layer in task.layers():
        for name, weight in vars(layer).items():
            initializer = getattr(layer, f"{name}_initializer", None)
            if type(initializer).__name__ in ("Zeros", "Ones", "Constant"):
                constant.add(id(weight))
    return {
        str(position): summary(weight.numpy())
        for position, weight in enumerate(task.subject.weights)
        if weight.trainable and (id(weight) in constant or "/" not in weight.path)
    }


def differ(saved: Description, now: Description) -> bool:
    """Returns whether any variable that both describe has another value."""
    return not all(
        np.allclose(saved[key], now[key], rtol=0, atol=_TOLERANCE * saved[key][0])
        for key in saved.keys() & now.keys()
    )
