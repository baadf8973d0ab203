"""Runs each measurement in a process of its own, and compares the results."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

ONE_DNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}

Run = dict[str, Any]
Sides = dict[str, dict[str, str]]


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def in_new_process(script: str, *arguments: object, **environment: str) -> Run:
    """Calls `script --measure ARGUMENTS`, which ends by calling `report`."""
    command = [sys.executable, script, "--measure", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "env": os.environ | environment}
    seconds, done = timed(subprocess.run, command, **options)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"process_seconds": seconds}


def in_turns(script: str, job: str, sides: Sides, rounds: int) -> dict[str, list[Run]]:
    """Each side's runs. A side has its own environment variables."""
    runs: dict[str, list[Run]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, environment in sides.items():
            runs[side].append(in_new_process(script, job, side, **environment))
    return runs


def by_case(script: str, sides: Sides, rounds: int) -> Iterator[tuple[str, dict[str, list[Run]]]]:
    """For a script that measures many `cases` in one process."""
    runs = in_turns(script, "all", sides, rounds)
    for case in next(iter(runs.values()))[0]["cases"]:
        yield case, {side: [run["cases"][case] for run in own] for side, own in runs.items()}


def step_times(train: Callable[[int], float], steps: int) -> Run:
    """Of three calls of two epochs, after one that compiles."""
    first, loss = timed(train, 1)
    seconds = [timed(train, 2)[0] / (2 * steps) for _ in range(3)]
    return {"seconds": seconds, "first_epoch": first, "loss": loss}


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def report(**figures: Any) -> None:
    print(json.dumps(figures | {"peak_mb": peak_mb()}))


def require_same_loss(runs: dict[str, list[Run]], slack: float = 0) -> None:
    """Within a quarter and `slack`, since each side draws its own weights, rows and masks."""
    losses = {side: own[0]["loss"] for side, own in runs.items()}
    if not max(losses.values()) <= 1.25 * min(losses.values()) + slack:
        raise SystemExit(f"The sides do not train alike: {losses}")


def seconds_of(runs: Sequence[Run]) -> list[float]:
    return [seconds for run in runs for seconds in run["seconds"]]


def duration(runs: Sequence[Run]) -> str:
    seconds = statistics.median(seconds_of(runs))
    unit, factor = next(u for u in (("s", 1), ("ms", 1e3), ("us", 1e6)) if seconds * u[1] >= 1)
    return f"{'over ' * bool(runs[0].get('unfinished'))}{seconds * factor:.3g} {unit}"


@dataclass
class Race:
    """`floor` is the time that the matrix products would take at the machine's peak."""

    title: str
    ours: list[Run]
    peers: dict[str, list[Run]]
    target: float
    floor: float | None = None

    @property
    def fastest(self) -> str:
        return min(self.peers, key=lambda peer: statistics.median(seconds_of(self.peers[peer])))

    def ratios(self) -> list[float]:
        """The ratio of the medians, and the lowest and highest ratio of any two timings."""
        ours, peer = seconds_of(self.ours), seconds_of(self.peers[self.fastest])
        return [
            statistics.median(peer) / statistics.median(ours),
            min(peer) / max(ours),
            max(peer) / min(ours),
        ]

    def row(self) -> list[str]:
        (ratio, low, high), peer = self.ratios(), self.peers[self.fastest]
        memory = " / ".join(
            f"{side[0]['peak_mb']:,.0f}" for side in (self.ours, peer) if "peak_mb" in side[0]
        )
        return [
            self.title,
            duration(self.ours),
            f"{self.fastest}: {duration(peer)}",
            f"{ratio:.2f}x" + f" ({low:.2f} to {high:.2f})" * (high > low),
            f"{self.target:g}x{'' if ratio >= self.target else ', missed'}",
            memory,
            f"{statistics.median(seconds_of(self.ours)) / self.floor:.1f}x" if self.floor else "",
        ]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
