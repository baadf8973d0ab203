"""Trains arms as `bookopt train` would, on models that are compiled once for many of them."""

import json
import time
from typing import Any

import keras
import numpy as np

from ... import backend
from ...backend.types import Strategy
from ...compat.optimizers import rate_setting
from ...recipe.loading import Recipe
from ...recipe.phases import Phase
from ...support.errors import InputError
from ...support.hashes import digest
from .. import folder
from ..data_job import DataJob
from ..identity import RunIdentity, starting_point
from ..job import Job
from ..phase_loop import compile_in_place, train_phases
from ..preparing import prepared, working_on
from ..progress import PhaseListener

_MOST_COMPILED_MODELS = 16


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [variable.numpy() for variable in variables]


def _assign(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class _Clock(PhaseListener):
    """Times each phase's epochs."""

    def __init__(self) -> None:
        super().__init__()
        self._times_by_phase: list[list[float]] = []

    def on_phase_begin(self, number: int, phase: Phase) -> None:
        self._times_by_phase.append([time.perf_counter()])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._times_by_phase[-1].append(time.perf_counter())

    def seconds_per_epoch(self, position: int) -> float:
        """Leaves out the phase's first epoch, which may compile, unless it is the only one."""
        times = self._times_by_phase[position]
        times = times[1:] if len(times) > 2 else times
        return (times[-1] - times[0]) / max(len(times) - 1, 1)


class ArmTrainer:
    """Call `open` and then `train` for each arm, in the order of their `starting_point`."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._starting_point: tuple[str, int] | None = None
        # Each compiled job, with the values of its optimizer's variables before any step.
        self._compiled: dict[str, tuple[DataJob, list[np.ndarray]]] = {}

    def open(self, recipe: Recipe) -> tuple[dict[str, Any], str]:
        """Checks an arm, and returns its whole recipe and the name of its record."""
        point = starting_point(recipe)
        if self._starting_point != point:
            # Only arms that differ in their seed or their phases can share a compiled model.
            if self._starting_point is not None and self._starting_point[0] != point[0]:
                self._compiled.clear()
            with prepared(recipe, self._strategy) as job:
                self._identity = RunIdentity(job)
                job.initialize()
            # This job never trains, so it keeps the initial weights for all its arms.
            self._untrained, self._starting_point = job, point
        job = self._untrained
        job.recipe = recipe
        with working_on(recipe):
            for phase in recipe.phases:
                if phase.uses_all_data:
                    raise InputError(
                        "a sweep keeps its validation rows.", (*phase.key, "early_stopping")
                    )
            if isinstance(job, DataJob) and not job.validates:
                raise InputError("a sweep chooses on validation rows, so keep some.", ("data",))
            job.check_phases()
            return job.written(), self._identity.arm_name()

    def train(self) -> dict[str, Any]:
        """Trains the arm that is open, and returns its record."""
        recipe, clock = self._untrained.recipe, _Clock()
        with working_on(recipe):
            trained = train_phases(self._untrained, [clock], compile_phase=self._compile_phase)
            epochs, steps, seconds = [], 0, 0.0
            for position, history in enumerate(trained.histories):
                for _, logs in history.records:
                    steps += trained.job.steps_per_epoch(recipe.phases[position])
                    seconds += clock.seconds_per_epoch(position)
                    epochs.append({"step": steps, "seconds": seconds, **folder.json_metrics(logs)})
            if trained.status == "diverged":
                return {"status": "diverged", "metrics": {}, "epochs": epochs}
            return {
                "status": trained.status,
                "metrics": folder.json_metrics(trained.job.metrics(["val"])),
                "weights_sha256": digest(trained.job.model.get_weights()),
                "epochs": epochs,
            }

    def _compile_phase(self, previous: Job, number: int) -> Job:
        """Returns a job with the weights of `previous` and a fresh optimizer for the phase."""
        values = _values(previous.model.variables)
        if isinstance(self._untrained, DataJob):
            job: Job = self._shared_job(self._untrained, number)
        else:
            # Residuals are traced anew in each phase, so there is nothing to share.
            with backend.devices.scope(self._strategy):
                job = previous.rebuilt() if number == 1 else previous
            compile_in_place(job, number)
        _assign(job.model.variables, values)
        return job

    def _shared_job(self, arm: DataJob, number: int) -> DataJob:
        """Arms that differ only in their seed or in a constant learning rate get the same job."""
        phase = arm.recipe.phases[number - 1]
        rate, written_phase = phase.optimizer.arguments.get("learning_rate"), phase.written()
        has_constant_rate = isinstance(rate, int | float)
        if has_constant_rate:
            next(iter(written_phase["optimizer"].values()))["learning_rate"] = "any"
        shared_recipe = arm.written() | {"seed": "any", "train": written_phase}
        # Python code may put random constants into a model, which its variables do not carry over.
        if arm.recipe.code:
            shared_recipe["seed"] = arm.recipe.settings.seed
        key = json.dumps([shared_recipe, number, arm.shapes()])
        if key not in self._compiled:
            if len(self._compiled) >= _MOST_COMPILED_MODELS:
                del self._compiled[next(iter(self._compiled))]
            with backend.devices.scope(self._strategy):
                job = arm.rebuilt()
                job.compile(phase)
                job.model.optimizer.build(job.model.trainable_variables)
            self._compiled[key] = job, _values(job.model.optimizer.variables)
        job, fresh_state = self._compiled[key]
        job.adopt_recipe_and_data(arm)
        _assign(job.model.optimizer.variables, fresh_state)
        if has_constant_rate:
            rate_setting(job.model.optimizer).assign(rate)
        return job
