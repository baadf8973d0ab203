"""`bookopt train`: from a recipe to a run folder."""

import contextlib
import re
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import backend
from ..callbacks.history import History
from ..recipe.loading import Recipe
from ..support import files
from ..support.hashes import digest
from ..training import workers
from . import curves, environment, folder
from .folder import Run
from .job import Job
from .logs import RunLog
from .preparing import prepared, strategy_for, use_threads
from .progress import ShowProgress


def train(
    recipe: str | Path,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    allow_code: bool = False,
    verbose: bool = True,
) -> Run:
    """Trains a recipe and writes the run folder. The same call again resumes.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        out: The run folder. By default it is under `runs/`, named for the recipe and overrides.
        overrides: Changes such as "train.epochs=5".
        allow_code: Whether the recipe may run the Python files that it names.

    Raises:
        InputError: If the recipe, its data or the folder can't be used. A run that diverges
            raises nothing: see its `status`.
        WriteError: If the disk is full or closed to us.
    """
    began = time.monotonic()
    loaded = Recipe(recipe, overrides, allow_code)
    out = _default_folder(loaded.path.stem, overrides) if out is None else Path(out)
    with contextlib.ExitStack() as stack:
        stack.enter_context(loaded.locating_errors())
        distribute = loaded.settings.distribute
        # Only the chief of several workers has the folder, and it is not yet known which that is.
        if not (distribute and distribute.multi_worker):
            folder.refuse_foreign(out)
        record = folder.read_json(out / "run.json") if folder.has_progress(out) else None
        use_threads(loaded.settings.threads or (record["threads"] if record else None))
        strategy = strategy_for(distribute)
        stack.enter_context(backend.devices.translate_worker_errors(strategy))
        job = stack.enter_context(prepared(loaded, strategy))
        own = stack.enter_context(workers.locked_folder(strategy, out))
        folder.refuse_foreign(own)
        run = _fill(job, own, began, verbose and backend.devices.is_chief(strategy))
        return Run(out, run.result)


def _fill(job: Job, out: Path, began: float, verbose: bool) -> Run:
    loaded, resumes = job.recipe, folder.has_progress(out)
    replicas = backend.devices.replicas(job.strategy)
    data_sha256 = job.data_sha256()
    if finished := folder.claim(out, job.written(), data_sha256):
        return finished
    if verbose:
        print(
            *job.describe(),
            *[f"Replicas: {replicas}."] * bool(loaded.settings.distribute),
            *[f"Resuming the run in {out}."] * resumes,
            sep="\n",
            flush=True,
        )
    job.initialize()
    with contextlib.closing(RunLog(out, loaded.settings.tensorboard)) as log:
        histories = _train_phases(job, out, log, verbose)
        log.write()
    if histories[-1].status != "diverged":
        job.finish()
    with files.replacing(out / "model.keras") as draft:
        job.model.save(draft)
    folder.write_json(out / "inputs.json", job.inputs())
    with files.replacing(out / "curves.png") as draft:
        curves.draw(log.rows, draft)
    result = {
        "status": histories[-1].status,
        "message": histories[-1].message,
        "metrics": job.metrics(),
        "baselines": job.baselines(),
        "dtype": loaded.dtype,
        "replicas": replicas,
        "classes": job.classes,
        "epochs": loaded.phases[-1].settings.epochs,
        "phases": [{"status": h.status, "epochs": len(h.epoch), "plan": h.plan} for h in histories],
        "plan": histories[-1].plan,
        "weights_sha256": digest(job.model.get_weights()),
        "data_sha256": data_sha256,
        **environment.describe(),
        "seconds": round(time.monotonic() - began, 2),
    }
    folder.write_recipe(out / "recipe.yaml", job.written())
    return folder.write_result(out, result)


def _default_folder(name: str, overrides: Sequence[str]) -> Path:
    """Overrides that leave a run the same run, as more epochs do, stay out of the name."""
    same_run = re.compile(r"(train\.(\d+\.)?epochs|checkpoint_every|tensorboard|distribute[\w.]*)=")
    words = [name, *(text for text in overrides if not same_run.match(text))]
    return Path("runs") / re.sub(r"[^\w.=,-]+", "_", ",".join(words))[:120]


def _train_phases(job: Job, out: Path, log: RunLog, verbose: bool) -> list[History]:
    """A phase that has finished only loads its last checkpoint."""
    histories, settings = [], job.recipe.settings
    for log.phase, phase in enumerate(job.recipe.phases, 1):
        callbacks: list[Any] = [log]
        with contextlib.ExitStack() as stack:
            # The run's status and message say so already.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"\w+ diverged")
            if verbose:
                callbacks.append(stack.enter_context(ShowProgress(phase.optimizer.entry.name)))
            job.compile(phase)
            history = job.run(
                log.phase,
                callbacks,
                checkpoint_dir=out / "checkpoints" / f"phase-{log.phase}",
                checkpoint_every=settings.checkpoint_every,
            )
        histories.append(history)
        if history.status == "diverged":
            break
    return histories
