"""Compares the arms on validation data: each setting at its best rate, over the seeds."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One setting at its best learning rate.

    Attributes:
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
    arms: list[Record]

    @property
    def label(self) -> str:
        named = (
            value if key.endswith(("optimizer", "model")) else f"{key.rpartition('.')[2]} {value}"
            for key, value in self.choices.items()
        )
        return ", ".join(named) or "as given"


def metric_of(records: list[Record]) -> str:
    names = {name for r in records for part in (r["metrics"], *r["epochs"][:1]) for name in part}
    return next((n for n in ("val_accuracy", "val_rmse") if n in names), "loss")


def _value(record: Record, name: str) -> float:
    value = record["metrics"].get(name)
    return value if value is not None and math.isfinite(value) else math.nan


def _badness(records: list[Record], metric: str) -> tuple[float, ...]:
    """Failures count first, then the metric, and the validation loss breaks ties."""
    sound = [record for record in records if not math.isnan(_value(record, metric))]
    if not sound:
        return (1,)
    means = [statistics.fmean(_value(r, name) for r in sound) for name in (metric, "val_loss")]
    sign = -1 if metric.endswith("accuracy") else 1
    return (
        1 - len(sound) / len(records),
        round(sign * means[0], 12) if sign < 0 else means[0],
        means[1],
    )


def entries(records: list[Record], metric: str) -> list[Entry]:
    """The best first."""
    groups: dict[Any, dict[Any, list[Record]]] = {}
    for record in records:
        by_rate = groups.setdefault(tuple(record["choices"].items()), {})
        by_rate.setdefault(record["learning_rate"], []).append(record)
    found = []
    for choices, by_rate in groups.items():
        rates = sorted(by_rate)
        rate = min(rates, key=lambda rate: _badness(by_rate[rate], metric))
        arms = sorted(by_rate[rate], key=lambda record: _badness([record], metric))
        values = [value for arm in arms if not math.isnan(value := _value(arm, metric))]
        ends = {rates[0]: "lowest", rates[-1]: "highest"} if len(rates) > 1 else {}
        mean = statistics.fmean(values) if values else math.nan
        deviation = statistics.stdev(values) if len(values) > 1 else math.nan
        diverged = len(arms) - len(values)
        found.append(Entry(dict(choices), rate, mean, deviation, diverged, ends.get(rate), arms))
    return sorted(found, key=lambda entry: _badness(entry.arms, metric))


def table(ranked: list[Entry], metric: str) -> list[str]:
    def number(value: float | None, form: str) -> str:
        return "-" if value is None or math.isnan(value) else f"{value:{form}}"

    rows = [("Setting", "Best rate", metric, "Deviation", "Seeds", "")]
    for entry in ranked:
        notes = [f"{entry.diverged} diverged"] * bool(entry.diverged)
        notes += [f"the {entry.edge} rate tried: widen the grid"] * bool(entry.edge)
        figures = (
            number(entry.learning_rate, "g"),
            number(entry.mean, ".4g"),
            number(entry.deviation, ".2g"),
        )
        rows.append((entry.label, *figures, str(len(entry.arms)), "; ".join(notes)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
