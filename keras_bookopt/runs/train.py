"""`bookopt train`: from a recipe to a run folder."""

import contextlib
import platform
import re
import time
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import backend, seeds
from ..hashing import digest
from ..recipe.loading import Recipe
from ..recipe.phases import Phase
from ..training.fit import fit
from ..training.history import History
from ..training.statistics import recompute_batch_norm
from . import curves, folder
from .check import describe_data
from .folder import Row, Run
from .job import EVALUATION_ROWS, Job, prepared
from .progress import ShowProgress


def train(
    recipe: str | Path,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    verbose: bool = True,
) -> Run:
    """Trains a recipe and writes the run folder.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        out: The run folder. By default it is under `runs/`, named for the recipe and overrides.
        overrides: Changes such as "train.epochs=5".

    Raises:
        InputError: If the recipe, its data or the folder can't be used. A run that diverges
            raises nothing: see its `status`.
    """
    began = time.monotonic()
    loaded = Recipe(recipe, overrides)
    out = _default_folder(loaded.path.stem, overrides) if out is None else Path(out)
    with prepared(loaded) as job:
        data_sha256 = job.data.sha256()
        if finished := folder.claim(out, job.written(), data_sha256):
            return finished
        if verbose:
            print(*describe_data(job), sep="\n", flush=True)
        job.initialize()
        rows: list[Row] = []
        phases = []
        for number, phase in enumerate(loaded.phases, 1):
            history = _train_phase(job, phase, number, verbose)
            for epoch in history.epoch:
                logs = {name: values[epoch] for name, values in history.history.items()}
                rows.append({"epoch": len(rows) + 1, "phase": number, **logs})
            phases.append(
                {"status": history.status, "epochs": len(history.epoch), "plan": history.plan}
            )
            if history.status == "diverged":
                break
        else:
            recompute_batch_norm(job.model, job.data.train.x)
        with folder.replacing(out / "model.keras") as draft:
            job.model.save(draft)
        folder.write_history(out, rows)
        with folder.replacing(out / "curves.png") as draft:
            curves.draw(rows, draft)
        result = {
            "status": history.status,
            "message": history.message,
            "metrics": _evaluate(job),
            "classes": job.data.classes,
            "phases": phases,
            "weights_sha256": digest(job.model.get_weights()),
            "data_sha256": data_sha256,
            "versions": _versions(),
            "threads": backend.compiler().threads(),
            "plan": history.plan,
            "seconds": round(time.monotonic() - began, 2),
        }
        return folder.write_result(out, result)


def _default_folder(name: str, overrides: Sequence[str]) -> Path:
    return Path("runs") / re.sub(r"[^\w.=,-]+", "_", ",".join([name, *overrides]))[:120]


def _train_phase(job: Job, phase: Phase, number: int, verbose: bool) -> History:
    job.compile(phase)
    settings, rows = phase.settings, len(job.data.train.x)
    batch_size = rows if settings.batch_size == "full" else settings.batch_size
    callbacks = [component.build() for component in phase.callbacks.values()]
    with contextlib.ExitStack() as stack:
        # The run's status and message say so already.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Training diverged")
        if verbose:
            callbacks.append(stack.enter_context(ShowProgress(phase.optimizer.entry.name)))
        return fit(
            job.model,
            *job.arrays("train"),
            batch_size=batch_size,
            epochs=settings.epochs,
            validation_data=job.arrays("val") if job.data.validation else None,
            validation_batch_size=max(batch_size, EVALUATION_ROWS),
            shuffle=settings.shuffle,
            callbacks=callbacks,
            seed=seeds.derive(job.recipe.settings.seed, "phase", number),
            verbose=0,
        )


def _evaluate(job: Job) -> dict[str, Any]:
    """The saved model's metrics on each split."""
    return {
        f"{split}_{name}": float(value)
        for split in job.data.splits
        for name, value in job.model.evaluate(
            *job.arrays(split), batch_size=EVALUATION_ROWS, verbose=0, return_dict=True
        ).items()
    }


def _versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("keras_bookopt", "keras", "numpy")}
    return {"python": platform.python_version(), **packages, **backend.compiler().versions()}
