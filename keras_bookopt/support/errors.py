"""Errors in what a user gave us, worded for that user."""

import difflib
from collections.abc import Iterable

KeyPath = tuple[str | int, ...]


class InputError(ValueError):
    """A recipe, data file or run folder that can't be used. The message says where and why.

    `key` is the recipe key at fault, for code that knows the key but not its file and line.
    """

    def __init__(self, message: str, key: KeyPath | None = None) -> None:
        super().__init__(message)
        self.key = key


def suggestion(word: object, known: Iterable[str]) -> str:
    """Returns a sentence with the nearest known name, or with all of them if none is near."""
    known = sorted(set(known))
    word = str(word).lower()
    swapped = [name for name in known if sorted(name) == sorted(word)]
    nearest = swapped or difflib.get_close_matches(word, known, 1, 0.6 if len(known) < 40 else 0)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


class WriteError(OSError):
    """A checkpoint or a result could not be written. What was there before is intact."""


class WorkerError(ConnectionError):
    """Another worker of a distributed job has gone. The last checkpoint is intact."""


class UnsupportedVersionError(RuntimeError):
    """The installed Keras or TensorFlow lacks a private name that the requested feature needs."""
