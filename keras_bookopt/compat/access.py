"""Looks up private names, and says clearly when one has gone."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import keras

from ..support.errors import UnsupportedVersionError


def _gone(name: str) -> UnsupportedVersionError:
    return UnsupportedVersionError(
        f"This feature of keras_bookopt needs the private name `{name}`, which is missing with "
        f"Keras {keras.__version__} on {keras.config.backend()}. Upgrade keras_bookopt, or go "
        "back to earlier versions of Keras and its backend."
    )


def private(owner: Any, name: str) -> Any:
    """Returns a private attribute of an object."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _gone(f"{type(owner).__name__}.{name}") from error


def set_private(owner: Any, name: str, value: Any) -> None:
    """Replaces a private attribute. Adding one that has been renamed would have no effect."""
    private(owner, name)
    setattr(owner, name, value)


def private_import(module: str, name: str) -> Any:
    """Returns a name from a private module."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise _gone(f"{module}.{name}") from error


@contextlib.contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute of one object for a while, without Keras's attribute tracking."""
    private(owner, name)
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)
