"""`bookopt diagnose`: for a model, a recipe or a run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import yaml

from ..diagnostics import remedies
from ..diagnostics.report import Report, diagnose_model
from ..recipe.loading import Recipe
from ..recipe.phases import Phase
from ..support.errors import InputError
from . import folder
from .data_job import DataJob
from .folder import Run
from .preparing import prepared


def diagnose(
    subject: keras.Model | str | Path | Run,
    x: Any = None,
    y: Any = None,
    *,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    allow_code: bool = False,
    **options: Any,
) -> Report:
    """Measures why training may fail, and changes neither the model nor its optimizer.

    Args:
        subject: A compiled model, with `x` and `y` as for `fit`. Or a recipe, at its initial
            weights. Or a run's folder, at its saved weights, or its initial ones if it diverged.
        out: An .html file to write, with the plots.
        options: For a model: `sample_weight`, `validation_data`, the `batch_size` of training (32
            by default), `initial_weights` if its initializers did not give them, and a `seed`.
    """
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The page's name must end in .html, but is {out}.")
    if isinstance(subject, keras.Model):
        if x is None:
            raise ValueError("Give the training data as `x` and `y`.")
        report = diagnose_model(subject, x, y, **options)
    elif x is not None or options:
        raise TypeError("A recipe or a run brings its own data. Change it with `overrides`.")
    else:
        report = _of_recipe(subject, overrides, allow_code)
    if out is not None:
        report.save(out)
    return report


def _of_recipe(subject: str | Path | Run, overrides: Sequence[str], allow_code: bool) -> Report:
    run = None
    if isinstance(subject, Run) or Path(subject, "run.json").exists():
        run = folder.finished(subject)
        subject = run.folder / "recipe.yaml"
    with prepared(Recipe(subject, overrides, allow_code)) as job:
        if not isinstance(job, DataJob):
            raise InputError("a diagnosis needs `data`.", ("residuals",))
        if run and job.data_sha256() != run.result["data_sha256"]:
            raise InputError(f"The data or the code have changed since the run in {run.folder}.")
        phase = job.recipe.phases[len(run.result["phases"]) - 1 if run else 0]
        job.initialize()
        job.compile(phase)
        initial = job.model.get_weights()
        if run and run.status != "diverged":
            job.model.optimizer.build(job.model.trainable_variables)
            job.model.load_weights(run.folder / "model.keras")
        report = diagnose_model(
            job.model,
            *job.feed("train", seed=0),
            validation_data=job.feed("val") if job.validates else None,
            batch_size=job.batch_size(phase),
            initial_weights=initial,
        )
    if len(phases := job.recipe.phases) == 1:
        return report
    mended = [replace(f, remedy=_among_phases(f.remedy, phases, phase)) for f in report.findings]
    return replace(report, findings=mended)


def _among_phases(remedy: str, phases: list[Phase], changed: Phase) -> str:
    """A list of phases can only be replaced whole."""
    advice, keys = remedy.partition("\n")[0].removeprefix("# "), yaml.safe_load(remedy) or {}
    if "train" in keys:
        written = [phase.settings.model_dump(exclude_defaults=True) for phase in phases]
        own = written[phases.index(changed)]
        if isinstance(new := keys["train"].get("optimizer"), dict):
            arguments = changed.optimizer.written_arguments() | next(iter(new.values()))
            keys["train"]["optimizer"] = {changed.optimizer.entry.name: arguments}
        own |= keys["train"]
        keys["train"] = written
    return remedies.text(advice, **keys)
