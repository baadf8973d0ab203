"""The optimizers of chapter 8 of *Deep Learning* (Goodfellow, Bengio and Courville, 2016)."""

from .first_order.adam import Adam, Adamax, Nadam
from .first_order.adaptive import AdaGrad, RMSProp, RMSPropNesterov
from .first_order.momentum import SGD, AveragedMomentum, Momentum, Nesterov
from .second_order.bfgs import BFGS, SSBFGS, SSBroyden
from .second_order.conjugate_gradient import ConjugateGradient
from .second_order.lbfgs import LBFGS
from .second_order.newton import LevenbergMarquardt, Newton
from .second_order.newton_cg import NewtonCG

__all__ = [
    "BFGS",
    "LBFGS",
    "SGD",
    "SSBFGS",
    "AdaGrad",
    "Adam",
    "Adamax",
    "AveragedMomentum",
    "ConjugateGradient",
    "LevenbergMarquardt",
    "Momentum",
    "Nadam",
    "Nesterov",
    "Newton",
    "NewtonCG",
    "RMSProp",
    "RMSPropNesterov",
    "SSBroyden",
]
