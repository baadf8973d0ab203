"""The `sweep` key: every combination of some values, each as a recipe of its own."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from ..support.errors import InputError
from . import components, layering
from .components import Component
from .document import Node, standard_key
from .loading import Recipe

MAX_ARMS = 5000
RATE, SEED = "learning_rate", "seed"

_ALIASES = {"seeds": SEED, "optimizer": "train.optimizer"}
_ANY_RATE = re.compile(r"(train\.)?(optimizer\.(\w+\.)?)?(learning_rate|lr)")
_LONGEST_LABEL = 44


@dataclass(frozen=True)
class Arm:
    """One combination of a sweep's values.

    Attributes:
        recipe: The base recipe with those values.
        choices: A label for its value of each swept key, except the learning rate and the seed.
        rate: Its learning rate, if that is swept and it has a first-order phase.
    """

    recipe: Recipe
    choices: dict[str, str]
    rate: float | None


def _axes(node: Node, key: str) -> Iterator[tuple[str, list[Node]]]:
    """Yields each swept key in dotted form, with its values."""
    if isinstance(node.value, dict) and node.value:
        for name, inner in node.value.items():
            yield from _axes(inner, f"{key}.{name}".lstrip("."))
    elif key and isinstance(node.value, list) and node.value:
        yield RATE if _ANY_RATE.fullmatch(key) else _ALIASES.get(key, key), node.value
    else:
        raise node.error("`sweep` gives each key a list of values, as in `seed: [0, 1, 2]`.")


def arms(base: Recipe) -> list[Arm]:
    if base.sweep is None:
        raise InputError(
            f"{base.path} has no `sweep`. Add one, or give it on the command line, as in "
            "'sweep.train.optimizer=[nesterov, adam]' 'sweep.learning_rate=[1e-3, 1e-2]'."
        )
    axes = dict(_axes(base.sweep, ""))
    if math.prod(map(len, axes.values())) > MAX_ARMS:
        raise base.sweep.error(f"a sweep may have at most {MAX_ARMS:,} arms.")
    for key, values in axes.items():
        if key.partition(".")[0] in ("threads", "distribute", "sweep", "extends", "task"):
            raise values[0].error(f"`{key}` can't vary within a sweep.")
        if len({repr(value.plain()) for value in values}) < len(values):
            raise values[0].error(f"`{key}` has a value twice.")
    rates = axes.pop(RATE, [])
    labels = {key: _labels(values) for key, values in axes.items() if key != SEED}
    found = []
    for places in itertools.product(*(range(len(values)) for values in axes.values())):
        place = dict(zip(axes, places, strict=True))
        recipe = base.varied([(layering.split_key(k), axes[k][i]) for k, i in place.items()])
        choices = {key: names[place[key]] for key, names in labels.items()}
        keys = list(_rate_keys(recipe))
        if not (keys and rates):
            found.append(Arm(recipe, choices, None))
        for rate in rates if keys else ():
            if type(rate.value) not in (int, float):
                raise rate.error(f"a learning rate is a number, not {rate.plain()!r}.")
            found.append(Arm(recipe.varied([(k, rate) for k in keys]), choices, float(rate.value)))
    return found


def _rate_keys(recipe: Recipe) -> Iterator[list[str]]:
    """Yields the key of each first-order phase's learning rate, or of its schedule's first one."""

    def written_name(spec: Any) -> tuple[str, Any]:
        name, arguments = components.name_and_arguments("optimizer", spec, ())
        return standard_key(name), arguments

    for position, phase in enumerate(recipe.phases):
        if not phase.second_order:
            name, arguments = written_name(phase.settings.optimizer)
            key = ["train", str(position), "optimizer", name, RATE]
            if isinstance(phase.optimizer.arguments.get(RATE), Component):
                key += [written_name(arguments[RATE])[0], "initial_learning_rate"]
            yield key


def _labels(values: list[Node]) -> list[str]:
    """Labels each value as it is written, or if some are long, by the words that set it apart."""
    texts = [
        yaml.safe_dump(
            [v.plain()], default_flow_style=True, sort_keys=False, width=1 << 20, allow_unicode=True
        ).strip()[1:-1]
        for v in values
    ]
    if max(map(len, texts)) <= _LONGEST_LABEL:
        return [re.sub(r"[{}']", "", text) for text in texts]
    # Names tell more than numbers, so numbers are used only where the names are all alike.
    texts = [re.sub(r"\b(repeat|times|layers|keep_prob)\b", "", text) for text in texts]
    words = [dict.fromkeys(re.findall(r"\b[^\W\dA-Z_]\w+", text)) for text in texts]
    if len(set(map(frozenset, words))) < len(words):
        words = [dict.fromkeys(re.findall(r"[\w.+-]+", text)) for text in texts]
    common = set.intersection(*map(set, words))
    short = [
        " ".join(w for w in own if w not in common)[:_LONGEST_LABEL] or "plain" for own in words
    ]
    return [f"{s} ({i})" if short.count(s) > 1 else s for i, s in enumerate(short, 1)]
