"""Writes advice as YAML that can be pasted into a recipe, or under `extends` in a new one."""

import json
import textwrap
from dataclasses import dataclass
from typing import Any

import keras
import yaml

from .. import optimizers
from .optimizer_settings import optimizer_of_each_weight


@dataclass(frozen=True)
class RemedyWriter:
    """Knows where in a recipe a change to the training belongs.

    Attributes:
        optimizer_name: What the recipe calls the optimizer, or None if no recipe can name it.
        phase: The position of the diagnosed phase, if the recipe has several.
    """

    optimizer_name: str | None
    phase: int | None = None

    @classmethod
    def for_model(cls, model: keras.Model) -> "RemedyWriter":
        """Returns a writer for a model that no recipe describes."""
        in_use = {id(optimizer): optimizer for optimizer in optimizer_of_each_weight(model)}
        if len(in_use) != 1:
            return cls(None)
        (optimizer,) = in_use.values()
        name = type(optimizer).__name__
        if getattr(optimizers, name, None) is type(optimizer):
            return cls(name.lower())
        if getattr(keras.optimizers, name, None) is type(optimizer):
            return cls(f"keras.{name.lower()}")
        return cls(None)

    def write(
        self,
        advice: str,
        *,
        keys: dict[str, Any] | None = None,
        train: dict[str, Any] | None = None,
        optimizer: dict[str, Any] | None = None,
    ) -> str:
        """Returns the advice as a comment, followed by the keys that carry it out.

        Args:
            advice: Sentences that say what to do. They hold none of the user's text.
            keys: Top-level keys of a recipe.
            train: Keys of the diagnosed phase.
            optimizer: Arguments of that phase's optimizer.
        """
        keys, train = dict(keys or {}), dict(train or {})
        if optimizer and self.optimizer_name is None:
            arguments = ", ".join(f"{name}={value}" for name, value in optimizer.items())
            advice += f" Give the optimizer {arguments}."
        elif optimizer:
            train["optimizer"] = {self.optimizer_name: optimizer}
        if train and self.phase is not None:
            # `extends` can replace a list of phases only as a whole.
            advice += f" Merge this into phase {self.phase + 1} of `train`: {json.dumps(train)}"
        elif train:
            keys["train"] = train
        lines = textwrap.wrap(advice, 100, initial_indent="# ", subsequent_indent="# ")
        if keys:
            lines.append(yaml.safe_dump(keys, sort_keys=False).rstrip())
        return "\n".join(lines)


def one_digit(number: float) -> float:
    """Rounds to one significant digit, which is as exact as any advice here can be."""
    return float(f"{number:.1g}")
