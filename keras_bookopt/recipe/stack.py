"""The `model` key: a list of layers and `repeat` blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..support import checks
from ..support.errors import InputError, KeyPath, suggestion
from . import components
from .components import Component

MAX_LAYERS = 2000
MAX_WEIGHTS = 500_000_000

_KEEP_THE_WIDTH = re.compile("Dropout|Norm|Activation|ReLU|ELU|Noise")


@dataclass(frozen=True)
class Stack:
    """Layers and inner stacks, repeated `times` times. Iterating gives the layers in order."""

    items: list["Component | Stack"]
    times: int = 1

    def __len__(self) -> int:
        return self.times * sum(len(i) if isinstance(i, Stack) else 1 for i in self.items)

    def __iter__(self) -> Iterator[Component]:
        for item in self.items * self.times:
            yield from item if isinstance(item, Stack) else [item]

    def written(self) -> Any:
        return {"repeat": {"times": self.times, "layers": [item.written() for item in self.items]}}


def parse(specs: list[Any], key: KeyPath, times: int = 1) -> Stack:
    items: list[Component | Stack] = []
    for position, spec in enumerate(specs):
        name, given = components.name_and_arguments("layer", spec, (*key, position))
        if name == "repeat":
            items.append(_repeat(given, (*key, position, name)))
        else:
            items.append(components.parse("layer", spec, (*key, position)))
    if times > MAX_LAYERS or len(Stack(items, times)) > MAX_LAYERS:
        raise InputError(f"a model may have at most {MAX_LAYERS:,} layers.", key)
    return Stack(items, times)


def _repeat(given: Any, key: KeyPath) -> Stack:
    given = given if isinstance(given, dict) else {}
    for name in given.keys() - {"times", "layers"}:
        way_out = suggestion(name, ["times", "layers"])
        raise InputError(f"repeat has no argument '{name}'. {way_out}", (*key, name))
    if not isinstance(given.get("layers"), list):
        raise InputError("repeat needs `times` and a list of `layers`.", key)
    with components.blaming((*key, "times"), "repeat"):
        times = checks.integer("times", given.get("times"), at_least=0)
    return parse(given["layers"], (*key, "layers"), times)


def refuse_many_weights(count: int, key: KeyPath) -> None:
    if count > MAX_WEIGHTS:
        raise InputError(f"a model may have at most {MAX_WEIGHTS:,} weights.", key)


def refuse_surely_too_many_weights(layers: Stack) -> None:
    """Checks a lower bound on the number of weights, which needs no data and builds no layer."""
    width, count = 1, 0
    for layer in layers:
        sizes = {name: n for name, n in layer.arguments.items() if type(n) is int and n > 0}
        name = layer.entry.cls.__name__
        outputs = sizes.get("units") or sizes.get("filters") or sizes.get("output_dim")
        if outputs:
            count += sizes.get("input_dim", width) * outputs // sizes.get("groups", 1)
            refuse_many_weights(count, layer.key)
        width = outputs or (width if _KEEP_THE_WIDTH.search(name) else 1)
