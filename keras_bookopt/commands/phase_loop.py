"""Trains a recipe's phases in turn, for `train` and for each arm of a `sweep`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import backend
from ..callbacks.history import History
from ..recipe.phases import Phase
from ..support import seeds
from ..support.errors import InputError
from ..training.session import TrainingOptions
from . import folder
from .job import Job
from .progress import PhaseListener


class TrainedPhases(NamedTuple):
    """The job that holds the final weights, and the history of each phase that ran."""

    job: Job
    histories: list[History]

    @property
    def status(self) -> str:
        return self.histories[-1].status

    @property
    def message(self) -> str:
        """How training ended, without what `fit` adds about the present call."""
        return self.histories[-1].message.partition(" Nothing was trained")[0]

    @property
    def were_already_finished(self) -> bool:
        return all(history.was_already_finished for history in self.histories)


def compile_in_place(job: Job, number: int) -> Job:
    job.compile(job.recipe.phases[number - 1])
    return job


def train_phases(
    job: Job,
    listeners: Sequence[PhaseListener],
    run_folder: Path | None = None,
    compile_phase: Callable[[Job, int], Job] = compile_in_place,
) -> TrainedPhases:
    """Trains until the last phase has ended or one has diverged.

    Args:
        run_folder: Where to keep checkpoints. A phase that has finished only loads its last one.
        compile_phase: Takes a job and a phase's number, counted from 1. It returns a job with the
            same weights that is compiled for that phase.
    """
    histories, settings = [], job.recipe.settings
    for number, phase in enumerate(job.recipe.phases, 1):
        job = compile_phase(job, number)
        for listener in listeners:
            listener.on_phase_begin(number, phase)
        options = TrainingOptions(
            phase.settings.epochs,
            callbacks=[*(component.build() for component in phase.callbacks.values()), *listeners],
            shuffle=phase.settings.shuffle,
            seed=seeds.derive(settings.seed, "phase", number),
            checkpoint_dir=run_folder and folder.checkpoint_dir(run_folder, number),
            checkpoint_every=settings.checkpoint_every,
        )
        histories.append(_train_phase(job, phase, options))
        if histories[-1].status == "diverged":
            return TrainedPhases(job, histories)
    job.finish()
    return TrainedPhases(job, histories)


def _train_phase(job: Job, phase: Phase, options: TrainingOptions) -> History:
    try:
        return job.train(phase, options)
    except InputError:
        raise
    except ValueError as error:
        # What `fit` refuses is a combination that the recipe asked for.
        raise InputError(str(error), phase.optimizer.key) from error
    except Exception as error:
        if not backend.devices.is_out_of_memory(error):
            raise
        raise InputError(
            f"a step with `batch_size: {phase.settings.batch_size}` needs more memory than there "
            "is. Use a smaller batch, fewer points or a smaller model.",
            (*phase.key, "batch_size"),
        ) from error
