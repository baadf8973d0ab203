"""NIST's nonlinear regressions from both starts, with default arguments.

python benchmarks/certified.py [OPTIMIZER ...]
"""

import sys
import warnings
from pathlib import Path

import harness

import keras_bookopt as bookopt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import nist

DEFAULT = ["LevenbergMarquardt", "SSBroyden", "BFGS", "LBFGS", "Newton"]


def main() -> None:
    if not nist.FOLDER.is_dir():
        return print(f"Skipped: put NIST's .dat files in {nist.FOLDER}.")
    warnings.simplefilter("ignore")
    harness.print_header("Optimizer", "4 digits", "6 digits", "Most steps to solve", "Not solved")
    for name in sys.argv[1:] or DEFAULT:
        runs = {
            f"{problem} ({start + 1})": nist.solve(
                problem, start, getattr(bookopt.optimizers, name)()
            )
            for problem in nist.MODELS
            for start in (0, 1)
        }
        solved = {key: result for key, (digits, result) in runs.items() if digits >= 4}
        harness.print_row(
            name,
            len(solved),
            sum(digits >= 6 for digits, _ in runs.values()),
            f"{max(result.steps for result in solved.values()):,}",
            ", ".join(key for key in runs if key not in solved),
        )


if __name__ == "__main__":
    main()
