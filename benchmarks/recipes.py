"""Whole runs of a recipe, from process start to the run folder.

python benchmarks/recipes.py digits val_accuracy --seeds 5
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("metric")
    parser.add_argument("--seeds", type=int, default=1)
    options, extra = parser.parse_known_args()
    harness.print_header("Seed", options.metric, "Seconds")
    values = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as out:
            command = ["train", options.recipe, f"seed={seed}", *extra, "--out", out]
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "bookopt_cli", *command],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            seconds = time.perf_counter() - began
            values.append(
                json.loads(Path(out, "result.json").read_text())["metrics"][options.metric]
            )
        harness.print_row(seed, f"{values[-1]:.4g}", f"{seconds:.1f}")
    harness.print_row("mean", f"{statistics.mean(values):.4g}", "")


if __name__ == "__main__":
    main()
