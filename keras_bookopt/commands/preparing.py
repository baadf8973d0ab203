"""From a recipe to a job that has passed every check short of training."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from .. import backend
from ..backend.process_settings import recipe_precision
from ..recipe.loading import Recipe
from ..recipe.schema import Distribute
from ..support.errors import InputError
from .data_job import DataJob
from .job import Job
from .residual_job import ResidualJob


@contextlib.contextmanager
def prepared(recipe: Recipe, strategy: Any = None) -> Iterator[Job]:
    """Holds the recipe's precision for as long as the job is in use."""
    with recipe.locating_errors(), recipe_precision(recipe.dtype, bool(recipe.code)):
        if recipe.settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise InputError("this needs TensorBoard: pip install tensorboard.", ("tensorboard",))
        with backend.devices.scope(strategy):
            job = ResidualJob(recipe) if recipe.settings.residuals else DataJob(recipe)
        job.logs = job.log_names()
        for phase in recipe.phases:
            phase.check(job.model, job.logs)
        yield job


def strategy_for(distribute: Distribute | None) -> Any:
    """Sets it up, which must come before TensorFlow's first operation."""
    if distribute is None:
        return None
    ((name, arguments),) = distribute.model_dump(exclude_none=True).items()
    try:
        return backend.devices.create_strategy(name, **arguments)
    except ValueError as error:
        raise InputError(f"{name}: {error}", ("distribute",)) from error


def use_threads(count: int | None) -> None:
    if count is not None and count != backend.devices.threads():
        try:
            backend.devices.set_threads(count)
        except RuntimeError:
            raise InputError(
                f"TensorFlow has already started with {backend.devices.threads()} threads, and "
                f"this run uses {count}. Run it in a new process.",
                ("threads",),
            ) from None
