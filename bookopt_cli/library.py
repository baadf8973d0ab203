"""Imports the library quietly, and turns its errors and warnings into plain lines."""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click


class BadInput(click.ClickException):
    """Ends the command with status 2."""

    exit_code = 2


def _printable(text: object) -> str:
    from keras_bookopt.support.words import printable

    return printable(str(text))


def show(text: str) -> None:
    """Prints text that may hold the user's labels and names."""
    click.echo(_printable(text))


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Part of the log is written to the descriptor whatever TensorFlow's settings say."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def library() -> Iterator[Any]:
    """Yields the `keras_bookopt` module. Its errors end the command with a message."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The import makes millions of objects that live to the end, which the collector would walk.
    gc.disable()
    with _without_stderr():
        import keras_bookopt

        # On JAX, Keras imports TensorFlow only later, when it first looks at some data.
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorflow")
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    warnings.formatwarning = lambda message, *place, **more: f"Warning: {_printable(message)}\n"
    # The summary of a run or a sweep says so already.
    warnings.filterwarnings("ignore", r"\w+ diverged", RuntimeWarning)
    try:
        yield keras_bookopt
    except keras_bookopt.InputError as error:
        raise BadInput(_printable(error)) from None
    except (
        keras_bookopt.WriteError,
        keras_bookopt.WorkerError,
        keras_bookopt.UnsupportedVersionError,
    ) as error:
        raise click.ClickException(_printable(error)) from None
    except KeyboardInterrupt:
        click.echo("Interrupted. The same command goes on from the last checkpoint.", err=True)
        sys.exit(130)
