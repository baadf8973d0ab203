"""The functions that a recipe names as `file.py:name`. Only `--allow-code` gets this far."""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..support.errors import InputError, KeyPath, suggestion
from . import user_modules


@dataclass(frozen=True)
class Code:
    """A function of a Python file, to be called. Its errors are reported at the recipe's `key`."""

    path: Path
    name: str
    key: KeyPath

    def source(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}.", self.key) from None

    def names(self) -> dict[str, Any]:
        """Runs the file, and returns all that it defines."""
        with self._blaming():
            return vars(user_modules.load(self.path, self.source()))

    @functools.cached_property
    def _function(self) -> Any:
        module = user_modules.load(self.path, self.source())
        if not callable(getattr(module, self.name, None)):
            names = [name for name, value in vars(module).items() if callable(value)]
            way_out = suggestion(self.name, names)
            raise InputError(f"{self.path.name} has no function '{self.name}'. {way_out}", self.key)
        return getattr(module, self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._blaming():
            return self._function(*args, **kwargs)

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
            place = f"{self.path.name}:{lines[-1] if lines else self.name}"
            raise InputError(f"{place} raised {type(error).__name__}: {error}", self.key) from error
