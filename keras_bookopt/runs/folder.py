"""The files of a run folder."""

import contextlib
import csv
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import yaml

from ..errors import InputError
from .progress import format_metrics

FORMAT = 1

Row = dict[str, float]


@dataclass(frozen=True)
class Run:
    """A finished run: its folder and the contents of its `result.json`."""

    folder: Path
    result: dict[str, Any]

    @property
    def status(self) -> str:
        return self.result["status"]

    @property
    def message(self) -> str:
        return self.result["message"]

    @property
    def metrics(self) -> dict[str, float]:
        return self.result["metrics"]

    @property
    def model(self) -> keras.Model:
        """The saved model, loaded anew."""
        return keras.saving.load_model(self.folder / "model.keras")

    def summary(self) -> str:
        """How the run ended, and the saved model's metrics on each split."""
        lines = [self.message]
        for split in ("train", "val", "test"):
            metrics = {n: x for n, x in self.metrics.items() if n.startswith(f"{split}_")}
            lines += [f"  {format_metrics(metrics)}"] if metrics else []
        return "\n".join([*lines, f"The model, curves and results are in {self.folder}"])


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` only once the file is whole."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def claim(folder: Path, recipe: dict[str, Any], data_sha256: str) -> Run | None:
    """Starts a run in `folder`, or returns the same run if it has finished there."""
    text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
    stored, result = folder / "recipe.yaml", folder / "result.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (stored.exists() and stored.read_text("utf-8") == text):
            raise InputError(f"{folder} holds other files or another run. Choose another --out.")
        if result.exists():
            run = Run(folder, json.loads(result.read_text("utf-8")))
            if run.result["data_sha256"] != data_sha256:
                raise InputError(f"{folder} holds a run on other data. Choose another --out.")
            return run
        stored.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}.") from None
    return None


def write_history(folder: Path, history: list[Row]) -> None:
    columns = list(dict.fromkeys(name for row in history for name in row)) or ["epoch"]
    with replacing(folder / "history.csv") as draft, draft.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(history)


def write_result(folder: Path, result: dict[str, Any]) -> Run:
    """JSON has no NaN, so a metric that is not finite is null."""
    metrics = {name: x if math.isfinite(x) else None for name, x in result["metrics"].items()}
    result = {"format": FORMAT, **result, "metrics": metrics}
    with replacing(folder / "result.json") as draft:
        draft.write_text(json.dumps(result, indent=2) + "\n", "utf-8")
    return Run(folder, result)
