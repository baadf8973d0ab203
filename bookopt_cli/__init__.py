"""The `bookopt` command. It parses first and imports the library later, so `--help` is quick."""

from .commands import main

__all__ = ["main"]
