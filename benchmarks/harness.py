"""Runs each measurement in a process of its own."""

import json
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


def in_new_process(script: str, *arguments: object, **environment: str) -> dict[str, Any]:
    """Calls `script --measure ARGUMENTS`, which ends by calling `report`."""
    command = [sys.executable, script, "--measure", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def in_turns(script: str, job: str, sides: Sequence[str], rounds: int) -> list[Sequence[Any]]:
    """Each side's runs."""
    turns = [[in_new_process(script, job, side) for side in sides] for _ in range(rounds)]
    return list(zip(*turns, strict=True))


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def report(**figures: Any) -> None:
    print(json.dumps(figures | {"peak_mb": peak_mb()}))


def median(runs: Sequence[dict[str, Any]], name: str) -> float:
    return statistics.median(run[name] for run in runs)


def pairs(sides: Sequence[Sequence[dict[str, Any]]], forms: dict[str, str]) -> list[str]:
    """For each figure, every side's median."""
    return [" / ".join(f"{median(s, name):{form}}" for s in sides) for name, form in forms.items()]


def ratio(slower: Sequence[dict[str, Any]], faster: Sequence[dict[str, Any]], name: str) -> str:
    """The median ratio of the rounds, with the lowest and the highest."""
    ratios = [a[name] / b[name] for a, b in zip(slower, faster, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
