"""Callbacks that Keras lacks or gets wrong."""

from .diagnostics.callback import Curvature
from .training.callbacks import EarlyStopping

__all__ = ["Curvature", "EarlyStopping"]
