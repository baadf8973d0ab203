"""The time and memory of `diagnose`, its page included: python benchmarks/diagnose.py

The networks are 784-W-W-10 with dropout, on 10,000 rows. Start-up and the data are left out.
"""

import sys
import time

import harness


def measure(width: int) -> None:
    import dataclasses

    import keras
    import workloads

    import keras_bookopt as bookopt

    def hidden(parts: workloads.Parts) -> list[keras.Layer]:
        return [
            x for _ in range(2) for x in (keras.layers.Dense(width, "relu"), parts.dropout(0.5))
        ]

    workload = dataclasses.replace(workloads.WORKLOADS["wide"], hidden=hidden, rows=10_000)
    model, data = workload.model(workloads.BOOKOPT), workload.data()
    start_up, began = harness.peak_mb(), time.perf_counter()
    bookopt.diagnose(model, *data).page()
    seconds, mb = time.perf_counter() - began, harness.peak_mb() - start_up
    harness.report(weights=model.count_params(), seconds=seconds, mb=mb)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(int(sys.argv[2]))
    else:
        harness.print_header("Weights", "Seconds", "MB")
        for width in (680, 1650):
            run = harness.in_new_process(__file__, width)
            harness.print_row(f"{run['weights']:,}", f"{run['seconds']:.1f}", f"{run['mb']:,.0f}")
