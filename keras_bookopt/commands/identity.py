"""Decides whether two runs are the same run, for resuming, verifying, naming and sweeping.

They are if their recipes agree in all that affects the weights, their data are equal, and their
Python code computes the same. The checkpoints of each phase then make a check of their own.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..recipe import catalogue
from ..recipe.loading import Recipe
from ..support.errors import InputError
from . import environment, folder, ownership
from .folder import Run
from .job import Job

# These keys say how a run is carried out, and may change when it resumes.
_EXECUTION_KEYS = ("checkpoint_every", "distribute", "tensorboard")

# Data files may move, since they are known by their hash. The threads that were in fact used are
# compared in place of the recipe's.
_FILE_KEYS = ("data.table", "data.arrays", "data.idx")
# These say how to read a table. If they change what is read, the hash shows it.
_READING_KEYS = ("data.encoding", "data.decimal", "data.latest_year", "data.numbers", "data.dates")
_UNCOMPARED_KEYS = (*_EXECUTION_KEYS, "threads", *_FILE_KEYS, *_READING_KEYS)

_EPOCHS_KEY = re.compile(r"train\.(\d+\.)?epochs")


class RunIdentity:
    """The hashes of a job's data and code. Make it before the job's model has trained.

    Attributes:
        hashes: As `run.json` and `result.json` hold them. `stream_checksum` is there only for a
            stream, and `behaviour_sha256` only for a model or residuals from Python code.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        hashes = {
            "data_sha256": job.data_sha256(),
            "stream_checksum": job.stream_checksum(),
            "behaviour_sha256": job.behaviour_sha256(),
        }
        self.hashes = {name: value for name, value in hashes.items() if value is not None}

    def arm_name(self) -> str:
        """Returns the name under which a sweep stores the result of the job's present recipe."""
        described = json.dumps([self._job.written(), *self.hashes.values(), *self._report])
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    @functools.cached_property
    def _report(self) -> list[dict[str, float]]:
        """A run evaluates its `report` anew in each call, but a sweep keeps no weights for that."""
        return self._job.untrained_report()

    def has_other_data_or_code(self, record: dict[str, Any]) -> bool:
        """Compares with the contents of a `run.json` or a `result.json`."""
        changed = changed_hashes(record, self.hashes)
        if changed != ["behaviour_sha256"]:
            return bool(changed)
        # This hash is exact to the bit, so it proves nothing on other devices or versions, or for
        # code that draws unseeded random numbers. The checkpoints, which allow for all of these,
        # then decide alone.
        is_distributed = self._job.strategy is not None or "distribute" in record.get("recipe", {})
        return (
            not (is_distributed or environment.differences(record))
            and self._job.behaviour_sha256() == self.hashes["behaviour_sha256"]
        )

    def refuse_another_run(self, out: Path, record: dict[str, Any], finished: int) -> None:
        """Raises InputError unless the job repeats, resumes or extends the run in the folder.

        Args:
            record: The contents of the folder's `run.json`.
            finished: How many epochs of the last phase the folder has a result for.
        """
        recipe = json.loads(json.dumps(self._job.written()))
        epochs_key, epochs = (
            f"train.{len(recipe['train']) - 1}.epochs",
            recipe["train"][-1]["epochs"],
        )
        changes = [c for c in _differences(record["recipe"], recipe, "") if c[0] != epochs_key]
        if epochs < finished:
            changes.append((epochs_key, finished, epochs))
        if recipe.get("threads", record["threads"]) != record["threads"]:
            changes.append(("threads", record["threads"], recipe["threads"]))
        if changes:
            key, old, new = changes[0]
            raise InputError(
                f"{out} holds a run in which `{key}` is {old!r:.60}, not {new!r:.60}. Only the "
                "last phase's epochs may change, upwards. For a new run, choose another --out."
            )
        if self.has_other_data_or_code(record):
            raise InputError(
                f"{out} holds a run on other data or code: there is a change in the data, in a "
                "Python file, or in what that file imports or reads. Undo it, or choose another "
                "--out."
            )


def overrides_to_repeat(run: Run, allow_code: bool) -> list[str]:
    """Returns the overrides with which a run's `recipe.yaml`, edited or not, describes that run.

    Raises:
        InputError: If the file has been edited into the recipe of another run.
    """
    path, record_path = run.folder / "recipe.yaml", run.folder / "run.json"
    recipe, record = Recipe(path, (), allow_code), folder.read_json(record_path, folder.RUN_KEYS)
    epochs_key = f"train.{len(recipe.phases) - 1}.epochs"
    if record and not ownership.is_unchanged(path, record_path):
        written = json.loads(json.dumps(recipe.written(recipe.loss)))
        for key, old, new in _differences(record["recipe"], written, ""):
            # The record names the loss even where the recipe leaves it to the task.
            if key != epochs_key and (key, new) != ("loss", None):
                raise InputError(
                    f"{path} has been edited: `{key}` is {new!r:.60}, but the run had {old!r:.60}. "
                    "Undo that, or move the file and run the same `bookopt train` again, which "
                    "will write it anew."
                )
    return [f"{epochs_key}={run.result['epochs']}"]


def changed_hashes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Returns the names of the hashes that both records have, with different values."""
    names = ("data_sha256", "stream_checksum", "behaviour_sha256")
    return [name for name in names if name in old and name in new and old[name] != new[name]]


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields each dotted key at which two recipes differ, with both values."""
    if key in _UNCOMPARED_KEYS:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        owner = key.rpartition(".")[2]
        for name in old | new:
            # An upgrade may give a class a new argument, which the run has never heard of.
            if name not in old and catalogue.is_default(owner, name, new[name]):
                continue
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif _without_folder(old) != _without_folder(new):
        yield key, old, new


def _without_folder(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def default_folder(recipe_name: str, overrides: Sequence[str]) -> Path:
    """Names a run for its recipe and for the overrides that make it another run."""
    words = [recipe_name]
    for override in overrides:
        key = override.partition("=")[0]
        if key.partition(".")[0] not in _EXECUTION_KEYS and not _EPOCHS_KEY.fullmatch(key):
            words.append(override)
    return Path("runs") / re.sub(r"[^\w.=,-]+", "_", ",".join(words))[:120]


def starting_point(recipe: Recipe) -> tuple[str, int]:
    """Returns what decides the data and the initial weights: the seed, and all else but `train`."""
    return json.dumps(
        recipe.written(recipe.loss) | {"train": None, "seed": None}
    ), recipe.settings.seed
