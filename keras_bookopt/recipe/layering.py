"""Merges a recipe with the one that it extends, then applies command-line overrides."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..support.errors import InputError, suggestion
from . import document
from .document import Node
from .schema import SOURCES, TABLE_KEYS

MAX_EXTENDS = 16

# Keys whose value is one named component, such as `optimizer: {adam: {...}}`.
_COMPONENT_KEYS = ("distribute", "optimizer", "loss", "learning_rate", "momentum")
_COMPONENT_SUFFIXES = ("_initializer", "_regularizer", "_constraint")


def shipped() -> dict[str, Path]:
    """Returns the recipes that come with the package, by name."""
    package = Path(__file__).parents[1]
    folder = package / "recipes"
    if not folder.is_dir():  # In a checkout, they lie beside the package.
        folder = package.parent / "recipes"
    return {path.stem: path for path in folder.glob("*.yaml")}


def locate(name: str | Path, folder: Path = Path()) -> Path:
    """Returns the file called `name` in `folder`, or else the shipped recipe of that name."""
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if str(name) in shipped():
        return shipped()[str(name)]
    raise InputError(
        f"'{path}' is neither a file nor a shipped recipe. {suggestion(path.stem, shipped())}"
    )


def assemble(path: Path, overrides: Sequence[str]) -> Node:
    """Returns the recipe at `path` with its bases merged in and `KEY=VALUE` overrides applied."""
    root = _read_recipe(path)
    later_changes = []
    for override in overrides:
        keys, value = _parse_override(override)
        if keys[0] == "extends":  # It chooses the base, so it must come before the merge.
            root = with_override(root, keys, value)
        else:
            later_changes.append((keys, value))
    root = _with_bases(root, (path.resolve(),))
    for keys, value in later_changes:
        root = with_override(root, keys, value)
    return with_train_as_list(root)


def split_key(key: str) -> list[str]:
    """Splits a dotted key. The dot in a component's name, as in `keras.sgd`, does not split."""
    return re.split(r"(?<!keras)\.", document.standard_key(key))


def with_override(root: Node, keys: Sequence[str], value: Node) -> Node:
    """Returns the recipe with `value` at the path `keys`."""
    if len(keys) > document.MAX_DEPTH:
        raise value.error(f"a key may have at most {document.MAX_DEPTH} parts.")
    if keys[0] == "sweep" and len(keys) > 1:  # Under `sweep`, a dotted path is one key.
        keys = ["sweep", ".".join(keys[1:])]
    return _set_value(root, keys, value, "")


def with_train_as_list(root: Node) -> Node:
    """Returns the recipe with a single phase under `train` wrapped in a list."""
    train = root.value.get("train")
    if train is not None and isinstance(train.value, dict):
        root = root.with_value(root.value | {"train": train.with_value([train])})
    return root


def _parse_override(override: str) -> tuple[list[str], Node]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"'{override}' is not KEY=VALUE. Try, for example, train.epochs=5.")
    return split_key(key), document.parse_argument(text, f"'{override}'")


def _read_recipe(path: Path) -> Node:
    root = document.read(path)
    if not isinstance(root.value, dict):
        raise root.error("a recipe is a mapping with the keys task, data, model and train.")
    return root


def _with_bases(root: Node, visited: tuple[Path, ...]) -> Node:
    """Merges `root` into the recipe that it extends. `visited` lists the files read so far."""
    extends = root.value.pop("extends", None)
    if extends is None or extends.value is None:
        return root
    if isinstance(extends.value, dict | list):
        raise extends.error("`extends` takes one recipe: a file, or the name of a shipped one.")
    try:
        base_path = locate(extends.as_names().value, extends.folder)
    except InputError as error:
        raise extends.error(str(error)) from None
    if base_path.resolve() in visited or len(visited) > MAX_EXTENDS:
        raise extends.error(f"`extends` goes in a circle, or over {MAX_EXTENDS} recipes deep.")
    base = _with_bases(_read_recipe(base_path), (*visited, base_path.resolve()))
    return _merged(base, root, "")


def _inherited(old: dict[str, Node], new_keys: Sequence[str], name: str) -> dict[str, Node]:
    """Returns the items of the mapping called `name` that survive when `new_keys` are set.

    Another component or data source replaces the old one, along with its arguments.
    """
    if name in _COMPONENT_KEYS or name.endswith(_COMPONENT_SUFFIXES):
        # Underscores do not count in a component's name: `rms_prop` is `rmsprop`.
        return {
            new_key: node
            for old_key, node in old.items()
            for new_key in new_keys
            if old_key.replace("_", "") == new_key.replace("_", "")
        }
    if name == "data" and any(key in SOURCES for key in new_keys):
        dropped = SOURCES if "table" in new_keys else SOURCES + TABLE_KEYS
        return {key: node for key, node in old.items() if key not in dropped}
    return old


def _only_phase(train: Node, change: Node) -> Node:
    """Returns the one phase under `train`, for a change that does not say which it means."""
    if len(train.value) != 1:
        raise change.error(
            f"`train` has {len(train.value)} phases. Give the whole list, or on the command line "
            "say which, as in train.0.epochs=5."
        )
    return train.value[0]


def _refuse_to_drop_shorthand(old: Node, name: str, change: Node) -> None:
    """Refuses to add an argument to a short form such as `dense: 8`, which would lose the 8."""
    if type(old.value) in (int, float) and name not in _COMPONENT_KEYS:
        raise change.error(
            f"this would drop `{name}: {old.value}` at {old.place}. Name that argument there, or "
            "on the command line give the whole mapping."
        )


def _merged(old: Node, new: Node, name: str) -> Node:
    """Merges two values of the key `name`. Mappings merge key by key; otherwise `new` wins."""
    if not isinstance(new.value, dict):
        return new
    if name == "train" and isinstance(old.value, list):
        old = _only_phase(old, new)
    _refuse_to_drop_shorthand(old, name, new)
    if not isinstance(old.value, dict):
        return new
    items = dict(_inherited(old.value, list(new.value), name))
    for key, node in new.value.items():
        items[key] = _merged(items[key], node, key) if key in items else node
    return new.with_value(items)


def _set_value(node: Node, keys: Sequence[str], value: Node, name: str) -> Node:
    """Returns `node`, which stands under the key `name`, with `value` at the path `keys`."""
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if name == "train":
        # A single phase answers to both `train.epochs` and `train.0.epochs`.
        if key.isdecimal() and not isinstance(node.value, list):
            node = node.with_value([node])
        elif not key.isdecimal() and isinstance(node.value, list):
            node = _only_phase(node, value)
    if isinstance(node.value, list):
        if not key.isdecimal() or int(key) >= len(node.value):
            raise value.error(
                f"`{name}` is a list. Give a position from 0 to {len(node.value) - 1}."
            )
        items = list(node.value)
        items[int(key)] = _set_value(items[int(key)], rest, value, "")
        return node.with_value(items)
    _refuse_to_drop_shorthand(node, name, value)
    kept = _inherited(node.value, [key], name) if isinstance(node.value, dict) else {}
    child = _set_value(kept.get(key, value.with_value(None)), rest, value, key)
    # Errors in a mapping that comes wholly from the override point to the override.
    origin = node if kept else value
    return origin.with_value(kept | {key: child})
