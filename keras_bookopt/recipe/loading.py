"""Reads a recipe and makes every check that does not need its data."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic

from ..support.errors import InputError, KeyPath, suggestion
from . import components, layering, schema, stack
from .code import Code
from .components import Component
from .document import Node
from .phases import Phase

MODEL_CODE = ("model", "python")
_CODE_KEYS = [
    MODEL_CODE,
    ("data", "python"),
    *(("residuals", name) for name in ("python", "points", "report")),
]
_DATA_PATH_KEYS = ("table", "arrays", "idx", "validation", "test")


class Recipe:
    """A checked recipe, with its bases merged in, its overrides applied and its components found.

    Args:
        source: A YAML file, or the name of a shipped recipe.
        overrides: Changes such as `"train.epochs=5"`.
        allow_code: Whether the recipe may name Python functions to run.

    Attributes:
        settings: The values of the recipe's keys, with defaults filled in and paths made absolute.
        code: The Python functions that the recipe names, by key.
        sweep: The `sweep` section as it was written, or None.
    """

    def __init__(
        self, source: str | Path, overrides: Sequence[str] = (), allow_code: bool = False
    ) -> None:
        self.path = layering.locate(source)
        self._load(layering.assemble(self.path, overrides), allow_code)

    def varied(self, changes: Sequence[tuple[Sequence[str], Node]]) -> "Recipe":
        """Returns a copy with other values at some keys, each given as (key path, value)."""
        root = self._root
        for keys, value in changes:
            root = layering.with_train_as_list(layering.with_override(root, keys, value))
        other = copy.copy(self)
        other._load(root, self._allow_code)
        return other

    def _load(self, root: Node, allow_code: bool) -> None:
        self._root = root
        self._allow_code = allow_code
        sweep = root.value.get("sweep")
        self.sweep = None if sweep is None or sweep.value is None else sweep
        self.code: dict[KeyPath, Code] = {}
        with self.locating_errors():
            self.settings = settings = _validated(root)
            _check_sections(settings)
            self._find_code(allow_code)
            hidden_layers = [] if MODEL_CODE in self.code else settings.model
            self.layers = stack.parse(hidden_layers, ("model",))
            stack.refuse_surely_too_many_weights(self.layers)
            self.phases = [Phase.parse(p, ("train", i)) for i, p in enumerate(settings.train)]
            self.loss = None
            if settings.loss is not None:
                self.loss = components.parse("loss", settings.loss, ("loss",))
            self.metrics = [
                components.parse("metric", spec, ("metrics", i))
                for i, spec in enumerate(settings.metrics)
            ]
            self.dtype = _choose_dtype(settings, self.phases)
        for name in _DATA_PATH_KEYS:
            path = getattr(settings.data, name, None)
            if isinstance(path, str):
                setattr(settings.data, name, str(self._absolute_path(path, ("data", name))))

    def _absolute_path(self, path: str, key: KeyPath) -> Path:
        """Resolves `path` from the folder of the file in which `key` was written."""
        return (self._root.find(key).folder / Path(path).expanduser()).resolve()

    def _find_code(self, allowed: bool) -> None:
        """Fills `self.code` from the keys that name a function, as `file.py:function`."""
        for key in _CODE_KEYS:
            section = self._root.find(key[:1]).plain()
            if key == MODEL_CODE and isinstance(section, list) and len(section) == 1:
                section = section[0]
            if not isinstance(section, dict) or section.get(key[1]) is None:
                continue
            file, _, name = str(section[key[1]]).rpartition(":")
            if not (file.endswith(".py") and name.isidentifier()):
                raise InputError(f"write `{key[1]}: file.py:function`.", key)
            if key == MODEL_CODE and len(section) > 1:
                raise InputError("`python` gives the whole model. Remove the other keys here.", key)
            if not allowed:
                raise InputError(
                    f"this recipe runs the code in {file}. If you trust it, add --allow-code "
                    "(in Python, allow_code=True).",
                    key,
                )
            self.code[key] = Code(self._absolute_path(file, key), name, key)

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Puts the file and line in front of each error that names a recipe key."""
        try:
            yield
        except InputError as error:
            if error.key is None:
                raise
            raise self._root.find(error.key).error(str(error)) from error.__cause__

    def written(self, loss: Component | None) -> dict[str, Any]:
        """Returns the recipe to store with a run: no defaults, bases or relative paths remain."""
        plain: dict[Any, Any] = self.settings.model_dump(exclude={"sweep"}) | {
            "dtype": self.dtype,
            "model": [item.written() for item in self.layers.items],
            "loss": loss and loss.written(),
            "metrics": [metric.written() for metric in self.metrics],
            "train": [_without_nulls(phase.written()) for phase in self.phases],
        }
        for (section, name), code in self.code.items():
            others = {} if section == "model" else plain[section]
            plain[section] = others | {name: f"{code.path}:{code.name}"}
        if plain["data"] and not plain["data"]["table"]:
            plain["data"] |= dict.fromkeys(schema.TABLE_KEYS)
        for name in ("numbers", "dates"):
            if plain["data"] and not plain["data"][name]:  # Stored runs may lack these keys.
                del plain["data"][name]
        for section in ("data", "residuals", "distribute"):
            plain[section] = plain[section] and _without_nulls(plain[section])
        return _without_nulls(plain)


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _choose_dtype(settings: schema.Settings, phases: Sequence[Phase]) -> str:
    second_order = any(phase.second_order for phase in phases)
    on_tpu = settings.distribute is not None and settings.distribute.tpu is not None
    default = "float64" if second_order and not on_tpu else "float32"
    dtype = settings.dtype or default
    if on_tpu and dtype in ("float64", "mixed_float16"):
        raise InputError("a TPU computes in float32 or mixed_bfloat16.", ("dtype",))
    if second_order and dtype.startswith("mixed"):
        raise InputError("second-order optimizers need float32 or float64.", ("dtype",))
    return dtype


