"""Trains arms as `bookopt train` would, on models that are compiled once for many of them."""

import contextlib
import json
import time
import warnings
from typing import Any

import keras

from ... import backend
from ...backend.process_settings import recipe_precision
from ...callbacks.passive import PassiveCallback
from ...compat.optimizers import rate_setting
from ...recipe.loading import Recipe
from ...recipe.phases import Phase
from ...support.errors import InputError
from ...support.hashes import digest
from .. import folder
from ..data_job import DataJob
from ..job import Job
from ..preparing import prepared

_KEPT_MODELS = 16


def setting_of(recipe: Recipe) -> str:
    """What decides the data and the initial weights."""
    return json.dumps(recipe.written(recipe.loss) | {"train": None})


def _values(variables: list[keras.Variable]) -> list[Any]:
    return [variable.numpy() for variable in variables]


def _assign(variables: list[keras.Variable], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class _Clock(PassiveCallback):
    """Leaves out the first epoch, which may compile."""

    def __init__(self) -> None:
        super().__init__()
        self._times = [time.perf_counter()]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._times.append(time.perf_counter())

    def seconds_per_epoch(self) -> float:
        times = self._times[1:] if len(self._times) > 2 else self._times
        return (times[-1] - times[0]) / max(len(times) - 1, 1)


class Trainer:
    """Call `open` and then `train` for each arm. Arms of one setting should come together."""

    def __init__(self, strategy: Any) -> None:
        self._strategy, self._setting = strategy, ""
        self._compiled: dict[str, tuple[DataJob, list[Any]]] = {}

    def open(self, recipe: Recipe) -> tuple[dict[str, Any], str]:
        """The arm's whole recipe, and the hash of its data."""
        if self._setting != (setting := setting_of(recipe)):
            with prepared(recipe, self._strategy) as job:
                job.initialize()
                if isinstance(job, DataJob) and not job.validates:
                    raise InputError("a sweep chooses on validation rows, so keep some.", ("data",))
            self._job, self._setting = job, setting
            self._initial, self._sha256 = _values(job.model.variables), job.data_sha256()
        self._job.recipe = recipe
        with recipe.locating_errors(), recipe_precision(recipe.dtype, bool(recipe.code)):
            for phase in recipe.phases:
                if phase.uses_all_data:
                    raise InputError(
                        "a sweep keeps its validation rows.", (*phase.key, "early_stopping")
                    )
                phase.check(self._job.model, self._job.logs)
        return self._job.written(), self._sha256

    def train(self) -> dict[str, Any]:
        recipe, epochs = self._job.recipe, []
        steps, seconds, values = 0, 0.0, self._initial
        with (
            recipe.locating_errors(),
            recipe_precision(recipe.dtype, bool(recipe.code)),
            contextlib.ExitStack() as stack,
        ):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"\w+ diverged")
            for number, phase in enumerate(recipe.phases, 1):
                job, clock = self._ready(number, phase, values), _Clock()
                history = job.run(number, [clock])
                for _, logs in history.records:
                    steps += job.steps_per_epoch(phase)
                    seconds += clock.seconds_per_epoch()
                    epochs.append({"step": steps, "seconds": seconds, **folder.finite(logs)})
                if history.status == "diverged":
                    return {"status": "diverged", "metrics": {}, "epochs": epochs}
                values = _values(job.model.variables) if number < len(recipe.phases) else []
            job.finish()
            return {
                "status": history.status,
                "metrics": folder.finite(job.metrics(["val"])),
                "weights_sha256": digest(job.model.get_weights()),
                "epochs": epochs,
            }

    def _ready(self, number: int, phase: Phase, values: list[Any]) -> Job:
        """A job that is compiled for the phase, with those values and a fresh optimizer."""
        job = self._job
        if not isinstance(job, DataJob):
            with prepared(job.recipe, self._strategy) as job:
                _assign(job.model.variables, values)
            job.compile(phase)
            return job
        rate = phase.optimizer.arguments.get("learning_rate")
        rate = float(rate) if isinstance(rate, int | float) else None
        written = phase.written()
        if rate is not None:
            next(iter(written["optimizer"].values()))["learning_rate"] = "any"
        key = json.dumps([job.written() | {"seed": 0, "train": written}, number, job.structure()])
        if key not in self._compiled:
            if len(self._compiled) >= _KEPT_MODELS:
                del self._compiled[next(iter(self._compiled))]
            twin = job.twin()
            twin.compile(phase)
            with backend.devices.scope(self._strategy):
                twin.model.optimizer.build(twin.model.trainable_variables)
            self._compiled[key] = twin, _values(twin.model.optimizer.variables)
        twin, fresh = self._compiled[key]
        twin.take_over(job)
        _assign(twin.model.variables + twin.model.optimizer.variables, values + fresh)
        if rate is not None:
            rate_setting(twin.model.optimizer).assign(rate)
        return twin
