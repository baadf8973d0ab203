"""`bookopt check`: everything up to the first step."""

from collections.abc import Sequence
from pathlib import Path

from ..layers.standardize import Fitted
from ..recipe.loading import Recipe
from ..support.words import count_of, printable
from .job import Job
from .preparing import prepared


def check(recipe: str | Path, overrides: Sequence[str] = (), *, allow_code: bool = False) -> str:
    """Reads the recipe and its data, builds the model, and describes them. Writes nothing.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Changes to the recipe, such as "train.epochs=5".
        allow_code: Whether the recipe may run the Python files that it names.

    Returns:
        The description, as text to print.

    Raises:
        InputError: With the file and line of the first fault.

    Example:
        >>> "Phase 1" in bookopt.check("digits", ["train.epochs=5"])
        True
    """
    with prepared(Recipe(recipe, overrides, allow_code)) as job:
        parts = [job.details(), job.describe(), _describe_model(job), _describe_phases(job)]
        return printable("\n\n".join("\n".join(lines) for lines in parts if lines))


def _describe_model(job: Job) -> list[str]:
    width = max(len(layer.name) for layer in job.model.layers) + 2
    lines = [f"{'Layer':<{width}}{'Output':<16}{'Weights':>12}"]
    counts = {x: 0 if isinstance(x, Fitted) else x.count_params() for x in job.model.layers}
    for layer, count in counts.items():
        lines.append(f"{layer.name:<{width}}{layer.output.shape[1:]!s:<16}{count:>12,}")
    return [*lines, f"{'Total':<{width + 16}}{sum(counts.values()):>12,}"]


def _describe_phases(job: Job) -> list[str]:
    lines = []
    for number, phase in enumerate(job.recipe.phases, 1):
        epochs = count_of(phase.settings.epochs, "epoch")
        parts = [phase.optimizer.entry.name, epochs, f"batch size {phase.settings.batch_size}"]
        lines.append(f"Phase {number}: {', '.join([*parts, *phase.callbacks])}.")
    return lines
