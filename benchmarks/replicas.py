"""Steps on two CPU replicas beside stock `fit`, with Keras's batch norm synchronised.

`run.py` runs this.
"""

import dataclasses
import functools
import sys

import harness
from harness import Race
from workloads import WORKLOADS

TARGETS = {"medium": 1, "wide": 1.3}


def measure(name, side):
    import keras
    import on_keras

    import keras_bookopt as bookopt

    workload = dataclasses.replace(WORKLOADS[name], steps=30)
    synchronised = functools.partial(keras.layers.BatchNormalization, synchronized=True)
    stock = dataclasses.replace(on_keras.KERAS, batch_norm=synchronised)
    with bookopt.backend.devices.create_strategy("mirrored", devices=2).scope():
        model = on_keras.model_of(workload, on_keras.BOOKOPT if side == "ours" else stock)
    return harness.step_times(on_keras.trainer(workload, model, side == "ours"), workload.steps)


def races(rounds):
    for name, target in TARGETS.items():
        runs = harness.in_turns(__file__, name, {"ours": {}, "Keras on TensorFlow": {}}, rounds)
        harness.require_same_loss(runs)
        yield Race(f"Two replicas: {name}", runs.pop("ours"), runs, target)


if __name__ == "__main__":
    harness.report(**measure(*sys.argv[2:]))
