"""The time and memory of `diagnose`, its page included: python benchmarks/diagnose.py

The networks are 784-W-W-10 with dropout, on 10,000 rows. Start-up and the data are left out.
"""

import sys
import time

import harness


def measure(width: int) -> None:
    import on_keras
    from workloads import HALF, RELU, Workload, dense

    import keras_bookopt as bookopt

    workload = Workload((784,), dense(width, width, then=(RELU, HALF)), 10, 100, 100)
    model, data = on_keras.model_of(workload, on_keras.BOOKOPT), workload.data()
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
