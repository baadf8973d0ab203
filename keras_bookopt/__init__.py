"""The optimization chapter of *Deep Learning*, and Srivastava's dropout, for Keras 3.

Importing the package registers its classes, so that `keras.saving.load_model` finds them. The
commands, such as `train` and `predict`, are imported when they are first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import callbacks, initializers, layers, losses, optimizers, schedules
from .backend.process_settings import use_float64
from .model_tools.batch_norm_statistics import recompute_batch_norm
from .model_tools.initialize import initialize_output_bias, initialize_unit_variance
from .model_tools.mask_ensemble import predict_ensemble
from .solving.minimize import least_squares, minimize
from .support.errors import InputError, UnsupportedVersionError, WorkerError, WriteError
from .training.attach import attach
from .training.fit import fit

if TYPE_CHECKING:
    from .commands.check import check
    from .commands.diagnose import diagnose
    from .commands.export import export
    from .commands.predict import predict
    from .commands.self_check import self_check
    from .commands.sweeps.sweep import sweep
    from .commands.train import train
    from .commands.verify import verify
    from .recipe.json_schema import json_schema

_IMPORTED_ON_FIRST_USE = {
    "check": ".commands.check",
    "diagnose": ".commands.diagnose",
    "export": ".commands.export",
    "json_schema": ".recipe.json_schema",
    "predict": ".commands.predict",
    "self_check": ".commands.self_check",
    "sweep": ".commands.sweeps.sweep",
    "train": ".commands.train",
    "verify": ".commands.verify",
}

__all__ = [
    "InputError",
    "UnsupportedVersionError",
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


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_FIRST_USE[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
