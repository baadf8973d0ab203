"""The optimizers of chapter 8 of *Deep Learning* (Goodfellow, Bengio and Courville, 2016)."""

from .first_order.adam import Adam, Adamax, Nadam
from .first_order.adaptive import AdaGrad, RMSProp, RMSPropNesterov
from .first_order.momentum import SGD, AveragedMomentum, Momentum, Nesterov

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "Adamax",
    "AveragedMomentum",
    "Momentum",
    "Nadam",
    "Nesterov",
    "RMSProp",
    "RMSPropNesterov",
]
