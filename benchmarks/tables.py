"""Reading and predicting a large CSV file: python benchmarks/tables.py [ROWS ...]

The table has 50 columns: an id, 40 of numbers with a few blanks, 6 of categories, a truth value,
a date and the target. "Ready" is all that `bookopt train` does before its first step. The peer is
Arrow's reader alone, which neither splits nor scales. Start-up is left out of time and memory.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import harness

RECIPE = """\
task: regression
data: {table: table.csv, target: target}
model: [dense: 64, relu, dense: 64, relu]
train: {epochs: 1, batch_size: 1024}
"""


def write(folder: Path, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    numbers = {f"n{i}": rng.normal(i, 3, rows).round(5) for i in range(40)}
    names = pa.array([f"kind {i}" for i in range(12)])
    columns = {
        "id": np.arange(rows),
        **{name: pa.array(x, mask=rng.random(rows) < 0.01) for name, x in numbers.items()},
        **{f"c{i}": names.take(rng.integers(12, size=rows)) for i in range(6)},
        "flag": rng.random(rows) < 0.5,
        "date": rng.integers(18000, 20000, rows).astype("datetime64[D]"),
        "target": numbers["n0"] * numbers["n1"],
    }
    pyarrow.csv.write_csv(pa.table(columns), folder / "table.csv")
    (folder / "recipe.yaml").write_text(RECIPE)


def measure(what: str, folder: Path) -> None:
    import keras_bookopt as bookopt
    from keras_bookopt.commands.preparing import prepared
    from keras_bookopt.recipe.loading import Recipe

    warnings.simplefilter("ignore")
    start_up, began = harness.peak_mb(), time.perf_counter()
    if what == "ready":
        with prepared(Recipe(folder / "recipe.yaml")) as job:
            job.data_sha256()
    elif what == "train":
        bookopt.train(folder / "recipe.yaml", folder / "run", verbose=False)
    elif what == "predict":
        bookopt.predict(folder / "run", folder / "table.csv", folder / "out.csv")
    else:
        import pyarrow.csv

        pyarrow.csv.read_csv(folder / "table.csv")
    harness.report(seconds=time.perf_counter() - began, mb=harness.peak_mb() - start_up)


def main() -> None:
    if sys.argv[1:2] == ["--measure"]:
        folder = Path(sys.argv[3])
        if sys.argv[2].isdecimal():
            write(folder, int(sys.argv[2]))
            return harness.report()
        return measure(sys.argv[2], folder)
    jobs = {"ready": "Ready", "train": "One epoch", "predict": "Predicted", "arrow": "Arrow alone"}
    harness.print_header("Rows", "As float32", *jobs.values())
    for rows in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as scratch:
            harness.in_new_process(__file__, rows, scratch)
            runs = [harness.in_new_process(__file__, job, scratch) for job in jobs]
        cells = (f"{run['seconds']:.1f} s, {run['mb']:,.0f} MB" for run in runs)
        harness.print_row(f"{rows:,}", f"{rows * 200 / 1e6:,.0f} MB", *cells)


if __name__ == "__main__":
    main()
