"""Runs a recipe's Python file, which may import its neighbours as a script does.

The file and its neighbours get an `__import__` of their own, so `sys.path` is left alone and two
folders may each have a `helpers.py`. They are listed in `sys.modules`, where dataclasses and pickle
look for a class's module, but only under names that start with `recipe_code_`.
"""

import builtins
import importlib.util
import sys
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_lock = threading.RLock()
_programs: dict[Path, "_Program"] = {}


def load(path: Path, source: bytes) -> ModuleType:
    """Returns the file's module. It runs again if it, or a neighbour that it read, changed."""
    with _lock:
        if path not in _programs or _programs[path].has_changed(source):
            _programs.pop(path, None)
            _programs[path] = _Program(path, source)
        return _programs[path].main


class _Program:
    """One run of a file, with the neighbours that it has imported so far."""

    def __init__(self, path: Path, source: bytes) -> None:
        self._folder, self._source = path.parent, source
        self._name = f"recipe_code_{zlib.crc32(bytes(path)):x}"
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._neighbours: dict[str, ModuleType] = {}
        self._neighbour_sources: dict[Path, bytes] = {}
        self.main = self._new_module(self._name, path, package="")
        exec(compile(source, path, "exec"), vars(self.main))

    def has_changed(self, source: bytes) -> bool:
        return source != self._source or any(
            not path.is_file() or path.read_bytes() != earlier
            for path, earlier in self._neighbour_sources.items()
        )

    def _new_module(self, name: str, path: Path, package: str) -> ModuleType:
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(__file__=str(path), __package__=package, __builtins__=self._builtins)
        return module

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Does what the `import` statement asks of `builtins.__import__`."""
        if level:
            name = importlib.util.resolve_name("." * level + name, globals["__package__"])
            name = name.removeprefix(f"{self._name}.")
        top = name.partition(".")[0]
        if not self._is_neighbour(top):
            return builtins.__import__(name, globals, locals, fromlist)
        with _lock:
            module = self._neighbour(name)
            for item in fromlist or ():
                if not hasattr(module, item) and self._find(f"{name}.{item}"):
                    self._neighbour(f"{name}.{item}")
            return module if fromlist else self._neighbours[top]

    def _is_neighbour(self, name: str) -> bool:
        """Python's own order: what is imported already, a file, a library, a plain folder."""
        if name in self._neighbours:
            return True
        path = None if name in sys.modules else self._find(name)
        return path is not None and (path.is_file() or importlib.util.find_spec(name) is None)

    def _find(self, name: str) -> Path | None:
        """Returns a module's file, or the folder of a package that has no `__init__.py`."""
        stem = self._folder.joinpath(*name.split("."))
        files = [path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()]
        if files:
            return files[0]
        return stem if stem.is_dir() else None

    def _neighbour(self, name: str) -> ModuleType:
        parent_name, _, last = name.rpartition(".")
        parent = self._neighbour(parent_name) if parent_name else None
        if name in self._neighbours:
            return self._neighbours[name]
        path = self._find(name)
        if path is None:
            raise ModuleNotFoundError(f"No module named '{name}'", name=name)
        full_name = f"{self._name}.{name}"
        is_package = path.is_dir() or path.name == "__init__.py"
        package = full_name if is_package else full_name.rpartition(".")[0]
        # It is listed before it runs, so that two neighbours may import each other.
        module = self._neighbours[name] = self._new_module(full_name, path, package)
        if path.is_file():
            source = self._neighbour_sources[path] = path.read_bytes()
            try:
                exec(compile(source, path, "exec"), vars(module))
            except BaseException:
                del self._neighbours[name]
                raise
        if parent is not None:
            setattr(parent, last, module)
        return module
