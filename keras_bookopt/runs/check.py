"""`bookopt check`: everything up to the first step."""

from collections.abc import Sequence
from pathlib import Path

from ..recipe.loading import Recipe
from .job import Job, prepared


def check(recipe: str | Path, overrides: Sequence[str] = ()) -> str:
    """Reads the recipe and its data, builds the model, and describes them. Writes nothing.

    Raises:
        InputError: With the file and line of the first fault.
    """
    with prepared(Recipe(recipe, overrides)) as job:
        return "\n".join(
            [*describe_data(job), "", *_describe_model(job), "", *_describe_phases(job)]
        )


def describe_data(job: Job) -> list[str]:
    data = job.data
    words = {"train": "training", "val": "validation", "test": "test"}
    sizes = ", ".join(f"{len(rows.x):,} {words[name]}" for name, rows in data.splits.items())
    targets = f"{len(data.classes)} classes" if data.classes else f"{job.task.units} numeric"
    return [f"Rows: {sizes}. Inputs: shape {data.train.x.shape[1:]}. Targets: {targets}."]


def _describe_model(job: Job) -> list[str]:
    width = max(len(layer.name) for layer in job.model.layers) + 2
    lines = [f"{'Layer':<{width}}{'Output':<16}{'Weights':>12}"]
    for layer in job.model.layers:
        shape = str(layer.output.shape[1:])
        lines.append(f"{layer.name:<{width}}{shape:<16}{layer.count_params():>12,}")
    return [*lines, f"{'Total':<{width + 16}}{job.model.count_params():>12,}"]


def _describe_phases(job: Job) -> list[str]:
    return [f"Loss: {job.task.loss_component.entry.name}."] + [
        f"Phase {number}: {phase.optimizer.entry.name}, {phase.settings.epochs:,} epochs, "
        f"batch size {phase.settings.batch_size}{''.join(f', {c}' for c in phase.callbacks)}."
        for number, phase in enumerate(job.recipe.phases, 1)
    ]
