"""`bookopt train`: from a recipe to a run folder."""

import contextlib
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import backend
from ..recipe.loading import Recipe
from ..support.errors import InputError
from ..support.hashes import digest
from ..training import workers
from . import curves, environment, folder, outputs, ownership
from .folder import Run
from .identity import RunIdentity, default_folder
from .job import Job
from .loaded_run import refuse_another_model
from .logs import RunLog
from .phase_loop import TrainedPhases, train_phases
from .preparing import prepared, strategy_for, use_threads
from .progress import PhaseListener, ShowProgress, show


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
        overrides: Changes to the recipe, such as "train.epochs=5".
        allow_code: Whether the recipe may run the Python files that it names.
        verbose: Whether to print what is being trained, and its progress.

    Returns:
        The finished run. One that diverges gives a RuntimeWarning and has that `status`.

    Raises:
        InputError: If the recipe, its data or the folder can't be used.
        WriteError: If the disk is full or read-only.

    Example:
        >>> run = bookopt.train("digits", "run", ["train.epochs=1"], verbose=False)
        >>> run.message
        'Ran to the limit of 1 epoch.'
    """
    began = time.monotonic()
    loaded = Recipe(recipe, overrides, allow_code)
    out = default_folder(loaded.path.stem, overrides) if out is None else Path(out)
    with contextlib.ExitStack() as stack:
        stack.enter_context(loaded.locating_errors())
        distribute = loaded.settings.distribute
        # Only the chief of several workers has the folder, and it is not yet known which that is.
        if not (distribute and distribute.multi_worker):
            folder.refuse_foreign(out, "run.json", folder.RUN_KEYS)
        record = _record_of_progress(out)
        use_threads(loaded.settings.threads or (record["threads"] if record else None))
        strategy = strategy_for(distribute)
        stack.enter_context(backend.devices.translate_worker_errors(strategy))
        job = stack.enter_context(prepared(loaded, strategy))
        own_folder = stack.enter_context(workers.locked_folder(strategy, out))
        folder.refuse_foreign(own_folder, "run.json", folder.RUN_KEYS)
        verbose = verbose and backend.devices.is_chief(strategy)
        run = _RunWriter(job, own_folder, began, allow_code, verbose).complete()
    if verbose and run.was_already_finished:
        show(f"Nothing was trained, because the run in {out} had finished.")
    return Run(out, run.result, run.was_already_finished)


def _record_of_progress(out: Path) -> dict[str, Any] | None:
    """Returns `run.json`, unless the folder has nothing to resume and may be started afresh."""
    return folder.read_json(out / "run.json", folder.RUN_KEYS) if folder.has_progress(out) else None


class _RunWriter:
    """Starts, resumes or extends the run in a locked folder."""

    def __init__(self, job: Job, out: Path, began: float, allow_code: bool, verbose: bool) -> None:
        self._job, self._out, self._began, self._verbose = job, out, began, verbose
        self._allow_code, self._record_path = allow_code, out / "run.json"
        self._identity = RunIdentity(job)
        self._epochs = job.recipe.phases[-1].settings.epochs
        self._record = _record_of_progress(out)
        self._earlier_result = folder.read_result(out)

    def complete(self) -> Run:
        """Does whatever is left to do, which may be nothing."""
        job, out, earlier = self._job, self._out, self._earlier_result
        if self._record is None:
            self._start_afresh()
        else:
            self._identity.refuse_another_run(
                out, self._record, earlier["epochs"] if earlier else 0
            )
        refuse_another_model(out, self._allow_code)
        if earlier is None or earlier["epochs"] < self._epochs:
            self._announce()
        elif job.recipe.code:
            # Only the checkpoints can tell whether the code still computes the same at the end.
            self._refuse_without_checkpoints(earlier)
        elif self._has_all_files():
            return Run(out, earlier, was_already_finished=True)
        history = out / "history.csv"
        if history.exists() and ownership.is_unchanged(history, self._record_path) is False:
            raise ownership.edited_error(history)
        job.initialize()
        with contextlib.ExitStack() as stack:
            log = RunLog(out, job.recipe.settings.tensorboard)
            listeners: list[PhaseListener] = [log]
            if self._verbose:
                listeners.append(stack.enter_context(ShowProgress()))
            trained = train_phases(job, listeners, out)
        log.write()
        return self._save(trained, log)

    def _start_afresh(self) -> None:
        may_write_recipe = self._may_write_recipe()
        record = {
            **self._identity.hashes,
            **environment.describe(),
            "recipe": self._job.written(),
            ownership.KEY: {"model.keras": []} | ownership.recorded(self._record_path),
        }
        folder.write_json(self._record_path, record)
        if may_write_recipe:
            self._write_recipe()

    def _may_write_recipe(self) -> bool:
        """Returns False if `recipe.yaml` holds edits that writing it would lose."""
        path = self._out / "recipe.yaml"
        if not path.exists() or ownership.is_unchanged(path, self._record_path):
            return True
        ours = [self._job.written()]
        if record := folder.read_json(self._record_path, folder.RUN_KEYS):
            if self._earlier_result:
                record["recipe"]["train"][-1]["epochs"] = self._earlier_result["epochs"]
            ours.append(record["recipe"])
        return folder.read_written_recipe(path) in ours

    def _write_recipe(self) -> None:
        with ownership.replacing(self._out / "recipe.yaml", self._record_path) as draft:
            draft.write_text(folder.recipe_text(self._job.written()), "utf-8")

    def _announce(self) -> None:
        job, lines = self._job, self._job.describe()
        if job.recipe.settings.distribute:
            lines.append(f"Replicas: {backend.devices.replicas(job.strategy)}.")
        if self._record is not None:
            lines.append(f"Resuming the run in {self._out}.")
            for change in environment.differences(self._record):
                warnings.warn(f"The run may not repeat bit for bit, since {change}.", stacklevel=4)
        if self._verbose:
            show("\n".join(lines))

    def _refuse_without_checkpoints(self, result: dict[str, Any]) -> None:
        # A phase that diverged may have saved none.
        sound_phases = len(result["phases"]) - (1 if result["status"] == "diverged" else 0)
        if not all(folder.has_checkpoint(self._out, n) for n in range(1, sound_phases + 1)):
            raise InputError(
                f"The run in {self._out} has finished, but without its checkpoints there is no "
                "telling whether its Python code has changed. To train, choose another --out."
            )

    def _has_all_files(self) -> bool:
        names = ["recipe.yaml", "inputs.json", "history.csv", "curves.png"]
        if self._job.recipe.settings.tensorboard:
            names.append("tensorboard")
        return all((self._out / n).exists() for n in names) and folder.has_whole_model(self._out)

    def _save(self, trained: TrainedPhases, log: RunLog) -> Run:
        job, out, earlier = self._job, self._out, self._earlier_result
        # Once more, since a long run leaves time to save over the earlier model.
        refuse_another_model(out, self._allow_code)
        result = self._result(trained)
        same_weights = earlier is not None and earlier["weights_sha256"] == result["weights_sha256"]
        has_model = folder.has_whole_model(out)
        if earlier and trained.were_already_finished:
            # On another platform, batch norm's statistics may differ in their last digits.
            same_weights = same_weights or (has_model and earlier["epochs"] == self._epochs)
            if same_weights:
                # The versions, the hardware and the time stay those of the call that trained.
                result = earlier | {key: result[key] for key in ("metrics", "epochs")}
        if not (same_weights and has_model):
            with ownership.replacing(out / "model.keras", self._record_path) as draft:
                job.model.save(draft)
                if not same_weights:
                    self._remove_what_describes_the_old_model()
        folder.write_json(out / "inputs.json", job.inputs())
        curves.draw(log.rows, out / "curves.png")
        if self._may_write_recipe():
            self._write_recipe()
        elif job.recipe.path.resolve() != (out / "recipe.yaml").resolve():
            warnings.warn(
                f"{out / 'recipe.yaml'} may hold your changes, so it was not brought up to date.",
                stacklevel=4,
            )
        result = folder.write_json(out / "result.json", result)
        return Run(out, result, trained.were_already_finished)

    def _remove_what_describes_the_old_model(self) -> None:
        for path in outputs.remove_outdated(self._out):
            if self._verbose:
                show(f"Removed {path}, which was made from the earlier weights.")
        (self._out / "result.json").unlink(missing_ok=True)

    def _result(self, trained: TrainedPhases) -> dict[str, Any]:
        job, histories = self._job, trained.histories
        return {
            "status": trained.status,
            "message": trained.message,
            "metrics": folder.json_metrics(job.metrics()),
            "baselines": job.baselines(),
            "dtype": job.recipe.dtype,
            "replicas": backend.devices.replicas(job.strategy),
            "classes": job.classes,
            "epochs": self._epochs,
            "phases": [
                {"status": history.status, "epochs": len(history.epoch), "plan": history.plan}
                for history in histories
            ],
            "plan": histories[-1].plan,
            "weights_sha256": digest(job.model.get_weights()),
            **self._identity.hashes,
            **environment.describe(),
            "seconds": round(time.monotonic() - self._began, 2),
        }
