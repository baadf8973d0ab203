"""Peak memory of the second-order optimizers: python benchmarks/memory.py

Each runs on a chain of quartic terms in float64, at a tiny size and a large one. The difference
leaves out what TensorFlow and its compiler take.
"""

import sys

import harness

CASES = [
    ("LBFGS", 2_500_000),
    ("LBFGS", 5_000_000),
    ("NewtonCG", 2_500_000),
    ("NewtonCG", 5_000_000),
]
DENSE_CASES = [("SSBroyden", 8000), ("Newton", 6000), ("LevenbergMarquardt", 6000)]


def measure(name: str, size: int) -> None:
    import keras
    import numpy as np

    import keras_bookopt as bookopt

    w = keras.Variable(np.linspace(-1, 0.5, size), dtype="float64")
    optimizer = getattr(bookopt.optimizers, name)()
    steps = 2 if (name, size) in DENSE_CASES else 15
    result = bookopt.least_squares(
        lambda: w**3 + keras.ops.roll(w, 1) / 4 + 2 * w - 1, [w], optimizer, steps
    )
    harness.report(loss=result.loss)


def main() -> None:
    if sys.argv[1:2] == ["--measure"]:
        return measure(sys.argv[2], int(sys.argv[3]))
    harness.print_header("Optimizer", "Weights", "MB above 200 weights", "Which is")
    for name, size in CASES + DENSE_CASES:
        tiny, large = (harness.in_new_process(__file__, name, n)["peak_mb"] for n in (200, size))
        vectors = (large - tiny) * 1e6 / (8 * size)
        dense = (name, size) in DENSE_CASES
        amount = f"{vectors / size:.2f} matrices" if dense else f"{vectors:.0f} vectors"
        harness.print_row(name, f"{size:,}", f"{large - tiny:,.0f}", amount)


if __name__ == "__main__":
    main()
