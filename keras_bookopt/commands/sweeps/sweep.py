"""The sweep's folder: a record for each finished arm, the comparison, and the winner's recipe."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from ... import backend
from ...recipe import grid
from ...recipe.loading import Recipe
from ...support import files
from ...support.errors import InputError
from ...support.words import count_of, printable
from ...training import workers
from .. import environment, folder, ownership
from ..identity import starting_point
from ..preparing import strategy_for, use_threads
from ..progress import format_metrics, show
from . import curves, ranking
from .arms import ArmTrainer
from .ranking import ArmRecord, RankedSetting

_RECORD_KEYS = {"recipe": dict, "status": str, "metrics": dict, "epochs": list}
_TABLE_OF_ARMS = re.compile(rb'.*,"arm"\n(.*,"[0-9a-f]{16}"\n)+')


@dataclass(frozen=True)
class Sweep:
    """A finished sweep, as `sweep` returns it.

    Args:
        folder: The sweep's folder.
        metric: The name of the metric that the arms were compared on.
        ranking: Each setting at its best learning rate, the best first.
        arms: Every arm's record, in the order of the grid.
        arms_trained: How many of them this call trained. The others were stored already.

    Example:
        >>> grid = ["train.epochs=1", "model=[]", "sweep.learning_rate=[0.01]"]
        >>> result = bookopt.sweep("digits", "sweep", grid, verbose=False)
        >>> result.metric, result.arms_trained
        ('val_accuracy', 1)
    """

    folder: Path
    metric: str
    ranking: list[RankedSetting]
    arms: list[ArmRecord]
    arms_trained: int

    @property
    def best(self) -> ArmRecord | None:
        """The best seed of the best setting. None if every arm diverged."""
        return None if math.isnan(self.ranking[0].mean) else self.ranking[0].arms[0]

    def summary(self) -> str:
        """Returns the ranking as a table, and what to do next."""
        lines = ranking.table(self.ranking, self.metric)
        if not self.arms_trained:
            lines.append("Nothing was trained, because every arm had finished in an earlier call.")
        if self.best:
            lines.append(f"The results of {count_of(len(self.arms), 'arm')} are in {self.folder}")
            lines.append(f"To train the winner: bookopt train {self.folder / 'best.yaml'}")
        else:
            lines.append(
                "Every arm diverged. Try lower learning rates, or `bookopt diagnose`. "
                f"See {self.folder}"
            )
        return printable("\n".join(lines))


def sweep(
    recipe: str | Path,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    allow_code: bool = False,
    verbose: bool = True,
) -> Sweep:
    """Trains every combination of the values under the recipe's `sweep`, and compares them.

    A combination is called an arm. The same call again, or one with a wider grid, trains only the
    arms that are missing. Each arm that diverges gives a RuntimeWarning.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        out: The folder. By default it is under `sweeps/`, named for the recipe.
        overrides: Changes to the recipe, which may give the grid, such as "sweep.seed=[0, 1]".
        allow_code: Whether the recipe may run the Python files that it names.
        verbose: Whether to print a line for each arm.

    Raises:
        InputError: If the recipe, its data or the folder can't be used.
        WriteError: If the disk is full or read-only.

    Example:
        >>> grid = ["train.epochs=1", "model=[]", "sweep.learning_rate=[1e-6, 0.01]"]
        >>> bookopt.sweep("digits", "sweep", grid, verbose=False).best["learning_rate"]
        0.01
    """
    base = Recipe(recipe, overrides, allow_code)
    arms, out = grid.arms(base), Path("sweeps", base.path.stem) if out is None else Path(out)
    folder.refuse_foreign(out, "sweep.json", environment.KEYS)
    with base.locating_errors():
        use_threads(base.settings.threads)
        strategy = strategy_for(base.settings.distribute)
    verbose = verbose and backend.devices.is_chief(strategy)
    with (
        backend.devices.translate_worker_errors(strategy),
        workers.locked_folder(strategy, out) as own_folder,
    ):
        _refuse_edited_winner(own_folder)
        _refuse_edited_table(own_folder)
        hashes = {ownership.KEY: ownership.recorded(own_folder / "sweep.json")}
        folder.write_json(own_folder / "sweep.json", environment.describe() | hashes)
        records, trained = _complete_arms(arms, ArmTrainer(strategy), own_folder / "arms", verbose)
        metric = ranking.metric_of(records)
        result = Sweep(out, metric, ranking.rank_settings(records, metric), records, trained)
        _write_table(records, own_folder)
        curves.draw(result.ranking, metric, own_folder / "curves.png")
        _write_winner(result.best, own_folder)
    return result


def _complete_arms(
    arms: list[grid.Arm], trainer: ArmTrainer, arms_folder: Path, verbose: bool
) -> tuple[list[ArmRecord], int]:
    """Returns each arm's record, and how many had to be trained."""
    with files.reporting(arms_folder):
        arms_folder.mkdir(exist_ok=True)
    records: dict[int, ArmRecord] = {}
    trained = 0
    for position in sorted(range(len(arms)), key=lambda i: starting_point(arms[i].recipe)):
        arm = arms[position]
        written, name = trainer.open(arm.recipe)
        path = arms_folder / f"{name}.json"
        stored = _read_record(path)
        record = stored or folder.write_json(path, {"recipe": written, **trainer.train()})
        trained += 0 if stored else 1
        records[position] = record | {
            "choices": arm.choices,
            "learning_rate": arm.rate,
            "seed": arm.recipe.settings.seed,
            "name": name,
        }
        if verbose:
            note = " (from an earlier call)" if stored else ""
            show(f"[{len(records)}/{len(arms)}] {_progress_line(records[position])}{note}")
    return [records[position] for position in range(len(arms))], trained


