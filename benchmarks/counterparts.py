"""Our optimizers and layers inside stock `fit`, beside Keras's own. `run.py` runs this."""

import dataclasses
import sys

import harness
from harness import Race
from workloads import FLAT, HALF, NORM, RELU, WORKLOADS, Workload, conv, dense

PLAIN = Workload((784,), dense(256, 128), 10, 128, 100)
MILLION = Workload((8,), [("embedding", 1_000_000, 16), FLAT], 10, 256, 4)
OPTIMIZERS = {
    "SGD": ("SGD", {}),
    "Momentum": ("SGD", {"momentum": 0.9}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "AdaGrad": (
        "Adagrad",
        {"learning_rate": 0.01, "initial_accumulator_value": 0, "epsilon": 1e-14},
    ),
    "RMSProp": ("RMSprop", {"epsilon": 1e-6}),
    "Adam": ("Adam", {}),
    "Adamax": ("Adamax", {"learning_rate": 0.002}),
    "Nadam": ("Nadam", {"learning_rate": 0.002}),
}
CASES = {
    **{name: (PLAIN, name) for name in OPTIMIZERS},
    "Adam, small": (dataclasses.replace(WORKLOADS["small"], steps=400), "Adam"),
    **{f"{name}, a million rows": (MILLION, name) for name in ("Momentum", "RMSProp", "Adam")},
    **{
        f"{n}, a million rows": (dataclasses.replace(MILLION, steps=10), n)
        for n in ("SGD", "AdaGrad")
    },
    "BatchNorm": (dataclasses.replace(PLAIN, hidden=dense(256, 128, then=(NORM, RELU))), None),
    "BatchNorm, conv": (Workload((28, 28, 1), conv(16), 10, 64, 20), None),
    "Dropout": (dataclasses.replace(PLAIN, hidden=dense(256, 128, then=(RELU, HALF))), None),
}


def measure(side):
    import keras
    import on_keras

    import keras_bookopt as bookopt

    def parts(name):
        if name is None:
            layers = on_keras.BOOKOPT if side == "ours" else on_keras.KERAS
            return dataclasses.replace(layers, optimizer=keras.optimizers.SGD)
        stock, arguments = OPTIMIZERS[name]
        own, theirs = getattr(bookopt.optimizers, name), getattr(keras.optimizers, stock)
        return dataclasses.replace(
            on_keras.KERAS, optimizer=own if side == "ours" else lambda: theirs(**arguments)
        )

    for case, (workload, name) in CASES.items():
        train = on_keras.trainer_on_ready_batches(
            workload, on_keras.model_of(workload, parts(name))
        )
        yield case, harness.step_times(train, workload.steps)


def races(rounds):
    for case, runs in harness.by_case(__file__, {"ours": {}, "Keras": {}}, rounds):
        harness.require_same_loss(runs)
        yield Race(f"In stock `fit`: {case}", runs.pop("ours"), runs, 0.95)


if __name__ == "__main__":
    harness.report(cases=dict(measure(sys.argv[3])))
