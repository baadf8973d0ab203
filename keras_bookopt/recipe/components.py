"""Checks `name: {arguments}` against a constructor, and builds it."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree
from keras.optimizers.schedules import LearningRateSchedule

from ..support.errors import InputError, KeyPath, suggestion
from . import catalogue
from .catalogue import Entry

_CODE_KEYS = {"class_name", "module", "registered_name"}

# TensorFlow names its operations after these objects, and allows only some characters.
_NAME_OPERATIONS = (keras.Layer, keras.Loss, keras.Optimizer, LearningRateSchedule)
_TENSORFLOW_NAME = re.compile(r"[A-Za-z0-9_.\\/>-]*")


@dataclass(frozen=True)
class Component:
    """A class with checked arguments, some of which may be components themselves."""

    entry: Entry
    arguments: dict[str, Any]
    key: KeyPath

    def build(self) -> Any:
        arguments = _map_components(self.arguments, Component.build)
        with blaming(self.key, self.entry.name):
            return self.entry.cls(**arguments)

    def with_default(self, **defaults: Any) -> "Component":
        """Returns a copy with these arguments, where the recipe gives no value for them."""
        given = {name: value for name, value in self.arguments.items() if value is not None}
        return Component(self.entry, self.arguments | defaults | given, self.key)

    def written(self) -> Any:
        """The recipe text for the component, with its defaults."""
        arguments = self.written_arguments()
        return {self.entry.name: arguments} if arguments else self.entry.name

    def written_arguments(self) -> dict[str, Any]:
        defaults = {
            name: list(p.default) if isinstance(p.default, tuple) else p.default
            for name, p in self.entry.parameters.items()
            if name in self.arguments
            or (isinstance(p.default, bool | int | float | str | tuple) and name != "autocast")
        }
        return defaults | _map_components(self.arguments, Component.written)


def _map_components(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_components(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_components(item, function) for item in value]
    return function(value) if isinstance(value, Component) else value


@contextlib.contextmanager
def blaming(key: KeyPath, subject: str) -> Iterator[None]:
    """Reports whatever Keras raises about a user's arguments as a fault at `key`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        text = re.sub(r"\x1b\[\d+m", "", str(error)).split("Arguments received by")[0]
        raise InputError(f"{subject}: {' '.join(text.split())[:500]}", key) from error


def name_and_arguments(kind: str, spec: Any, key: KeyPath) -> tuple[str, Any]:
    if isinstance(spec, str):
        return spec, None
    if isinstance(spec, dict):
        _refuse_code(spec, key)
        if len(spec) == 1:
            return next(iter(spec.items()))
    found = f"the keys {', '.join(spec)}" if isinstance(spec, dict) and spec else repr(spec)
    raise InputError(
        f"one {kind} is `name` or `name: {{arguments}}`, but this has {found}. "
        "Arguments are indented further than the name.",
        key,
    )


def parse(kind: str, spec: Any, key: KeyPath) -> Component:
    name, given = name_and_arguments(kind, spec, key)
    entries = catalogue.entries(kind)
    entry = entries.get(catalogue.squeezed(name))
    if entry is None:
        raise InputError(_unknown(kind, name), (*key, name))
    if entry.cls.__name__ in catalogue.REFUSED:
        raise InputError(f"'{name}' runs or loads code, which a recipe may not do.", key)
    return with_arguments(entry, given, (*key, name))


def _unknown(kind: str, name: str) -> str:
    if kind == "optimizer" and name in catalogue.entries(kind)["adam"].parameters:
        return f"'{name}' belongs under the optimizer's name, as in optimizer.adam.{name}."
    names = [
        e.name for e in catalogue.entries(kind).values() if e.cls.__name__ not in catalogue.REFUSED
    ]
    names = [n for n in names if n.startswith("keras.") == name.startswith("keras.")]
    if kind == "layer":
        names.append("repeat")
    return f"unknown {kind} '{name}'. {suggestion(name, names)}"


