"""Lays a recipe over the one that it extends, and command-line overrides over both."""

from collections.abc import Sequence
from pathlib import Path

from ..support.errors import InputError, suggestion
from . import document
from .document import Node
from .schema import SOURCES, TABLE_KEYS

MAX_EXTENDS = 16

_COMPONENT_KEYS = ("distribute", "optimizer", "loss", "learning_rate", "momentum")


def shipped() -> dict[str, Path]:
    """The recipes inside an installed package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in folder.glob("*.yaml")}


def locate(name: str | Path, folder: Path = Path()) -> Path:
    """A file, or else the shipped recipe of that name."""
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if str(name) in shipped():
        return shipped()[str(name)]
    raise InputError(
        f"'{path}' is neither a file nor a shipped recipe. {suggestion(path.stem, shipped())}"
    )


def assemble(path: Path, overrides: Sequence[str]) -> Node:
    """The whole recipe, with `train` as a list of phases."""
    root = _with_bases(path, ())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"'{override}' is not KEY=VALUE. Try, for example, train.epochs=5.")
        value = document.parse_argument(text, f"'{override}'")
        root = changed(root, split_key(key), value)
    return with_phases(root)


def split_key(key: str) -> list[str]:
    parts = document.standard_key(key).replace("keras.", "keras\0").split(".")
    return [part.replace("\0", ".") for part in parts]


def changed(root: Node, keys: Sequence[str], value: Node) -> Node:
    if len(keys) > document.MAX_DEPTH:
        raise value.error(f"a key may have at most {document.MAX_DEPTH} parts.")
    # Under `sweep`, a dotted path is one key.
    keys = ["sweep", ".".join(keys[1:])] if keys[0] == "sweep" and keys[1:] else keys
    return _overridden(root, keys, value, "")


def with_phases(root: Node) -> Node:
    train = root.value.get("train")
    if train is not None and isinstance(train.value, dict):
        root = root.with_value(root.value | {"train": train.with_value([train])})
    return root


def _with_bases(path: Path, heirs: tuple[Path, ...]) -> Node:
    root = document.read(path)
    if not isinstance(root.value, dict):
        raise root.error("a recipe is a mapping with the keys task, data, model and train.")
    extends = root.value.pop("extends", None)
    if extends is None:
        return root
    heirs = (*heirs, path.resolve())
    try:
        base = locate(str(extends.value), extends.folder)
    except InputError as error:
        raise extends.error(str(error)) from None
    if base.resolve() in heirs or len(heirs) > MAX_EXTENDS:
        raise extends.error(f"`extends` goes in a circle, or over {MAX_EXTENDS} recipes deep.")
    return _merged(_with_bases(base, heirs), root, "")


def _kept(old: dict[str, Node], new_keys: Sequence[str], name: str) -> dict[str, Node]:
    """What stays of a mapping: another component or data source takes the old one's place."""
    if name in _COMPONENT_KEYS or name.endswith(("_initializer", "_regularizer", "_constraint")):
        spelling = {key.replace("_", ""): key for key in new_keys}
        return {spelling[k]: v for key, v in old.items() if (k := key.replace("_", "")) in spelling}
    if name == "data" and any(key in SOURCES for key in new_keys):
        dropped = SOURCES if "table" in new_keys else SOURCES + TABLE_KEYS
        return {key: node for key, node in old.items() if key not in dropped}
    return old


def _only_phase(train: Node, blamed: Node) -> Node:
    if len(train.value) != 1:
        raise blamed.error(
            f"`train` has {len(train.value)} phases. Give the whole list, or on the command line "
            "say which, as in train.0.epochs=5."
        )
    return train.value[0]


def _refuse_to_drop_shorthand(old: Node, name: str, blamed: Node) -> None:
    if type(old.value) in (int, float) and name not in _COMPONENT_KEYS:
        raise blamed.error(
            f"this would drop `{name}: {old.value}` at {old.place}. Name that argument there, or "
            "on the command line give the whole mapping."
        )


def _merged(old: Node, new: Node, name: str) -> Node:
    """Mappings merge key by key; anything else is replaced."""
    if name == "train" and isinstance(old.value, list) and isinstance(new.value, dict):
        old = _only_phase(old, new)
    if isinstance(new.value, dict):
        _refuse_to_drop_shorthand(old, name, new)
    if not (isinstance(old.value, dict) and isinstance(new.value, dict)):
        return new
    items = dict(_kept(old.value, list(new.value), name))
    for key, node in new.value.items():
        items[key] = _merged(items[key], node, key) if key in items else node
    return new.with_value(items)


def _overridden(node: Node, keys: Sequence[str], value: Node, name: str) -> Node:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if name == "train" and key.isdecimal() != isinstance(node.value, list):
        node = node.with_value([node]) if key.isdecimal() else _only_phase(node, value)
    if isinstance(node.value, list):
        if not key.isdecimal() or int(key) >= len(node.value):
            raise value.error(
                f"`{name}` is a list. Give a position from 0 to {len(node.value) - 1}."
            )
        items = list(node.value)
        items[int(key)] = _overridden(items[int(key)], rest, value, "")
        return node.with_value(items)
    _refuse_to_drop_shorthand(node, name, value)
    old = _kept(node.value, [key], name) if isinstance(node.value, dict) else {}
    inner = _overridden(old.get(key, value.with_value(None)), rest, value, key)
    return (node if old else value).with_value(old | {key: inner})
