"""Reads YAML into a tree of plain data in which every value knows its file and line."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ..support.errors import InputError, KeyPath

MAX_BYTES = 100_000
MAX_DEPTH = 40
MAX_VALUES = 20_000

# We type unquoted values ourselves, because PyYAML follows YAML 1.1, which reads 1e-3 as text,
# 010 as eight and 1:30 as ninety.
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "none")

_TOO_DEEP = f"a recipe may nest at most {MAX_DEPTH} levels deep."


@dataclass(frozen=True)
class Node:
    """One value of a recipe, and where it was written.

    Attributes:
        value: A scalar, a list of nodes, or a dict of nodes.
        place: How an error message names its origin, such as `recipe.yaml:7`.
        folder: The folder that a relative path in the value starts from.
        text: A scalar as it was typed, such as "1.10" where `value` is the number 1.1.
    """

    value: Any
    place: str
    folder: Path
    text: str | None = None

    def plain(self) -> Any:
        """Returns the value as ordinary dicts, lists and scalars."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def find(self, path: KeyPath) -> "Node":
        """Returns the node at `path`, or the nearest one above it if there is none."""
        node = self
        for key in path:
            is_key = isinstance(node.value, dict) and key in node.value
            is_index = isinstance(node.value, list) and key in range(len(node.value))
            if is_key or is_index:
                node = node.value[key]
        return node

    def with_value(self, value: Any) -> "Node":
        """Returns a node with another value at the same place."""
        return replace(self, value=value, text=None)

    def as_names(self) -> "Node":
        """Returns this name, or list of names, as it was typed. A null by itself stays null."""
        if isinstance(self.value, list):
            return self.with_value([replace(n, value=n.text or n.value) for n in self.value])
        if self.value is None or self.text is None:
            return self
        return replace(self, value=self.text)

    def error(self, message: str) -> InputError:
        """Returns an error whose message starts with this node's place."""
        return InputError(f"{self.place}: {message}")


def standard_key(text: str) -> str:
    """Returns a key in lower case with underscores: `Batch-Size` becomes `batch_size`."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def read(path: Path) -> Node:
    """Reads a YAML file."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(source) > MAX_BYTES:
        raise InputError(f"{path}: a recipe may have at most {MAX_BYTES:,} bytes.")
    return _TreeBuilder(str(path), path.parent, show_lines=True).parse(source)


def parse_argument(text: str, place: str) -> Node:
    """Reads YAML from the command line. Error messages start with `place`."""
    return _TreeBuilder(place, Path(), show_lines=False).parse(text)


class _RefusedError(yaml.MarkedYAMLError):
    """Valid YAML that a recipe may not use."""


class _RecipeLoader(yaml.BaseLoader):
    """Refuses tags, circular aliases and deep nesting while PyYAML composes its nodes."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        problem = None
        if isinstance(event, yaml.AliasEvent):
            marked = self.anchors.get(str(event.anchor))
            if marked is None or marked.end_mark is None:
                problem = f"no complete value above is marked '&{event.anchor}'."
        elif event.tag is not None:
            problem = "a recipe holds plain values. Remove the '!' tag."
        elif self._depth > MAX_DEPTH:
            problem = _TOO_DEEP
        else:
            # YAML lets a later value take over an anchor's name, which PyYAML would refuse.
            self.anchors.pop(event.anchor, None)
        if problem:
            raise _RefusedError(problem=problem, problem_mark=event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _TreeBuilder:
    """Turns PyYAML's nodes into ours. It expands aliases, and stops as soon as a limit is met."""

    def __init__(self, name: str, folder: Path, show_lines: bool) -> None:
        self._name = name
        self._folder = folder
        self._show_lines = show_lines
        self._value_count = 0

    def parse(self, source: bytes | str) -> Node:
        try:
            documents = [self._node(root, 0) for root in yaml.compose_all(source, _RecipeLoader)]
        except yaml.MarkedYAMLError as error:
            raise self._empty_node_at(error.problem_mark).error(_explain(error)) from None
        except yaml.YAMLError:
            raise InputError(f"{self._name}: this is not UTF-8 text. Save it as UTF-8.") from None
        documents = [node for node in documents if node.value is not None]
        if len(documents) > 1:
            raise documents[1].error("a file holds one recipe. Remove the '---' above this.")
        return documents[0] if documents else Node(None, self._name, self._folder)

    def _empty_node_at(self, mark: Any) -> Node:
        place = f"{self._name}:{mark.line + 1}" if self._show_lines else self._name
        return Node(None, place, self._folder)

    def _node(self, composed: yaml.Node, depth: int) -> Node:
        here = self._empty_node_at(composed.start_mark)
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            raise here.error(f"a recipe may hold at most {MAX_VALUES:,} values, aliases included.")
        if depth > MAX_DEPTH:
            raise here.error(_TOO_DEEP)
        if isinstance(composed, yaml.ScalarNode):
            is_quoted = composed.style is not None
            value = composed.value if is_quoted else _typed(composed.value)
            return replace(here, value=value, text=composed.value)
        if isinstance(composed, yaml.SequenceNode):
            return here.with_value([self._node(item, depth + 1) for item in composed.value])
        return here.with_value(self._mapping(composed, depth + 1))

    def _mapping(self, composed: yaml.Node, depth: int) -> dict[str, Node]:
        items: dict[str, Node] = {}
        for composed_key, composed_value in composed.value:
            here = self._empty_node_at(composed_key.start_mark)
            if not isinstance(composed_key, yaml.ScalarNode):
                raise here.error("a key must be a word.")
            key = standard_key(composed_key.value)
            if key in items:
                raise here.error(f"'{key}' is given twice, first at {items[key].place}. Keep one.")
            # Errors point to the key's line, since a nested value starts on a later one.
            items[key] = replace(self._node(composed_value, depth), place=here.place)
        return _with_merge_key_applied(items)


def _with_merge_key_applied(items: dict[str, Node]) -> dict[str, Node]:
    """Applies YAML's `<<` key, which supplies the keys that a mapping does not give itself."""
    merged = items.pop("<<", None)
    if merged is None:
        return items
    bases = merged.value if isinstance(merged.value, list) else [merged]
    for base in bases:
        if not isinstance(base.value, dict):
            raise merged.error("'<<' takes a mapping, or a list of them.")
        items = base.value | items
    return items


def _typed(text: str) -> Any:
    """Returns the number, boolean, null or text that an unquoted value stands for."""
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    if text.lower() in _NULLS:
        return None
    return _BOOLEANS.get(text.lower(), text)


def _explain(error: yaml.MarkedYAMLError) -> str:
    if isinstance(error, _RefusedError):
        return str(error.problem)
    if "'\\t'" in str(error.problem):
        return "YAML does not allow a tab here. Use spaces."
    if "'`'" in str(error.problem):
        return "YAML does not allow a backtick here. Remove any ``` copied from a web page."
    if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
        return "a no-break space, as copied from a web page, is at or above this line. Retype it."
    problem = str(error.problem)
    if error.context_mark:
        problem += f" {error.context} from line {error.context_mark.line + 1}"
    return f"invalid YAML: {problem}. Check the indentation, colons and brackets."
