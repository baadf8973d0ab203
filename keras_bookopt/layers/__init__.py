"""Dropout with keep probabilities, and batch normalisation."""

from .batch_norm import BatchNorm
from .dropout import Dropout

__all__ = ["BatchNorm", "Dropout"]
