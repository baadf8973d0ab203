"""The optimization chapter of *Deep Learning*, and Srivastava's dropout, for Keras 3.

Importing the package registers its classes, so that `keras.saving.load_model` finds them.
"""

from . import callbacks, initializers, layers, losses, optimizers, schedules
from .errors import InputError, WorkerError, WriteError
from .precision import use_float64
from .recipe.json_schema import json_schema
from .runs.check import check
from .runs.diagnose import diagnose
from .runs.export import export
from .runs.predict import predict
from .runs.self_check import self_check
from .runs.sweeps.sweep import sweep
from .runs.train import train
from .runs.verify import verify
from .training.attach import attach
from .training.ensemble import predict_ensemble
from .training.fit import fit
from .training.from_data import initialize_output_bias, initialize_unit_variance
from .training.minimize import least_squares, minimize
from .training.statistics import recompute_batch_norm

__all__ = [
    "InputError",
    "WorkerError",
    "WriteError",
    "attach",
    "callbacks",
    "check",
    "diagnose",
    "export",
    "fit",
    "initialize_output_bias",
    "initialize_unit_variance",
    "initializers",
    "json_schema",
    "layers",
    "least_squares",
    "losses",
    "minimize",
    "optimizers",
    "predict",
    "predict_ensemble",
    "recompute_batch_norm",
    "schedules",
    "self_check",
    "sweep",
    "train",
    "use_float64",
    "verify",
]
