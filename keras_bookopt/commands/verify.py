"""`bookopt verify`: trains a run again and compares."""

import csv
import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras

from ..support.errors import InputError
from ..support.words import printable
from . import environment, folder, identity, loaded_run
from .folder import Run
from .train import train


@dataclass(frozen=True)
class Verdict:
    """What `verify` found.

    Args:
        identical: Whether training again gave the saved weights and history.
        weights_sha256: The hash of the weights that the run recorded.
        differences: Everything that was not the same, versions and hardware included.
    """

    identical: bool
    weights_sha256: str
    differences: list[str]

    def summary(self) -> str:
        headline = (
            f"Confirmed: training again gives the same weights, {self.weights_sha256}."
            if self.identical
            else "Not confirmed."
        )
        return printable("\n".join([headline, *(f"  {text}" for text in self.differences)]))


def verify(
    run: str | Path | Run, overrides: Sequence[str] = (), *, allow_code: bool = False
) -> Verdict:
    """Trains a finished run's recipe again, with its thread count, in a temporary folder.

    Args:
        run: A run's folder, or what `train` returned.
        overrides: For data that have moved, as in "data.arrays=new/place.npz".
        allow_code: Whether the recipe may run the Python files that it names.

    Example:
        >>> run = bookopt.train("digits", "run", ["train.epochs=1", "model=[]"], verbose=False)
        >>> bookopt.verify(run).identical
        True
    """
    run = folder.finished(run)
    result = run.result
    overrides = [*identity.overrides_to_repeat(run, allow_code), *overrides, "tensorboard=false"]
    if keras.config.backend() == "tensorflow":
        overrides.append(f"threads={result['threads']}")
    with tempfile.TemporaryDirectory() as scratch:
        again = train(
            run.folder / "recipe.yaml", scratch, overrides, allow_code=allow_code, verbose=False
        )
        history_faults = _compare_histories(
            run.folder / "history.csv", again.folder / "history.csv"
        )
    recorded = result["weights_sha256"]
    faults = []
    # Code that computes something else shows in the weights, which are compared below.
    if set(identity.changed_hashes(result, again.result)) - {"behaviour_sha256"}:
        faults.append("data: they, or the recipe's Python files, have changed")
    if not _has_recorded_weights(run, allow_code):
        faults.append("model.keras: it does not hold the weights that result.json records")
    if again.result["weights_sha256"] != recorded:
        faults.append(f"weights: {recorded} then, and {again.result['weights_sha256']} now")
    faults += history_faults
    return Verdict(not faults, recorded, faults + environment.differences(result))


def _has_recorded_weights(run: Run, allow_code: bool) -> bool:
    try:
        return loaded_run.has_recorded_weights(run, allow_code)
    except InputError:
        return False


def _compare_histories(old_path: Path, new_path: Path) -> list[str]:
    """Returns a line about the first epoch that differs, if there is one."""
    if not old_path.exists():
        return ["history: history.csv is missing"]
    old_rows, new_rows = (
        csv.DictReader(path.read_text("utf-8", "replace").splitlines())
        for path in (old_path, new_path)
    )
    # The old file may be longer than its result, after an extension that was interrupted.
    pairs = zip(itertools.chain(old_rows, itertools.repeat({})), new_rows, strict=False)
    for epoch, (old, new) in enumerate(pairs, 1):
        for name in old | new:
            if old.get(name) != new.get(name):
                return [
                    f"history: epoch {epoch} is the first to differ, with {name} {old.get(name)} "
                    f"then and {new.get(name)} now"
                ]
    return []
