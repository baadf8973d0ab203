"""Brings the state in a checkpoint of an earlier format up to the present one."""

from typing import Any

from ...support.hashes import digest

# In format 1 a function was trained as a model of this class, on one row of placeholder data.
_FUNCTION_MODEL = "Problem"
_NOT_OF_A_FUNCTION = ("the training data", "the batch size", "the model", "the loss", "`shuffle`")


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has settings and a function's loss, but no other measure of behaviour."""
    identity, variables = dict(state["identity"]), list(state["variables"])
    measures: dict[str, list[float]] = {}
    constants: list[int] = []
    if identity["the model"][0]["class"] == _FUNCTION_MODEL:
        variables = _without_loss_tracker(variables)
        measures = {f"loss on {digest([])[:16]}": [state["loss"]]}
        constants = _trailing_data(variables, identity.get("the variables that the function reads"))
        identity = {k: v for k, v in identity.items() if k not in _NOT_OF_A_FUNCTION}
    for name in ("the training data", "the validation data"):
        if "Spec(" in str(identity.get(name)) or "ShapeDtypeStruct(" in str(identity.get(name)):
            identity[name] = "a stream"
    if identity["the optimizer"]["class"] in ("MultiOptimizer", "NoneType"):
        del identity["the optimizer"]
        identity.pop("the learning rate", None)
    return state | {
        "identity": identity,
        "variables": variables,
        "streams": {},
        "constants": constants,
        "behaviour": {"measures": measures, "spreads": {}, "platform": {}},
    }


def _without_loss_tracker(variables: list[Any]) -> list[Any]:
    """Its two variables stood just before the optimizer's, whose first counts the steps."""
    start = next(
        position
        for position in range(len(variables) - 2)
        if [v.shape for v in variables[position : position + 3]] == [()] * 3
        and [v.dtype.kind for v in variables[position : position + 3]] == list("ffi")
    )
    return variables[:start] + variables[start + 2 :]


def _trailing_data(variables: list[Any], data_digest: str | None) -> list[int]:
    """Returns the positions of the variables that the function only read, which came last."""
    floats = [position for position, value in enumerate(variables) if value.dtype.kind == "f"]
    for first in reversed(range(len(floats) if data_digest else 0)):
        if digest(variables[position] for position in floats[first:]) == data_digest:
            return floats[first:]
    return []
