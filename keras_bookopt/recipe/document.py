"""YAML as a tree whose every value knows its file and line. It builds only plain data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ..support.errors import InputError, KeyPath

MAX_BYTES = 100_000
MAX_DEPTH = 40
MAX_VALUES = 20_000

# YAML 1.1 reads 1e-3 as text, 010 as eight and 1:30 as ninety. People mean none of these.
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS_FOR_NOTHING = ("", "~", "null", "none")


@dataclass(frozen=True)
class Node:
    """A dict or list of nodes, or a scalar. Paths in it are relative to `folder`."""

    value: Any
    place: str
    folder: Path

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def find(self, path: KeyPath) -> "Node":
        """The node at `path`, or the nearest one above it."""
        node = self
        for key in path:
            if isinstance(node.value, dict | list) and key in _keys(node.value):
                node = node.value[key]  # type: ignore[index]
        return node

    def holding(self, value: Any) -> "Node":
        return replace(self, value=value)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")


def _keys(container: dict[str, Node] | list[Node]) -> Any:
    return container if isinstance(container, dict) else range(len(container))


def standard_key(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def read(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(source) > MAX_BYTES:
        raise InputError(f"{path}: a recipe may have at most {MAX_BYTES:,} bytes.")
    return _Parser(str(path), path.parent, numbered=True).parse(source)


def parse_argument(text: str, place: str) -> Node:
    return _Parser(place, Path(), numbered=False).parse(text)


class _Parser:
    def __init__(self, name: str, folder: Path, numbered: bool) -> None:
        self._name, self._folder, self._numbered = name, folder, numbered
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._values = self._deepest = 0

    def parse(self, source: bytes | str) -> Node:
        try:
            self._events: Iterator[Any] = yaml.parse(source, yaml.SafeLoader)
            starts = (e for e in self._events if isinstance(e, yaml.DocumentStartEvent))
            documents = [self._node(next(self._events), 0) for _ in starts]
        except yaml.MarkedYAMLError as error:
            raise self._at(error.problem_mark).error(_explain(error)) from None
        except yaml.YAMLError:
            raise InputError(f"{self._name}: this is not UTF-8 text. Save it as UTF-8.") from None
        documents = [node for node in documents if node.value is not None]
        if len(documents) > 1:
            raise documents[1].error("a file holds one recipe. Remove the '---' above this.")
        return documents[0] if documents else Node(None, self._name, self._folder)

    def _at(self, mark: Any) -> Node:
        place = f"{self._name}:{mark.line + 1}" if self._numbered else self._name
        return Node(None, place, self._folder)

    def _node(self, event: Any, depth: int) -> Node:
        here, counted = self._at(event.start_mark), self._values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f"no complete value above is marked '&{event.anchor}'.")
            node, size, height = self._anchors[event.anchor]
            self._count(here, size, depth + height)
            return node
        if event.tag is not None:
            raise here.error("a recipe holds plain values. Remove the '!' tag.")
        outer_deepest, self._deepest = self._deepest, depth
        self._count(here, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = here.holding(event.value if event.style else _scalar(event.value))
        elif isinstance(event, yaml.SequenceStartEvent):
            node = here.holding([self._node(item, depth + 1) for item in self._children()])
        else:
            node = here.holding(self._mapping(depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - counted, self._deepest - depth
        self._deepest = max(self._deepest, outer_deepest)
        return node

    def _count(self, here: Node, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise here.error(f"a recipe may nest at most {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES:
            raise here.error(f"a recipe may hold at most {MAX_VALUES:,} values, aliases included.")

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        items: dict[str, Node] = {}
        for event in self._children():
            here = self._at(event.start_mark)
            if not isinstance(event, yaml.ScalarEvent):
                raise here.error("a key must be a word.")
            key = standard_key(event.value)
            if key in items:
                raise here.error(f"'{key}' is given twice, first at {items[key].place}. Keep one.")
            items[key] = here.holding(self._node(next(self._events), depth).value)
        merged = items.pop("<<", None)
        if merged is None:
            return items
        for base in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(base.value, dict):
                raise merged.error("'<<' takes a mapping, or a list of them.")
            items = base.value | items
        return items


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return None if text.lower() in _WORDS_FOR_NOTHING else _WORDS.get(text.lower(), text)


def _explain(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "YAML does not allow a tab here. Use spaces."
    if "'`'" in str(error.problem):
        return "YAML does not allow a backtick here. Remove any ``` copied from a web page."
    if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
        return "a no-break space, as copied from a web page, is at or above this line. Retype it."
    start = (
        f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    )
    return f"invalid YAML: {error.problem}{start}. Check the indentation, colons and brackets."
