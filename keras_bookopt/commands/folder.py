"""The files of a run folder, and who may write to it."""

import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import yaml

from ..support import files
from ..support.errors import InputError
from . import baselines, environment
from .progress import format_metrics

FORMAT = 1

# These do not change the weights; data and code that have moved are known by their hash.
_FREE_KEYS = {"checkpoint_every", "distribute", "tensorboard", "threads", "table", "arrays", "idx"}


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
        groups: dict[str, dict[str, float]] = {}
        for name, value in self.metrics.items():
            groups.setdefault(name.partition("_")[0], {})[name] = value
        lines += [f"  {format_metrics(metrics)}" for metrics in groups.values()]
        lines += [f"To look for the cause: bookopt diagnose {self.folder}"] * (
            self.status == "diverged"
        )
        lines += baselines.comparison(self.metrics, self.result.get("baselines", {}))
        return "\n".join([*lines, f"The model, curves and results are in {self.folder}"])


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        newer = content["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or not one of ours. Choose another folder.") from None
    if newer:
        raise InputError(f"{path} was written by a newer keras_bookopt. Upgrade to read it.")
    return content


def finished(run: "str | Path | Run") -> Run:
    folder = run.folder if isinstance(run, Run) else Path(run)
    result = read_json(folder / "result.json")
    if result is None:
        raise InputError(f"{folder} is not a finished run: it has no result.json.")
    return Run(folder, result)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = {"format": FORMAT, **content}
    with files.replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    return content


def refuse_foreign(folder: Path) -> None:
    names = [
        path.name for path in folder.glob("*") if not path.name.startswith((".lock", ".draft"))
    ]
    if names and "run.json" not in names:
        raise InputError(f"{folder} holds files that are not a run's. Choose another --out.")


def has_progress(folder: Path) -> bool:
    return (folder / "result.json").exists() or any(folder.glob("checkpoints/*/state-*.npz"))


def _changes(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if name not in _FREE_KEYS:
                yield from _changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif _without_folder(old) != _without_folder(new):
        yield key, old, new


def _without_folder(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def claim(folder: Path, recipe: dict[str, Any], data_sha256: str) -> Run | None:
    """Starts, resumes or extends the run in a locked folder, or returns it if it has finished."""
    record = read_json(folder / "run.json")
    if not (record and has_progress(folder)):
        write_json(
            folder / "run.json",
            {"data_sha256": data_sha256, **environment.describe(), "recipe": recipe},
        )
        write_recipe(folder / "recipe.yaml", recipe)
        return None
    result = read_json(folder / "result.json")
    _refuse_another_run(folder, record, recipe, data_sha256, result["epochs"] if result else 0)
    wanted = ["model.keras", "inputs.json", "history.csv", "curves.png"]
    wanted += ["tensorboard"] * recipe["tensorboard"]
    if (
        result
        and result["epochs"] == recipe["train"][-1]["epochs"]
        and all((folder / n).exists() for n in wanted)
    ):
        return Run(folder, result)
    for difference in environment.differences(record):
        warnings.warn(f"The run may not repeat bit for bit, since {difference}.", stacklevel=2)
    return None


def write_recipe(path: Path, recipe: dict[str, Any]) -> None:
    with files.replacing(path) as draft:
        draft.write_text(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True), "utf-8")


def _refuse_another_run(
    folder: Path, record: dict[str, Any], recipe: dict[str, Any], data_sha256: str, finished: int
) -> None:
    last_epochs = f"train.{len(recipe['train']) - 1}.epochs"
    found = _changes(record["recipe"], json.loads(json.dumps(recipe)), "")
    changes = [change for change in found if change[0] != last_epochs]
    if recipe["train"][-1]["epochs"] < finished:
        changes.append((last_epochs, finished, recipe["train"][-1]["epochs"]))
    if recipe.get("threads", record["threads"]) != record["threads"]:
        changes.append(("threads", record["threads"], recipe["threads"]))
    for key, old, new in changes:
        raise InputError(
            f"{folder} holds a run in which `{key}` is {old!r:.60}, not {new!r:.60}. Only the "
            "last phase's epochs may change, upwards. For a new run, choose another --out."
        )
    if record["data_sha256"] != data_sha256:
        raise InputError(f"{folder} holds a run on other data or code. Choose another --out.")


def finite(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so a metric that is not finite is null."""
    return {name: x if math.isfinite(x) else None for name, x in metrics.items()}


def write_result(folder: Path, result: dict[str, Any]) -> Run:
    content = result | {"metrics": finite(result["metrics"])}
    return Run(folder, write_json(folder / "result.json", content))
