"""Callbacks that Keras lacks or gets wrong."""

from .curvature import Curvature
from .early_stopping import EarlyStopping
from .passive import PassiveCallback

__all__ = ["Curvature", "EarlyStopping", "PassiveCallback"]
