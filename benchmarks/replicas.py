"""Steps on two CPU replicas, beside stock `fit`: python benchmarks/replicas.py [WORKLOAD ...]

Both sides run under one `MirroredStrategy`, and Keras's batch norm is synchronised.
"""

import argparse
import dataclasses
import functools
import time

import harness


def measure(name: str, contestant: str) -> None:
    import keras
    import workloads

    import keras_bookopt as bookopt

    strategy = bookopt.backend.compiler().strategies.mirrored(2)
    workload = workloads.WORKLOADS[name]
    x, y = (array[: 80 * workload.batch_size] for array in workload.data())
    synchronised = functools.partial(keras.layers.BatchNormalization, synchronized=True)
    stock = dataclasses.replace(workloads.KERAS, batch_norm=synchronised)
    with strategy.scope():
        model = workload.model(stock if contestant == "keras" else workloads.BOOKOPT)
    fit = model.fit if contestant == "keras" else functools.partial(bookopt.fit, model)
    if contestant == "graph":
        fit = functools.partial(fit, jit_compile=False)
    seconds = []
    for epochs in (1, 2):
        began = time.perf_counter()
        history = fit(x, y, batch_size=workload.batch_size, epochs=epochs, verbose=0)
        seconds.append(time.perf_counter() - began)
    loss = history.history["loss"][-1]
    harness.report(first_epoch=seconds[0], step_us=seconds[1] / 160 * 1e6, loss=loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["medium", "wide"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    harness.print_header("Workload", "Speed-up", "Step, us", "First epoch, s", "Loss")
    for name in options.workloads:
        stock, ours = harness.in_turns(__file__, name, ("keras", "bookopt"), options.rounds)
        pairs = harness.pairs(
            [stock, ours], {"step_us": ",.0f", "first_epoch": ".1f", "loss": ".3f"}
        )
        harness.print_row(name, harness.ratio(stock, ours, "step_us"), *pairs)


if __name__ == "__main__":
    main()
