"""Cost of checkpoints over a run and one ten times as long: python benchmarks/checkpoints.py"""

import statistics
import sys
import tempfile
import time

import harness


def measure(epochs: int) -> None:
    import dataclasses

    import on_keras
    from workloads import WORKLOADS

    import keras_bookopt as bookopt
    from keras_bookopt.training.checkpoints.checkpointer import Checkpointer

    costs, save = [], Checkpointer.save

    def timed(self: Checkpointer, position: object) -> None:
        began = time.perf_counter()
        save(self, position)
        costs.append(time.perf_counter() - began)

    Checkpointer.save = timed
    workload = dataclasses.replace(WORKLOADS["medium"], steps=469)
    model, data = on_keras.model_of(workload, on_keras.BOOKOPT), workload.data()
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        bookopt.fit(model, *data, workload.batch_size, epochs, verbose=0, checkpoint_dir=folder)
        seconds = time.perf_counter() - began
    harness.report(
        seconds=seconds, count=len(costs), each=statistics.median(costs), share=sum(costs) / seconds
    )


def main() -> None:
    if sys.argv[1:2] == ["--measure"]:
        return measure(int(sys.argv[2]))
    harness.print_header("Epochs", "Seconds", "Checkpoints", "Each, ms", "Share", "Peak memory, MB")
    for epochs in (15, 150):
        run = harness.in_new_process(__file__, epochs)
        harness.print_row(
            epochs,
            f"{run['seconds']:.0f}",
            run["count"],
            f"{run['each'] * 1e3:.0f}",
            f"{run['share']:.2%}",
            f"{run['peak_mb']:,.0f}",
        )


if __name__ == "__main__":
    main()
