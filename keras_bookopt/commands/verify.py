"""`bookopt verify`: trains a run again and compares."""

import csv
import itertools
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras

from ..support.hashes import digest
from . import environment, folder
from .folder import Run
from .train import train


@dataclass(frozen=True)
class Verdict:
    """Whether training again gave the saved weights, and everything that was not the same."""

    identical: bool
    weights_sha256: str
    differences: list[str]

    def summary(self) -> str:
        headline = (
            f"Confirmed: training again gives the same weights, {self.weights_sha256}."
            if self.identical
            else "Not confirmed."
        )
        return "\n".join([headline, *(f"  {text}" for text in self.differences)])


def verify(
    run: str | Path | Run, overrides: Sequence[str] = (), *, allow_code: bool = False
) -> Verdict:
    """Trains a finished run's recipe again, with its thread count, in a temporary folder.

    Args:
        overrides: For data that have moved, as in "data.arrays=new/place.npz".
    """
    run = folder.finished(run)
    original, result = run.folder, run.result
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [*overrides, f"threads={result['threads']}", "tensorboard=false"]
        again = train(
            original / "recipe.yaml", scratch, overrides, allow_code=allow_code, verbose=False
        )
        departure = _first_departure(original, again.folder)
    recorded = result["weights_sha256"]
    faults = []
    if again.result["data_sha256"] != result["data_sha256"]:
        faults.append("data: they, or the recipe's Python files, have changed")
    if _saved_sha256(original) != recorded:
        faults.append("model.keras: it does not hold the weights that result.json records")
    if again.result["weights_sha256"] != recorded:
        faults.append(f"weights: {recorded} then, and {again.result['weights_sha256']} now")
    faults += departure
    return Verdict(not faults, recorded, faults + environment.differences(result))


def _saved_sha256(run: Path) -> str | None:
    try:
        return digest(keras.saving.load_model(run / "model.keras", compile=False).get_weights())
    except (OSError, ValueError, KeyError, zipfile.BadZipFile):
        return None


def _first_departure(*runs: Path) -> list[str]:
    if not (runs[0] / "history.csv").exists():
        return ["history: history.csv is missing"]
    tables = [csv.DictReader((r / "history.csv").read_text("utf-8").splitlines()) for r in runs]
    # An extension that was interrupted leaves more epochs in the first than its result covers.
    for epoch, (old, new) in enumerate(
        zip(itertools.chain(tables[0], itertools.repeat({})), tables[1], strict=False), 1
    ):
        for name in (name for name in old | new if old.get(name) != new.get(name)):
            return [
                f"history: epoch {epoch} is the first to depart, with {name} {old.get(name)} then "
                f"and {new.get(name)} now"
            ]
    return []
