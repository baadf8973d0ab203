"""From a recipe to a job that has passed every check short of training."""

import contextlib
import importlib.util
from collections.abc import Iterator

from .. import backend
from ..backend.process_settings import recipe_precision
from ..backend.types import Strategy
from ..recipe.loading import Recipe
from ..recipe.schema import Distribute
from ..support.errors import InputError
from .data_job import DataJob
from .job import Job
from .residual_job import ResidualJob


@contextlib.contextmanager
def prepared(recipe: Recipe, strategy: Strategy = None) -> Iterator[Job]:
    """Reads the data and builds the model. Use the job inside the `with` statement."""
    with working_on(recipe):
        if recipe.settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise InputError("this needs TensorBoard: pip install tensorboard.", ("tensorboard",))
        with backend.devices.scope(strategy):
            job = ResidualJob(recipe) if recipe.settings.residuals else DataJob(recipe)
        job.check_phases()
        yield job


@contextlib.contextmanager
def working_on(recipe: Recipe) -> Iterator[None]:
    """Applies the recipe's precision to this thread, and gives errors their file and line."""
    with (
        recipe.locating_errors(),
        recipe_precision(recipe.dtype, bool(recipe.code)),
        reporting_lack_of_memory("Use a smaller model or fewer rows, or stream the data."),
    ):
        yield


@contextlib.contextmanager
def reporting_lack_of_memory(way_out: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not backend.devices.is_out_of_memory(error):
            raise
        raise InputError(f"This needs more memory than there is. {way_out}") from error


def strategy_for(distribute: Distribute | None) -> Strategy:
    """Creates a recipe's strategy, which must happen before TensorFlow's first operation."""
    if distribute is None:
        return None
    ((name, arguments),) = distribute.model_dump(exclude_none=True).items()
    try:
        return backend.devices.create_strategy(name, **arguments)
    except ValueError as error:
        raise InputError(f"{name}: {error}", ("distribute",)) from error


def use_threads(count: int | None) -> None:
    """Sets how many threads one operation may use, unless `count` is None."""
    if count is not None and count != backend.devices.threads():
        try:
            backend.devices.set_threads(count)
        except RuntimeError:
            raise InputError(
                f"TensorFlow has already started with `threads: {backend.devices.threads()}`, and "
                f"this run uses {count}. Run it in a new process.",
                ("threads",),
            ) from None