def _read_record(path: Path) -> ArmRecord | None:
    return folder.read_json(path, _RECORD_KEYS, "Remove it, and that arm is trained again.")


def _progress_line(record: ArmRecord) -> str:
    words = list(record["choices"].values())
    if record["learning_rate"]:
        words.append(f"learning rate {record['learning_rate']:g}")
    words.append(f"seed {record['seed']}")
    metrics = {name: value for name, value in record["metrics"].items() if value is not None}
    return f"{', '.join(words)}: {format_metrics(metrics) or record['status']}"


def _write_table(records: list[ArmRecord], home: Path) -> None:
    from ...data.tables import writing

    # Once more, since a long sweep leaves time to edit the earlier table.
    _refuse_edited_table(home)
    rows: list[dict[str, Any]] = [
        arm["choices"]
        | {key: arm[key] for key in ("learning_rate", "seed", "status")}
        | arm["metrics"]
        | {"seconds": arm["epochs"][-1]["seconds"] if arm["epochs"] else None, "arm": arm["name"]}
        for arm in records
    ]
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    with ownership.replacing(home / "results.csv", home / "sweep.json") as draft:
        writing.write(writing.table_of([(n, [row.get(n) for row in rows]) for n in names]), draft)


def _refuse_edited_table(home: Path) -> None:
    """Raises InputError unless any `results.csv` is as a sweep wrote it, and may be replaced."""
    path = home / "results.csv"
    if not path.exists():
        return
    is_ours = ownership.is_unchanged(path, home / "sweep.json")
    if is_ours is None:
        is_ours = _TABLE_OF_ARMS.fullmatch(path.read_bytes()) is not None
    if not is_ours:
        raise ownership.edited_error(path)


def _write_winner(best: ArmRecord | None, home: Path) -> None:
    # Once more, since a long sweep leaves time to edit the earlier winner.
    _refuse_edited_winner(home)
    path = home / "best.yaml"
    if best is None:
        with files.reporting(path):
            path.unlink(missing_ok=True)
    elif keras.config.backend() == "tensorflow":
        folder.write_recipe(path, best["recipe"] | {"threads": backend.devices.threads()})
    else:
        folder.write_recipe(path, best["recipe"])


def _refuse_edited_winner(home: Path) -> None:
    """Raises InputError unless any `best.yaml` is just as a sweep wrote it, and may be replaced."""
    path = home / "best.yaml"
    if not path.exists():
        return
    if recipe := folder.read_written_recipe(path):
        for record in filter(None, map(_read_record, home.glob(f"arms/{'[0-9a-f]' * 16}.json"))):
            if record["recipe"] | {"threads": None} == recipe | {"threads": None}:
                return
    raise InputError(
        f"{path} is not the recipe of any arm there, so it may hold your changes. Move it or "
        "delete it, and run the same again."
    )
