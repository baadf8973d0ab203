"""Compares the arms on validation data: each setting at its best rate, over the seeds."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from ...support.words import printable

ArmRecord = dict[str, Any]
"""An arm's recipe, status, metrics and epochs, with its place in the grid."""


@dataclass(frozen=True)
class RankedSetting:
    """A combination of the grid's values other than the learning rate and the seed.

    Attributes:
        choices: A label for its value of each key.
        learning_rate: The one at which it did best. The other attributes are for that rate.
        diverged: How many seeds diverged.
        mean, deviation: Of the metric over the seeds that did not diverge.
        edge: "lowest" or "highest" if the rate is at that end of the grid.
        arms: A record for each seed, the best first.
    """

    choices: dict[str, str]
    learning_rate: float | None
    mean: float
    deviation: float
    diverged: int
    edge: str | None
    arms: list[ArmRecord]

    @property
    def label(self) -> str:
        named = (
            value if key.endswith(("optimizer", "model")) else f"{key.rpartition('.')[2]} {value}"
            for key, value in self.choices.items()
        )
        return ", ".join(named) or "as given"


def metric_of(records: list[ArmRecord]) -> str:
    """Returns the name of the metric to compare the arms on."""
    names = {name for r in records for part in (r["metrics"], *r["epochs"][:1]) for name in part}
    return next((n for n in ("val_accuracy", "val_rmse") if n in names), "loss")


def _value(record: ArmRecord, name: str) -> float:
    value = record["metrics"].get(name)
    return value if value is not None and math.isfinite(value) else math.nan


def _sort_key(records: list[ArmRecord], metric: str) -> tuple[float, ...]:
    """Failures count first, then the metric, and the validation loss breaks ties."""
    sound = [record for record in records if not math.isnan(_value(record, metric))]
    if not sound:
        return (1,)
    mean, loss = (statistics.fmean(_value(r, name) for r in sound) for name in (metric, "val_loss"))
    # Equal accuracies are common, and the rounding of their mean must not decide between them.
    error = round(-mean, 12) if metric.endswith("accuracy") else mean
    return 1 - len(sound) / len(records), error, loss


def rank_settings(records: list[ArmRecord], metric: str) -> list[RankedSetting]:
    """Groups the arms by setting, and returns the settings with the best first."""
    groups: dict[Any, dict[Any, list[ArmRecord]]] = {}
    for record in records:
        by_rate = groups.setdefault(tuple(record["choices"].items()), {})
        by_rate.setdefault(record["learning_rate"], []).append(record)
    found = []
    for choices, by_rate in groups.items():
        rates = sorted(by_rate)
        rate = min(rates, key=lambda rate: _sort_key(by_rate[rate], metric))
        arms = sorted(by_rate[rate], key=lambda record: _sort_key([record], metric))
        values = [value for arm in arms if not math.isnan(value := _value(arm, metric))]
        ends = {rates[0]: "lowest", rates[-1]: "highest"} if len(rates) > 1 else {}
        mean = statistics.fmean(values) if values else math.nan
        deviation = statistics.stdev(values) if len(values) > 1 else math.nan
        diverged = len(arms) - len(values)
        found.append(
            RankedSetting(dict(choices), rate, mean, deviation, diverged, ends.get(rate), arms)
        )
    return sorted(found, key=lambda setting: _sort_key(setting.arms, metric))


def table(ranked: list[RankedSetting], metric: str) -> list[str]:
    """Returns the ranking as aligned lines of text."""

    def number(value: float | None, form: str) -> str:
        return "-" if value is None or math.isnan(value) else f"{value:{form}}"

    rows = [("Setting", "Best rate", metric, "Deviation", "Seeds", "")]
    for setting in ranked:
        notes = []
        if setting.diverged:
            notes.append(f"{setting.diverged} diverged")
        if setting.edge:
            notes.append(f"the {setting.edge} rate tried: widen the grid")
        figures = (
            number(setting.learning_rate, "g"),
            number(setting.mean, ".4g"),
            number(setting.deviation, ".2g"),
        )
        rows.append((printable(setting.label), *figures, str(len(setting.arms)), "; ".join(notes)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
