"""The optimization chapter of *Deep Learning*, and Srivastava's dropout, for Keras 3.

Importing the package registers its classes, so that `keras.saving.load_model` finds them.
"""

from . import callbacks, initializers, layers, optimizers, schedules
from .training.ensemble import predict_ensemble
from .training.fit import fit
from .training.from_data import initialize_output_bias, initialize_unit_variance
from .training.statistics import recompute_batch_norm

__all__ = [
    "callbacks",
    "fit",
    "initialize_output_bias",
    "initialize_unit_variance",
    "initializers",
    "layers",
    "optimizers",
    "predict_ensemble",
    "recompute_batch_norm",
    "schedules",
]
