"""Dropout with keep probabilities, and batch normalisation."""

# These register the layers that recipes put in their models, so that a run's model loads.
from . import one_hot, standardize  # noqa: F401
from .batch_norm import BatchNorm
from .dropout import Dropout

__all__ = ["BatchNorm", "Dropout"]
