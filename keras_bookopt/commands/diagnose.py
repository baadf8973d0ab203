"""`bookopt diagnose`: for a model, a recipe or a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from ..diagnostics.remedies import RemedyWriter
from ..diagnostics.report import Report, check_page_path, diagnose_model
from ..recipe.loading import Recipe
from ..support.errors import InputError
from . import folder
from .data_job import DataJob
from .folder import Run
from .identity import RunIdentity, overrides_to_repeat
from .loaded_run import refuse_another_model
from .preparing import prepared

_RUN_FILES = ("run.json", "result.json")
_NEEDED_RESULTS = {"status": str, "data_sha256": str, "phases": list}


def diagnose(
    subject: keras.Model | str | Path | Run,
    x: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    validation_data: Any = None,
    batch_size: int | None = None,
    initial_weights: Sequence[Any] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    allow_code: bool = False,
) -> Report:
    """Measures why training may fail. It changes neither the model nor its optimizer.

    Args:
        subject: A compiled model, a recipe or a run. A recipe is examined at its initial weights.
            A run is examined at its saved weights, or at its initial ones if it diverged.
        x: For a model, its training inputs or a dataset, as for `fit`.
        y: For a model, its training targets.
        sample_weight: For a model, the weight of each training row.
        validation_data: For a model, the data on which to look for overfitting, as for `fit`.
        batch_size: For a model, the batch size of its training. The default is 32.
        initial_weights: For a model, what `get_weights()` returned before training. By default
            the layers' initializers draw them again.
        seed: Decides which rows are drawn for the measurements.
        out: An .html file to write, with the findings and the plots.
        overrides: For a recipe or a run, changes such as "train.batch_size=64".
        allow_code: Whether a recipe may run the Python files that it names.

    Returns:
        A `Report`, with the `findings` and a `summary()` of them.

    Raises:
        InputError: If the recipe, the run or `out` can't be used.
        WriteError: If the page can't be written.

    Example:
        >>> model.compile(bookopt.optimizers.SGD(learning_rate=1e-7), "mse")
        >>> bookopt.diagnose(model, x, x[:, :1]).findings[0].kind
        'learning_rate_too_low'
    """
    if out is not None:
        check_page_path(Path(out))
    if isinstance(subject, keras.Model):
        if x is None:
            raise ValueError("Give the training data as `x` and `y`.")
        if overrides:
            raise TypeError("`overrides` change a recipe or a run, not a model.")
        report = diagnose_model(
            subject,
            x,
            y,
            sample_weight=sample_weight,
            validation_data=validation_data,
            batch_size=batch_size,
            initial_weights=initial_weights,
            seed=seed,
        )
    else:
        for_a_model = (x, y, sample_weight, validation_data, batch_size, initial_weights)
        if any(argument is not None for argument in for_a_model):
            raise TypeError("A recipe or a run brings its own data. Change it with `overrides`.")
        report = _diagnose_recipe(subject, overrides, allow_code, seed)
    if out is not None:
        report.save(out)
    return report


def _diagnose_recipe(
    subject: str | Path | Run, overrides: Sequence[str], allow_code: bool, seed: int
) -> Report:
    run = None
    if isinstance(subject, Run) or any(Path(subject, n).exists() for n in _RUN_FILES):
        run = _finished_run(subject)
        subject = run.folder / "recipe.yaml"
        overrides = [*overrides_to_repeat(run, allow_code), *overrides]
        refuse_another_model(run.folder, allow_code)
    with prepared(Recipe(subject, overrides, allow_code)) as job:
        if not isinstance(job, DataJob):
            raise InputError("a diagnosis needs `data`.", ("residuals",))
        if run and RunIdentity(job).has_other_data_or_code(run.result):
            raise InputError(
                f"The data or the code have changed since the run in {run.folder}. Diagnose its "
                "recipe.yaml instead, or train again."
            )
        phases = job.recipe.phases
        position = min(len(run.result["phases"]), len(phases)) - 1 if run else 0
        phase = phases[position]
        job.initialize()
        job.compile(phase)
        initial_weights = job.model.get_weights()
        if run and run.status != "diverged":
            _load_saved_state(job.model, folder.model_path(run.folder))
        return diagnose_model(
            job.model,
            *job.feed("train", seed=0),
            validation_data=job.feed("val") if job.validates else None,
            batch_size=job.batch_size(phase),
            initial_weights=initial_weights,
            seed=seed,
            remedies=RemedyWriter(
                phase.optimizer.entry.name, position if len(phases) > 1 else None
            ),
        )


def _finished_run(subject: str | Path | Run) -> Run:
    """Opens a run, and checks that it has what a diagnosis reads."""
    run = folder.finished(subject)
    for key, expected_type in _NEEDED_RESULTS.items():
        if not (isinstance(run.result.get(key), expected_type) and run.result[key]):
            raise InputError(
                f"{run.folder / 'result.json'} is damaged: it has no valid `{key}`. Remove it and "
                "run `bookopt train` again."
            )
    if not (run.folder / "recipe.yaml").is_file():
        raise InputError(f"{run.folder} has no recipe.yaml. Diagnose the original recipe instead.")
    return run


def _load_saved_state(model: keras.Model, path: Path) -> None:
    """Loads the weights and the optimizer's state from a run's saved model."""
    model.optimizer.build(model.trainable_variables)
    try:
        model.load_weights(path)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{path} does not fit the recipe's model and optimizer. To try out changes to those, "
            "diagnose the run's recipe.yaml instead of its folder."
        ) from error
