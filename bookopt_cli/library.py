"""Imports the library without TensorFlow's start-up log."""

import atexit
import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click


class BadInput(click.ClickException):
    exit_code = 2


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
    """The `keras_bookopt` module. Its complaints about input end the command with status 2."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The import makes millions of objects that live to the end, which the collector would walk.
    gc.disable()
    with _without_stderr():
        import keras_bookopt
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    warnings.formatwarning = lambda message, *place, **more: f"Warning: {message}\n"
    try:
        yield keras_bookopt
    except keras_bookopt.InputError as error:
        raise BadInput(str(error)) from None
    except (keras_bookopt.WriteError, keras_bookopt.WorkerError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("Interrupted. The same command goes on from the last checkpoint.", err=True)
        sys.exit(130)
