"""The classes that a recipe may name. Nothing is ever imported by name."""

import functools
import inspect
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import keras

from .. import callbacks, initializers, layers, optimizers, schedules
from ..optimizers.second_order.driver import SecondOrderOptimizer

# These run or load code.
REFUSED = {
    "Lambda",
    "TFSMLayer",
    "TorchModuleWrapper",
    "JaxLayer",
    "FlaxLayer",
    "MeanMetricWrapper",
}
_NOT_COMPONENTS = {"InputLayer", "Wrapper", "LossScaleOptimizer", "MultiOptimizer"}

_SHORT_NAMES = {
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "msle": "MeanSquaredLogarithmicError",
}

# For each kind: the base class, our module, and Keras's.
_KINDS: dict[str, tuple[type, ModuleType | None, ModuleType]] = {
    "layer": (keras.Layer, layers, keras.layers),
    "optimizer": (keras.Optimizer, optimizers, keras.optimizers),
    "schedule": (
        keras.optimizers.schedules.LearningRateSchedule,
        schedules,
        keras.optimizers.schedules,
    ),
    "initializer": (keras.Initializer, initializers, keras.initializers),
    "regularizer": (keras.Regularizer, None, keras.regularizers),
    "constraint": (keras.constraints.Constraint, None, keras.constraints),
    "loss": (keras.Loss, None, keras.losses),
    "metric": (keras.Metric, None, keras.metrics),
}
KINDS = tuple(_KINDS)

CALLBACKS = {
    "early_stopping": callbacks.EarlyStopping,
    "reduce_lr_on_plateau": keras.callbacks.ReduceLROnPlateau,
}


@dataclass(frozen=True)
class Entry:
    """A class under one of its names, with any arguments that the name implies."""

    name: str
    cls: type
    implied: tuple[tuple[str, Any], ...] = ()

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The constructor's arguments, then Keras's common ones if it takes `**kwargs`."""
        parameters = _own_parameters(self.cls)
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            parameters += _common_parameters(self.cls)
        named: dict[str, inspect.Parameter] = {}
        for p in parameters:
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                named.setdefault(p.name, p)
        return named

    @property
    def first_positional(self) -> str | None:
        """The argument that `name: value` sets. Optimizers take all theirs by name."""
        first = next(iter(self.parameters.values()), None)
        if first is None or first.kind is first.KEYWORD_ONLY or self.implied:
            return None
        return None if issubclass(self.cls, keras.Optimizer) else first.name


def _common_parameters(cls: type) -> list[inspect.Parameter]:
    """Returns the arguments that Keras gives to every layer, or to every optimizer."""
    root = next((root for root in (keras.Layer, keras.Optimizer) if issubclass(cls, root)), None)
    # A second-order optimizer takes them only to explain why it refuses them.
    if root is None or issubclass(cls, SecondOrderOptimizer):
        return []
    # Each backend puts its own classes in between, and those only pass the arguments on.
    longest = max(map(_own_parameters, root.__mro__), key=len)
    return [p.replace(kind=p.KEYWORD_ONLY) for p in longest if p.kind is not p.VAR_KEYWORD]


def _own_parameters(cls: type) -> list[inspect.Parameter]:
    return list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]


def squeezed(name: str) -> str:
    """Returns a name without case or separators, so that `max_pooling_2d` is `MaxPooling2D`."""
    return re.sub(r"[_\s-]", "", name.lower())


def _spelling(class_name: str) -> str:
    """The name that docs and suggestions use: `conv2d`, `batch_norm`, `rmsprop_nesterov`."""
    for word in ("ReLU", "RMSProp", "RMSprop", "AdaGrad", "IoU", "SSBroyden"):
        class_name = class_name.replace(word, word.capitalize())
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", class_name).lower()


def _classes(module: ModuleType | None, base: type) -> dict[str, type]:
    members = {name: getattr(module, name) for name in getattr(module, "__all__", dir(module))}
    return {
        name: cls
        for name, cls in sorted(members.items())
        if inspect.isclass(cls) and issubclass(cls, base) and cls is not base
        if cls.__name__ not in _NOT_COMPONENTS
    }


@functools.cache
def entries(kind: str) -> dict[str, Entry]:
    """Returns the classes of one kind by their squeezed names.

    Where ours and Keras's have the same name it means ours, and `keras.NAME` means Keras's.
    """
    base, ours, theirs = _KINDS[kind]
    found = [Entry(_spelling(name), cls) for name, cls in _classes(ours, base).items()]
    stock = [Entry(_spelling(name), cls) for name, cls in _classes(theirs, base).items()]
    if kind == "layer":
        found.append(Entry("batch_normalization", layers.BatchNorm))
        stock += [
            Entry(name, keras.layers.Activation, (("activation", name),)) for name in activations()
        ]
    if kind == "initializer":
        stock += [Entry("uniform", theirs.RandomUniform), Entry("normal", theirs.RandomNormal)]
    if kind in ("loss", "metric"):
        short = _SHORT_NAMES | ({"rmse": "RootMeanSquaredError"} if kind == "metric" else {})
        stock += [Entry(n, getattr(theirs, cls), (("name", n),)) for n, cls in short.items()]
    found += stock + [Entry(f"keras.{e.name}", e.cls, e.implied) for e in stock]
    return {squeezed(entry.name): entry for entry in reversed(found)}


def is_default(name: str, argument: str, value: object) -> bool:
    """Returns whether a class of this name has this default value for the argument."""
    namesakes = (entries(kind).get(squeezed(name)) for kind in KINDS)
    parameters = (entry.parameters.get(argument) for entry in namesakes if entry)
    return any(parameter.default == value for parameter in parameters if parameter)


@functools.cache
def activations() -> list[str]:
    names = (name for name in dir(keras.activations) if not name.startswith("_"))
    return [name for name in names if name not in ("get", "serialize", "deserialize")]


def kind_of_argument(cls: type, name: str) -> str | None:
    """The kind of component that an argument takes, if it takes one."""
    if issubclass(cls, keras.Optimizer):
        return "schedule" if name in ("learning_rate", "momentum") else None
    if name in ("layer", "layers", "backward_layer", "cell", "cells"):
        return "layer"
    suffix = name.rpartition("_")[2]
    return suffix if suffix in ("initializer", "regularizer", "constraint") else None
