"""Types that all backends share."""

from typing import Any, Literal, NamedTuple, TypeAlias

Tensor: TypeAlias = Any


class Rows(NamedTuple):
    """A gradient that is zero outside some rows.

    A repeated index holds the row's whole gradient once and zeros elsewhere, so that
    `values` has the norm of the dense gradient and a shape known at compile time.
    """

    indices: Tensor
    values: Tensor


Plan: TypeAlias = Literal["xla", "graph", "eager"]
"""How steps run: compiled by XLA, as a TensorFlow graph, or operation by operation."""


class Outcome(NamedTuple):
    """What one call of a compiled loop did."""

    steps: int
    logs: dict[str, Tensor]
    finite: bool
    backup: list[Tensor]
