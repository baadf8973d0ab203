"""Reads and writes the files of a run folder."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import yaml

from ..support import files
from ..support.errors import InputError
from ..support.words import printable
from . import baselines, environment
from .progress import format_metrics

FORMAT = 1

# The keys that each file must have, with their types.
RUN_KEYS = {"recipe": dict, "data_sha256": str, **environment.KEYS}
_RESULT_KEYS = {
    **dict.fromkeys(("status", "message", "dtype", "weights_sha256", "data_sha256"), str),
    **{"metrics": dict, "baselines": dict, "classes": list | None, "epochs": int, "phases": list},
    **environment.KEYS,
}


@dataclass(frozen=True)
class Run:
    """A finished run, as `train` returns it.

    Args:
        folder: The run folder.
        result: The contents of its `result.json`.
        was_already_finished: Whether the call that returned it trained nothing, because an
            earlier call had done all the work.

    Example:
        >>> run = bookopt.train("digits", "run", ["train.epochs=1"], verbose=False)
        >>> run.status, run.was_already_finished
        ('max_steps', False)
    """

    folder: Path
    result: dict[str, Any]
    was_already_finished: bool = False

    @property
    def status(self) -> str:
        """Why training ended, as in `History.status`."""
        return self.result["status"]

    @property
    def message(self) -> str:
        """The status as a sentence."""
        return self.result["message"]

    @property
    def metrics(self) -> dict[str, float]:
        """The saved model's metrics on each split. One that is not finite is None."""
        return self.result["metrics"]

    @property
    def model(self) -> keras.Model:
        """The saved model, loaded anew."""
        return keras.saving.load_model(model_path(self.folder))

    def summary(self) -> str:
        """Returns how the run ended, and the saved model's metrics on each split."""
        lines = [self.message]
        by_split: dict[str, dict[str, float]] = {}
        for name, value in self.metrics.items():
            if value is not None:
                by_split.setdefault(name.partition("_")[0], {})[name] = value
        lines += [f"  {format_metrics(metrics)}" for metrics in by_split.values()]
        if missing := [name for name, value in self.metrics.items() if value is None]:
            lines.append(
                f"The weights are finite, but they give no finite value for {', '.join(missing)}."
            )
        if self.status == "diverged":
            lines.append(f"To look for the cause: bookopt diagnose {self.folder}")
        else:
            lines += baselines.comparison(self.metrics, self.result["baselines"])
        if self.was_already_finished:
            lines.append(f"These are the results of an earlier call, which are in {self.folder}")
        else:
            lines.append(f"The model, curves and results are in {self.folder}")
        return printable("\n".join(lines))


def finished(run: str | Path | Run) -> Run:
    """Reads a finished run from its folder, or raises InputError."""
    folder = run.folder if isinstance(run, Run) else Path(run)
    result = read_result(folder)
    if result is None:
        raise InputError(f"{folder} is not a finished run: it has no result.json.")
    return Run(folder, result)


def read_result(folder: Path) -> dict[str, Any] | None:
    way_out = "Remove it and run the same `bookopt train` again, which will write it anew."
    return read_json(folder / "result.json", _RESULT_KEYS, way_out)


def read_json(
    path: Path, keys: Mapping[str, Any], way_out: str = "Choose another folder."
) -> dict[str, Any] | None:
    """Returns one of our JSON files, or None if it does not exist.

    Args:
        keys: The type of each key that the file must have.
        way_out: What to tell the user if the file can't be used.
    """
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or not one of ours. {way_out}") from None
    if is_newer:
        raise InputError(f"{path} was written by a newer keras_bookopt. Upgrade to read it.")
    for key, kind in keys.items():
        if key not in content or not isinstance(content[key], kind):
            raise InputError(
                f"{path} is damaged, or not one of ours: it has no valid `{key}`. {way_out}"
            )
    return content


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Writes the content with the number of its format, and returns what it wrote."""
    content = {"format": FORMAT, **content}
    with files.replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    return content


def recipe_text(recipe: dict[str, Any]) -> str:
    return yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)


def write_recipe(path: Path, recipe: dict[str, Any]) -> None:
    with files.replacing(path) as draft:
        draft.write_text(recipe_text(recipe), "utf-8")


def read_written_recipe(path: Path) -> dict[str, Any] | None:
    """Returns a recipe whose text is just as `write_recipe` gives it, and None for any other."""
    try:
        text = path.read_text("utf-8")
        recipe = yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return recipe if isinstance(recipe, dict) and text == recipe_text(recipe) else None


def refuse_foreign(folder: Path, record_name: str, keys: Mapping[str, Any]) -> None:
    """Raises InputError unless the folder is empty or has our own record, such as `run.json`."""
    if read_json(folder / record_name, keys) is None and any(folder.glob("[!.]*")):
        kind = Path(record_name).stem
        raise InputError(f"{folder} holds files that are not a {kind}'s. Choose another --out.")


def checkpoint_dir(folder: Path, phase_number: int) -> Path:
    return folder / "checkpoints" / f"phase-{phase_number}"


def has_checkpoint(folder: Path, phase_number: int) -> bool:
    return any(checkpoint_dir(folder, phase_number).glob("state-*.npz"))


def has_progress(folder: Path) -> bool:
    return (folder / "result.json").exists() or any(folder.glob("checkpoints/*/state-*.npz"))


def has_whole_model(folder: Path) -> bool:
    try:
        with zipfile.ZipFile(folder / "model.keras") as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return False


def model_path(folder: Path) -> Path:
    """Returns the path of a run's model, or raises InputError if the file is not whole."""
    path = folder / "model.keras"
    if not has_whole_model(folder):
        raise InputError(
            f"{path} is {'damaged' if path.exists() else 'missing'}. Run the same `bookopt train` "
            "again, which will write it anew from the last checkpoint."
        )
    return path


def json_metrics(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so a metric that is not finite becomes null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
