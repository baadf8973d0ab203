"""Reads a recipe and checks all of it that can be checked without its data."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic

from ..errors import InputError, KeyPath, suggestion
from . import components, layering, schema, stack
from .components import Component
from .document import Node
from .phases import Phase


class Recipe:
    """A recipe with its bases and overrides laid in, and its components looked up."""

    def __init__(self, source: str | Path, overrides: Sequence[str] = ()) -> None:
        self.path = layering.locate(source)
        self._root = layering.assemble(self.path, overrides)
        with self.locating_errors():
            self.settings = settings = _validated(self._root)
            self.layers = stack.parse(settings.model, ("model",))
            self.phases = [Phase.parse(p, ("train", i)) for i, p in enumerate(settings.train)]
            self.loss = None
            if settings.loss is not None:
                self.loss = components.parse("loss", settings.loss, ("loss",))
            self.metrics = [
                components.parse("metric", spec, ("metrics", i))
                for i, spec in enumerate(settings.metrics)
            ]
        for name in schema.PATH_SOURCES:
            if (path := getattr(settings.data, name)) is not None:
                folder = self._root.find(("data", name)).folder
                setattr(settings.data, name, str((folder / Path(path).expanduser()).resolve()))

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Puts the file and line in front of each error that names a recipe key."""
        try:
            yield
        except InputError as error:
            if error.key is None:
                raise
            raise self._root.find(error.key).error(str(error)) from error.__cause__

    def written(self, loss: Component) -> dict[str, Any]:
        """An equivalent recipe that leaves nothing to defaults, bases or the working folder."""
        plain = self.settings.model_dump() | {
            "data": self.settings.data.model_dump(exclude_none=True),
            "model": [item.written() for item in self.layers.items],
            "loss": loss.written(),
            "metrics": [metric.written() for metric in self.metrics],
            "train": [phase.written() for phase in self.phases],
        }
        return {key: value for key, value in plain.items() if value is not None}


def _validated(root: Node) -> schema.Settings:
    try:
        return schema.Settings.model_validate(root.plain())
    except pydantic.ValidationError as failure:
        # A misspelt key also leaves the right one missing, and is the better thing to report.
        error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise InputError(_explained(error), error["loc"]) from None


def _section(key: KeyPath) -> type[schema.Section]:
    sections: dict[str, type[schema.Section]] = {"data": schema.Data, "train": schema.Phase}
    return sections.get(str(key[0]), schema.Settings) if key else schema.Settings


def _explained(error: Any) -> str:
    key = error["loc"]
    known = list(_section(key[:-1]).model_fields)
    if error["type"] == "extra_forbidden":
        homes = [name for name in ("data", "train") if key[-1] in _section((name,)).model_fields]
        if homes:
            return f"'{key[-1]}' belongs under `{homes[0]}`."
        if len(key) > 1 and key[-1] in schema.Settings.model_fields:
            return f"'{key[-1]}' belongs at the top level, not indented under `{key[0]}`."
        if key[-1] in ("learning_rate", "lr"):
            return "the rate is the optimizer's: `optimizer: {adam: {learning_rate: 0.01}}`."
        return (
            f"unknown key '{key[-1]}'. {suggestion(key[-1], known + ['extends'] * (len(key) == 1))}"
        )
    if error["type"] == "missing":
        return f"`{key[-1]}` is missing."
    name = next((k for k in reversed(key) if str(k).isidentifier()), "recipe")
    if error["type"] == "model_type":
        fields = ", ".join(_section(key).model_fields)
        return f"`{name}` takes a mapping with keys from: {fields}."
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    given = "" if isinstance(error["input"], dict) else f" (got {error['input']!r})"
    return f"`{name}`: {problem}{given}."
