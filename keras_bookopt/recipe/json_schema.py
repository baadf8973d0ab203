"""A JSON Schema for editors, made from the same definitions that check a recipe."""

import inspect
from typing import Any

from . import catalogue
from .catalogue import Entry
from .schema import Settings

Schema = dict[str, Any]


def json_schema() -> Schema:
    """Describes recipes in their usual spelling. `bookopt check` is the full test.

    Example:
        >>> "train" in bookopt.json_schema()["properties"]
        True
    """
    schema = _linked(Settings.model_json_schema())
    definitions, keys = schema["$defs"], schema["properties"]
    definitions |= {kind: _components(kind) for kind in catalogue.KINDS}
    definitions["activation"] = {"enum": [*catalogue.activations(), None]}
    for name, cls in catalogue.CALLBACKS.items():
        definitions[name] = {"anyOf": [_arguments(Entry(name, cls)), {"type": ["boolean", "null"]}]}
    definitions["layer"]["anyOf"][1]["properties"]["repeat"] = {
        "type": "object",
        "properties": {
            "times": {"type": "integer", "minimum": 0},
            "layers": {"type": "array", "items": _reference("layer")},
        },
        "required": ["times", "layers"],
        "additionalProperties": False,
    }
    code = {"type": "object", "properties": {"python": {"type": "string"}}, "required": ["python"]}
    keys["model"] = {"anyOf": [keys["model"], code]}
    data, phase = definitions["Data"]["properties"], definitions["PhaseSettings"]["properties"]
    lists = [
        (keys, "train metrics initialize"),
        (data, "target ignore categorical numbers dates"),
        (phase, "freeze"),
    ]
    for section, names in lists:
        for name in names.split():
            section[name] = {"anyOf": [section[name], section[name]["items"]]}
    strategies = {"enum": list(definitions["Distribute"]["properties"])}
    keys["distribute"] = {"anyOf": [keys["distribute"], strategies]}
    keys["extends"] = {"type": "string", "description": "A recipe whose keys this one changes."}
    # A base may supply any key.
    del definitions["PhaseSettings"]["required"]
    schema |= {"if": {"required": ["extends"]}, "else": {"required": schema.pop("required")}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _linked(part: Any) -> Any:
    """Turns the marks that `schema` leaves on components into references."""
    if isinstance(part, list):
        return list(map(_linked, part))
    if not isinstance(part, dict):
        return part
    if "component" in part:
        return _reference(part["component"])
    return {key: _linked(value) for key, value in part.items()}


def _components(kind: str) -> Schema:
    entries = [
        e for e in catalogue.entries(kind).values() if e.cls.__name__ not in catalogue.REFUSED
    ]
    # Editors would offer everything twice, so `keras.NAME` is described only where it differs.
    plain = {(e.name, e.cls) for e in entries}
    entries = [
        e for e in entries if "." not in e.name or (e.name.partition(".")[2], e.cls) not in plain
    ]
    with_arguments = {
        "type": "object",
        "properties": {e.name: _arguments(e) for e in sorted(entries, key=lambda e: e.name)},
        "patternProperties": {r"^keras\.": {}},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }
    names = {"enum": sorted(e.name for e in entries)}
    return {"anyOf": [names, with_arguments, {"type": "string", "pattern": r"^keras\."}]}


def _arguments(entry: Entry) -> Schema:
    return {
        "description": (inspect.getdoc(entry.cls) or "").partition("\n")[0],
        **({} if entry.first_positional else {"type": ["object", "null"]}),
        "properties": {name: _argument(entry, p) for name, p in entry.parameters.items()},
        "additionalProperties": False,
    }


def _argument(entry: Entry, parameter: inspect.Parameter) -> Schema:
    kind = catalogue.kind_of_argument(entry.cls, parameter.name)
    if kind:
        other = {"schedule": "number", "layer": ["array", "null"]}.get(kind, "null")
        return {"anyOf": [_reference(kind), {"type": other}]}
    if parameter.name.endswith("activation"):
        return _reference("activation")
    default = parameter.default
    if isinstance(default, bool | float):
        return {"type": "boolean" if isinstance(default, bool) else "number", "default": default}
    return {"default": default} if isinstance(default, int | str) else {}
