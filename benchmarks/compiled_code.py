"""Memory and memory maps over many compilations: python benchmarks/compiled_code.py [JOB ...]

The jobs are `same` (1,000 calls of `minimize` on one function), `different` (300 on different
ones) and `sweep` (300 widths of a network). It needs Linux.
"""

import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness

COUNTS = {"same": 1000, "different": 300, "sweep": 300}


def minimizations(count: int, vary: bool) -> Iterator[None]:
    import keras

    import keras_bookopt as bookopt

    w = keras.Variable([1.0, 1.0], dtype="float64")
    for call in range(count):
        goal = 3.0 + (call if vary else 0)
        w.assign([1.0, 1.0])
        bookopt.minimize(lambda goal=goal: keras.ops.sum((w - goal) ** 2), [w])
        assert abs(w.numpy() - goal).max() < 1e-9
        yield


def sample(samples: list[tuple[float, int]]) -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    samples.append((pages * resource.getpagesize() / 1e6, maps))


def sweep(count: int, samples: list[tuple[float, int]]) -> None:
    import keras_bookopt as bookopt

    class SampleEachArm:
        def write(self, text: str) -> None:
            if text.startswith("["):
                sample(samples)

        def flush(self) -> None:
            pass

    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "widths.yaml")
        recipe.write_text(
            "task: classification\ndata: {dataset: iris}\nmodel: [dense: 4, relu]\n"
            f"train: {{epochs: 1}}\nsweep: {{model.0.dense: {list(range(4, 4 + count))}}}"
        )
        sys.stdout = SampleEachArm()
        try:
            bookopt.sweep(recipe, Path(folder, "sweep"))
        finally:
            sys.stdout = sys.__stdout__


def measure(job: str) -> None:
    samples: list[tuple[float, int]] = []
    if job == "sweep":
        sweep(COUNTS[job], samples)
    else:
        for _ in minimizations(COUNTS[job], vary=job == "different"):
            sample(samples)
    harness.report(samples=samples)


def main() -> None:
    if sys.argv[1:2] == ["--measure"]:
        return measure(sys.argv[2])
    harness.print_header("Job", "After the first", "A third", "Two thirds", "The last", "Highest")
    for job in sys.argv[1:] or COUNTS:
        samples = harness.in_new_process(__file__, job)["samples"]
        count = len(samples)
        shown = [samples[i] for i in (0, count // 3, 2 * count // 3, -1)]
        shown.append([max(column) for column in zip(*samples, strict=True)])
        cells = (f"{megabytes:,.0f} MB, {maps:,} maps" for megabytes, maps in shown)
        harness.print_row(f"{job}: {count:,}", *cells)


if __name__ == "__main__":
    main()
