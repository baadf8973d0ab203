"""The sweep's folder: a record for each finished arm, the comparison, and the winner's recipe."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import backend
from ...recipe import grid
from ...recipe.loading import Recipe
from ...support import files
from ...support.errors import InputError
from ...training import workers
from .. import environment, folder
from ..preparing import strategy_for, use_threads
from . import curves, ranking
from .arms import Trainer, setting_of
from .ranking import Entry, Record


@dataclass(frozen=True)
class Sweep:
    """`ranking` has each setting at its best rate, the best first, and `arms` every record."""

    folder: Path
    metric: str
    ranking: list[Entry]
    arms: list[Record]

    @property
    def best(self) -> Record | None:
        """The best seed of the best setting. None if every arm diverged."""
        return None if math.isnan(self.ranking[0].mean) else self.ranking[0].arms[0]

    def summary(self) -> str:
        end = f"Every arm diverged. Try lower rates, or `bookopt diagnose`. See {self.folder}"
        if self.best:
            end = (
                f"The curves and all {len(self.arms):,} arms are in {self.folder}\n"
                f"To train the winner: bookopt train {self.folder / 'best.yaml'}"
            )
        return "\n".join([*ranking.table(self.ranking, self.metric), end])


def sweep(
    recipe: str | Path,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    allow_code: bool = False,
    verbose: bool = True,
) -> Sweep:
    """Trains every combination of the values under the recipe's `sweep`, and compares them.

    The same call again, or one with a wider grid, trains only the arms that are missing.

    Args:
        out: The folder. By default it is under `sweeps/`, named for the recipe.
    """
    base = Recipe(recipe, overrides, allow_code)
    arms, out = grid.arms(base), Path("sweeps", base.path.stem) if out is None else Path(out)
    names = [path.name for path in out.glob("[!.]*")]
    if names and "sweep.json" not in names:
        raise InputError(f"{out} holds files that are not a sweep's. Choose another --out.")
    with base.locating_errors():
        use_threads(base.settings.threads)
        strategy = strategy_for(base.settings.distribute)
    verbose = verbose and backend.devices.is_chief(strategy)
    with workers.locked_folder(strategy, out) as own:
        folder.write_json(own / "sweep.json", environment.describe())
        (own / "arms").mkdir(exist_ok=True)
        trainer, records = Trainer(strategy), {}
        for position in sorted(range(len(arms)), key=lambda i: setting_of(arms[i].recipe)):
            record = records[position] = _record(trainer, arms[position], own / "arms")
            if verbose:
                print(f"[{len(records)}/{len(arms)}] {_progress(record)}", flush=True)
        done = [records[position] for position in range(len(arms))]
        metric = ranking.metric_of(done)
        result = Sweep(out, metric, ranking.entries(done, metric), done)
        _write(result, own)
    return result


def _record(trainer: Trainer, arm: grid.Arm, home: Path) -> Record:
    written, data_sha256 = trainer.open(arm.recipe)
    name = hashlib.sha256(json.dumps([written, data_sha256]).encode()).hexdigest()[:16]
    path = home / f"{name}.json"
    record = folder.read_json(path) or folder.write_json(
        path, {"recipe": written, **trainer.train()}
    )
    place = {"choices": arm.choices, "learning_rate": arm.rate, "seed": arm.recipe.settings.seed}
    return record | place | {"name": name}


def _progress(record: Record) -> str:
    words = [*record["choices"].values(), f"seed {record['seed']}"]
    words[-1:-1] = [f"rate {record['learning_rate']:g}"] if record["learning_rate"] else []
    metrics = "  ".join(f"{k} {x:.4g}" for k, x in record["metrics"].items() if x is not None)
    return f"{', '.join(words)}: {metrics or record['status']}"


def _write(result: Sweep, home: Path) -> None:
    from ...data.tables import writing

    rows: list[dict[str, Any]] = [
        arm["choices"]
        | {key: arm[key] for key in ("learning_rate", "seed", "status")}
        | arm["metrics"]
        | {"seconds": arm["epochs"][-1]["seconds"] if arm["epochs"] else None, "arm": arm["name"]}
        for arm in result.arms
    ]
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    table = writing.table_of([(name, [row.get(name) for row in rows]) for name in names])
    writing.write(table, home / "results.csv")
    with files.replacing(home / "curves.png") as draft:
        curves.draw(result.ranking, result.metric, draft)
    if result.best:
        threads = (
            {"threads": backend.devices.threads()}
            if "tensorflow" in backend.devices.versions()
            else {}
        )
        folder.write_recipe(home / "best.yaml", result.best["recipe"] | threads)
    else:
        (home / "best.yaml").unlink(missing_ok=True)