def _check_sections(settings: schema.Settings) -> None:
    """Checks that the recipe has either `task` and `data`, or `residuals`, and keys to suit."""
    if settings.residuals is None:
        for name in ("task", "data"):
            if getattr(settings, name) is None:
                raise InputError(f"`{name}` is missing.", ())
    else:
        for name in ("task", "data", "loss", "metrics", "initialize"):
            if getattr(settings, name):
                raise InputError(f"`{name}` does not go with `residuals`. Remove it.", (name,))
    for i, phase in enumerate(settings.train):
        if phase.resample_every and not (settings.residuals and settings.residuals.points):
            raise InputError(
                "`resample_every` needs `residuals.points`.", ("train", i, "resample_every")
            )
        if settings.residuals and phase.batch_size not in (None, "full"):
            raise InputError(
                "`residuals` are always one batch. Remove `batch_size`.", ("train", i, "batch_size")
            )
        if settings.residuals and phase.log_curvature:
            raise InputError("`log_curvature` needs `data`.", ("train", i, "log_curvature"))
        if settings.residuals:
            phase.batch_size = "full"


def _with_names_as_typed(root: Node) -> dict[str, Any]:
    """Returns the recipe as plain data, without reading a name such as 1.10 as a number."""
    plain = root.plain()
    if isinstance(plain.get("data"), dict):
        for name in plain["data"].keys() & schema.NAME_KEYS:
            plain["data"][name] = root.find(("data", name)).as_names().plain()
    return plain


def _validated(root: Node) -> schema.Settings:
    try:
        return schema.Settings.model_validate(_with_names_as_typed(root))
    except pydantic.ValidationError as failure:
        # A misspelt key also leaves the right one missing, and is the better thing to report.
        error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise InputError(_explain(error), error["loc"]) from None


def _keys_of_section(key: KeyPath) -> list[str]:
    """Returns the keys that are allowed in the mapping at the path `key`."""
    sections: dict[str, type[schema.Section]] = {
        "data": schema.Data,
        "residuals": schema.Residuals,
        "train": schema.PhaseSettings,
        "distribute": schema.Distribute,
        "mirrored": schema.Mirrored,
        "multi_worker": schema.MultiWorker,
        "tpu": schema.Tpu,
    }
    for name in reversed(key):
        if name in sections:
            return list(sections[str(name)].model_fields)
    return [*schema.Settings.model_fields, "extends"]


def _explain(error: Any) -> str:
    """Rewords one of pydantic's errors for the recipe's author."""
    key = error["loc"]
    if error["type"] == "extra_forbidden":
        return _explain_unknown_key(key)
    if error["type"] == "missing":
        return f"`{key[-1]}` is missing."
    name = next((part for part in reversed(key) if str(part).isidentifier()), "recipe")
    if error["type"] == "model_type":
        return f"`{name}` takes a mapping with keys from: {', '.join(_keys_of_section(key))}."
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    given = "" if isinstance(error["input"], dict) else f" (got {error['input']!r})"
    return f"`{name}`: {problem}{given}."


def _explain_unknown_key(key: KeyPath) -> str:
    name = key[-1]
    for section in ("data", "train"):
        # Several sections have a `python` key, so we can't tell where that one belongs.
        if name != "python" and name in _keys_of_section((section,)):
            return f"'{name}' belongs under `{section}`."
    if name in _keys_of_section(()):
        return f"'{name}' belongs at the top level, not indented under `{key[0]}`."
    if name in ("learning_rate", "lr"):
        return (
            "the learning rate is an argument of the optimizer, as in "
            "`optimizer: {adam: {learning_rate: 0.01}}`."
        )
    return f"unknown key '{name}'. {suggestion(name, _keys_of_section(key[:-1]))}"
