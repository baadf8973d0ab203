"""Other shapes, and short jobs with their compiling, beside stock `fit`. `run.py` runs this."""

import dataclasses
import sys

import harness
from harness import Race
from workloads import HALF, NORM, RELU, WORKLOADS, Workload, conv, dense

SHAPES = {
    "100 weights, batch 8": Workload((10,), dense(8), 0, 8, 300),
    "12 layers of 48, batch 16": Workload((20,), dense(*[48] * 12), 5, 16, 200),
    "300-512-512, batch 2,048": Workload((300,), dense(512, 512, then=(NORM, RELU)), 7, 2048, 6),
    "full batch of 20,000": Workload((30,), dense(100, then=(("tanh",),)), 0, 20_000, 1),
    "10 million weights, batch 64": Workload((2000,), dense(2300, 2300), 10, 64, 6),
    "float64 with tanh": Workload((50,), dense(200, 200, then=(("tanh",),)), 3, 100, 60, "float64"),
    "colour conv, batch 32": Workload((32, 32, 3), conv(16, 24), 10, 32, 20),
    "`tf.data`": Workload((100,), dense(128, then=(RELU, HALF)), 4, 64, 300),
}
SHORT = {
    f"{name}, {steps} steps": dataclasses.replace(WORKLOADS[name], steps=steps)
    for name, steps in (("small", 100), ("medium", 100), ("lstm", 20), ("conv", 5))
}


def measure(side):
    import on_keras
    import tensorflow as tf

    import keras_bookopt as bookopt

    def trainer(name, workload):
        model = on_keras.model_of(workload, on_keras.BOOKOPT if side == "ours" else on_keras.KERAS)
        if name != "`tf.data`":
            return on_keras.trainer(workload, model, side == "ours")
        batches = tf.data.Dataset.from_tensor_slices(workload.data()).batch(workload.batch_size)
        fit = bookopt.fit if side == "ours" else type(model).fit
        options = {"verbose": 0, "shuffle": False}
        return lambda epochs: fit(model, batches, epochs=epochs, **options).history["loss"][-1]

    for name, workload in SHORT.items():
        runs = [harness.timed(trainer(name, workload), 1)]
        yield f"Short job: {name}", {"seconds": [runs[0][0]], "loss": runs[0][1]}
    for name, workload in SHAPES.items():
        yield f"Shape: {name}", harness.step_times(trainer(name, workload), workload.steps)


def races(rounds):
    for case, runs in harness.by_case(__file__, {"ours": {}, "Keras on TensorFlow": {}}, rounds):
        harness.require_same_loss(runs)
        yield Race(case, runs.pop("ours"), runs, 0.95)


if __name__ == "__main__":
    harness.report(cases=dict(measure(sys.argv[3])))
