"""NIST's nonlinear regressions (Statistical Reference Datasets), read from `../shared/nist`."""

import re
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras.ops import cos, exp, sin

import keras_bookopt as bookopt

FOLDER = Path(__file__).parents[2] / "shared" / "nist"


def _enso(b, x):
    waves = [(b[1], b[2], 12), (b[4], b[5], b[3]), (b[7], b[8], b[6])]
    angle = 2 * np.pi * x
    return b[0] + sum(c * cos(angle / period) + s * sin(angle / period) for c, s, period in waves)


def _bump(height, centre, width, x):
    return height * exp(-(((x - centre) / width) ** 2))


MODELS = {
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": lambda b, x: (
        b[0] * exp(-b[1] * x) + _bump(b[2], b[3], b[4], x) + _bump(b[5], b[6], b[7], x)
    ),
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos3": lambda b, x: sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Nelson": lambda b, x, z: b[0] - b[1] * x * exp(-b[2] * z),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
}


class Problem(NamedTuple):
    starts: np.ndarray
    certified: np.ndarray
    y: np.ndarray
    inputs: np.ndarray

    def digits(self, b):
        """To how many significant digits every parameter agrees with its certified value."""
        return -np.log10(np.max(np.abs(np.array(b) / self.certified - 1)) + 1e-16)


def read(name):
    text = (FOLDER / f"{name}.dat").read_text()
    table = np.loadtxt(re.findall(r"^\s*b\d+ =(.*)", text, re.M))
    y, *inputs = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:]).T
    return Problem(
        table[:, :2].T, table[:, 2], np.log(y) if name == "Nelson" else y, np.array(inputs)
    )


def solve(name, start, optimizer, steps=5000, **options):
    """The digits reached from one of the two starting points, and the result."""
    problem = read(name)
    b = keras.Variable(problem.starts[start], dtype="float64")
    inputs = [keras.ops.convert_to_tensor(x, "float64") for x in problem.inputs]
    result = bookopt.least_squares(
        lambda: MODELS[name](b, *inputs) - problem.y, [b], optimizer, steps, **options
    )
    return problem.digits(b), result
