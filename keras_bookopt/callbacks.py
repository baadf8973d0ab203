"""Callbacks that Keras lacks or gets wrong."""

from .training.callbacks import EarlyStopping

__all__ = ["EarlyStopping"]
