"""Reads a recipe and checks all of it that can be checked without its data."""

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


class Recipe:
    """A recipe with its bases and overrides laid in, and its components looked up."""

    def __init__(
        self, source: str | Path, overrides: Sequence[str] = (), allow_code: bool = False
    ) -> None:
        self.path = layering.locate(source)
        self._load(layering.assemble(self.path, overrides), allow_code)

    def varied(self, changes: Sequence[tuple[Sequence[str], Node]]) -> "Recipe":
        """With other values at some keys."""
        root, other = self._root, copy.copy(self)
        for keys, value in changes:
            root = layering.with_phases(layering.changed(root, keys, value))
        other._load(root, self._allow_code)
        return other

    def _load(self, root: Node, allow_code: bool) -> None:
        self._root, self._allow_code = root, allow_code
        sweep = root.value.get("sweep")
        self.sweep = None if sweep is None or sweep.value is None else sweep
        self.code: dict[KeyPath, Code] = {}
        """The functions that the recipe names, by key."""
        with self.locating_errors():
            self.settings = settings = _validated(self._root)
            _check_sections(settings)
            self._find_code(allow_code)
            hidden = [] if MODEL_CODE in self.code else settings.model
            self.layers = stack.parse(hidden, ("model",))
            stack.refuse_surely_too_many_weights(self.layers)
            self.phases = [Phase.parse(p, ("train", i)) for i, p in enumerate(settings.train)]
            self.loss = None
            if settings.loss is not None:
                self.loss = components.parse("loss", settings.loss, ("loss",))
            self.metrics = [
                components.parse("metric", spec, ("metrics", i))
                for i, spec in enumerate(settings.metrics)
            ]
            second_order = any(phase.second_order for phase in self.phases)
            on_tpu = settings.distribute is not None and settings.distribute.tpu is not None
            self.dtype = settings.dtype or ("float64" if second_order and not on_tpu else "float32")
            if on_tpu and self.dtype in ("float64", "mixed_float16"):
                raise InputError("a TPU computes in float32 or mixed_bfloat16.", ("dtype",))
            if second_order and self.dtype.startswith("mixed"):
                raise InputError("second-order optimizers need float32 or float64.", ("dtype",))
        for name in ("table", "arrays", "idx", "validation", "test"):
            if isinstance(path := getattr(settings.data, name, None), str):
                setattr(settings.data, name, str(self._resolved(path, ("data", name))))

    def _resolved(self, path: str, key: KeyPath) -> Path:
        return (self._root.find(key).folder / Path(path).expanduser()).resolve()

    def _find_code(self, allowed: bool) -> None:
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
                raise InputError("a `python` model stands alone under `model`.", key)
            if not allowed:
                raise InputError(
                    f"this recipe runs the code in {file}. If you trust it, add --allow-code "
                    "(in Python, allow_code=True).",
                    key,
                )
            self.code[key] = Code(self._resolved(file, key), name, key)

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
        """An equivalent recipe that leaves nothing to defaults, bases or the working folder."""
        plain: dict[Any, Any] = self.settings.model_dump(exclude={"sweep"}) | {
            "dtype": self.dtype,
            "model": [item.written() for item in self.layers.items],
            "loss": loss and loss.written(),
            "metrics": [metric.written() for metric in self.metrics],
            "train": [_without_blanks(phase.written()) for phase in self.phases],
        }
        for (section, name), code in self.code.items():
            others = {} if section == "model" else plain[section]
            plain[section] = others | {name: f"{code.path}:{code.name}"}
        if plain["data"] and not plain["data"]["table"]:
            plain["data"] |= dict.fromkeys(schema.TABLE_KEYS)
        for section in ("data", "residuals", "distribute"):
            plain[section] = plain[section] and _without_blanks(plain[section])
        return _without_blanks(plain)


def _without_blanks(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _check_sections(settings: schema.Settings) -> None:
    """A recipe has `task` and `data`, or `residuals`."""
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
            raise InputError("`residuals` are always one batch.", ("train", i, "batch_size"))
        if settings.residuals and phase.log_curvature:
            raise InputError("`log_curvature` needs `data`.", ("train", i, "log_curvature"))
        if settings.residuals:
            phase.batch_size = "full"


def _validated(root: Node) -> schema.Settings:
    try:
        return schema.Settings.model_validate(root.plain())
    except pydantic.ValidationError as failure:
        # A misspelt key also leaves the right one missing, and is the better thing to report.
        error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise InputError(_explained(error), error["loc"]) from None


def _section(key: KeyPath) -> type[schema.Section]:
    sections: dict[str, type[schema.Section]] = {
        "data": schema.Data,
        "residuals": schema.Residuals,
        "train": schema.Phase,
        "distribute": schema.Distribute,
        "mirrored": schema.Mirrored,
        "multi_worker": schema.MultiWorker,
        "tpu": schema.Tpu,
    }
    key = key[1:] if key[:1] == ("distribute",) and key[1:] else key
    return sections.get(str(key[0]), schema.Settings) if key else schema.Settings


def _explained(error: Any) -> str:
    key = error["loc"]
    known = list(_section(key[:-1]).model_fields)
    if error["type"] == "extra_forbidden":
        homes = [name for name in ("data", "train") if key[-1] in _section((name,)).model_fields]
        if homes and key[-1] != "python":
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
