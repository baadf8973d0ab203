"""A model and a batch, or a function, as f(flat weights) with its derivatives."""

from .base import Objective, Point
from .functions import FunctionObjective, ResidualObjective
from .models import ModelObjective

__all__ = ["FunctionObjective", "ModelObjective", "Objective", "Point", "ResidualObjective"]
