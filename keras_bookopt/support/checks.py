"""Checks of numeric arguments, with errors that name the argument, its value and the range."""

import math
import numbers
from typing import Any


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    hint: str = "",
) -> float:
    """Returns `value` as a float if it is finite and inside the bounds."""
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and (above is None or float(value) > above)
        and (at_least is None or float(value) >= at_least)
        and (below is None or float(value) < below)
        and (at_most is None or float(value) <= at_most)
    ):
        return float(value)
    bounds = {"above": above, "of at least": at_least, "below": below, "at most": at_most}
    wanted = " and ".join(f"{word} {x:g}" for word, x in bounds.items() if x is not None)
    message = f"`{name}` must be a number {wanted}".strip()
    raise ValueError(f"{message}, but {name}={value!r}. {hint}".strip())


def integer(name: str, value: Any, *, at_least: int = 1) -> int:
    """Returns `value` as an int if it is a whole number that is large enough."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
        if whole >= at_least:
            return whole
    raise ValueError(
        f"`{name}` must be a whole number of at least {at_least}, but {name}={value!r}."
    )