def with_arguments(entry: Entry, given: Any, key: KeyPath) -> Component:
    parameters = entry.parameters
    if "keep_prob" in parameters and (not isinstance(given, dict) or "rate" in given):
        raise InputError(
            "dropout takes the probability of keeping a unit, by name. For Keras's rate of 0.2, "
            "write `dropout: {keep_prob: 0.8}`.",
            key,
        )
    if given is not None and not isinstance(given, dict):
        if entry.first_positional is None:
            raise InputError(
                f"{entry.name} takes its arguments by name, as in "
                f"`{entry.name}: {{{next(iter(parameters), 'name')}: ...}}`.",
                key,
            )
        given = {entry.first_positional: given}
    arguments: dict[str, Any] = {}
    for name, value in (dict(entry.implied) | (given or {})).items():
        if name not in parameters:
            way_out = (
                "Write decimals with a point."
                if name[:1].isdigit()
                else suggestion(name, parameters)
            )
            raise InputError(f"{entry.name} has no argument '{name}'. {way_out}", (*key, name))
        arguments[name] = _argument(entry, parameters[name], value, (*key, name))
    for name, p in parameters.items():
        # Initializers draw their seeds in the order in which they are made. So default ones are
        # made here too, and a recipe that spells them out gets the same weights.
        if name.endswith("_initializer") and isinstance(p.default, str):
            arguments[name] = arguments.get(name) or parse("initializer", p.default, key)
    arguments = {name: arguments[name] for name in parameters if name in arguments}
    if entry.cls.__name__ == "Normalization" and arguments.get("mean") is None:
        raise InputError(
            "normalization would need `adapt`. Inputs are scaled already; else use batch_norm.",
            key,
        )
    missing = [n for n, p in parameters.items() if p.default is p.empty and n not in arguments]
    if missing:
        raise InputError(f"{entry.name} needs {' and '.join(f'`{n}`' for n in missing)}.", key)
    return Component(entry, arguments, key)


def _argument(entry: Entry, parameter: inspect.Parameter, value: Any, key: KeyPath) -> Any:
    name, default = parameter.name, parameter.default
    kind = catalogue.kind_of_argument(entry.cls, name)
    if kind == "layer" and isinstance(value, list):
        return [parse(kind, item, (*key, i)) for i, item in enumerate(value)]
    if kind and value is not None and (kind != "schedule" or isinstance(value, dict)):
        return parse(kind, value, key)
    if name.endswith("activation") and value is not None:
        if str(value).lower() not in catalogue.activations():
            way_out = suggestion(value, catalogue.activations())
            raise InputError(f"unknown activation '{value}'. {way_out}", key)
        return value.lower()
    if name == "name" and value is not None and issubclass(entry.cls, _NAME_OPERATIONS):
        _check_name(entry, value, key)
    if name == "vocabulary" and isinstance(value, str):
        raise InputError("give the vocabulary as a list: a layer may not read files.", key)
    # Keras takes any text as true, and wants 1.0 where people write 1.
    if isinstance(default, bool) and not isinstance(value, bool):
        raise InputError(f"`{name}` is true or false, not {value!r}.", key)
    if (
        isinstance(default, int | float)
        and not isinstance(default, bool)
        and isinstance(value, str | bool)
    ):
        raise InputError(f"`{name}` is a number such as 2 or 1e-3, not {value!r}.", key)
    is_rate = issubclass(entry.cls, LearningRateSchedule) and re.search(
        "learning_rate|values", name
    )
    if isinstance(default, float) or is_rate:
        return tree.map_structure(lambda x: float(x) if type(x) is int else x, value)
    is_count = isinstance(default, int) or re.search("units|filters|_dim|_size|_steps", name)
    return int(value) if is_count and isinstance(value, float) and value.is_integer() else value


def _check_name(entry: Entry, name: Any, key: KeyPath) -> None:
    """Keras accepts any text, and TensorFlow would refuse it only when training starts."""
    if not isinstance(name, str):
        raise InputError(f"a name is text, so put {name!r} in quotes.", key)
    if keras.config.backend() != "tensorflow":
        return
    if not _TENSORFLOW_NAME.fullmatch(name):
        raise InputError(
            f"TensorFlow refuses the name {name!r}. Use only A to Z, a to z, digits, '_' and '-'.",
            key,
        )
    if issubclass(entry.cls, keras.Optimizer) and name.startswith(tuple("_-\\>")):
        raise InputError(f"an optimizer's name can't start with '{name[0]}'. Use a letter.", key)


def _refuse_code(value: Any, key: KeyPath) -> None:
    """Keras would import the class that such a dictionary names."""
    if isinstance(value, dict) and (named := _CODE_KEYS & value.keys()):
        raise InputError(
            f"`{min(named)}` would import a class by name, which a recipe may not do. "
            "Write `name: {arguments}`.",
            (*key, min(named)),
        )
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_code(item, (*key, name))
