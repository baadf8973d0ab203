"""Steps of `keras_bookopt.fit` beside stock `fit`: python benchmarks/steps.py [WORKLOAD ...]

Each side uses its own Adam, batch norm and dropout, default settings and no progress bar. The
first epoch, which compiles, is timed apart from the two that follow.
"""

import argparse
import functools
import time

import harness


def measure(name: str, contestant: str) -> None:
    import workloads

    import keras_bookopt as bookopt

    workload = workloads.WORKLOADS[name]
    x, y = workload.data()
    if contestant == "keras":
        fit = workload.model(workloads.KERAS).fit
    else:
        fit = functools.partial(bookopt.fit, workload.model(workloads.BOOKOPT))
    seconds = []
    for epochs in (1, 2):
        began = time.perf_counter()
        history = fit(x, y, batch_size=workload.batch_size, epochs=epochs, verbose=0)
        seconds.append(time.perf_counter() - began)
    harness.report(
        first_epoch=seconds[0],
        step_us=seconds[1] / (2 * -(-workload.rows // workload.batch_size)) * 1e6,
        loss=history.history["loss"][-1],
        data_mb=(x.nbytes + y.nbytes) / 1e6,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small", "medium", "wide", "conv"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    figures = {"step_us": ",.0f", "first_epoch": ".1f", "loss": ".3f", "peak_mb": ",.0f"}
    headings = ["Step, us", "First epoch, s", "Loss", "Peak memory, MB"]
    print("Pairs are stock / ours.\n")
    harness.print_header("Workload", "Speed-up", *headings, "Data, MB")
    for name in options.workloads:
        rounds = [
            [harness.in_new_process(__file__, name, side) for side in ("keras", "bookopt")]
            for _ in range(options.rounds)
        ]
        stock, ours = zip(*rounds, strict=True)
        pairs = harness.pairs([stock, ours], figures)
        speedup = harness.ratio(stock, ours, "step_us")
        harness.print_row(name, speedup, *pairs, f"{ours[0]['data_mb']:.0f}")


if __name__ == "__main__":
    main()
