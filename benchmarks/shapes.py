"""Other shapes, and short jobs with their compiling, beside stock `fit`. `run.py` runs this."""

import dataclasses
import sys
import tempfile

import harness
from harness import Race
from workloads import FLAT, HALF, NORM, RELU, WORKLOADS, Workload, conv, dense

KERAS_PARTS = "Keras's own Adam, batch norm and dropout"
MANY_IDS = "SGD on 51,200 ids a batch"
MANY_SIZES = "`tf.data`, 64 sizes of batch"
STREAMED = Workload((100,), dense(128, then=(RELU, HALF)), 4, 64, 300)
SHAPES = {
    "100 weights, batch 8": Workload((10,), dense(8), 0, 8, 300),
    "12 layers of 48, batch 16": Workload((20,), dense(*[48] * 12), 5, 16, 200),
    "300-512-512, batch 2,048": Workload((300,), dense(512, 512, then=(NORM, RELU)), 7, 2048, 6),
    "full batch of 20,000": Workload((30,), dense(100, then=(("tanh",),)), 0, 20_000, 1),
    "10 million weights, batch 64": Workload((2000,), dense(2300, 2300), 10, 64, 6),
    "float64 with tanh": Workload((50,), dense(200, 200, then=(("tanh",),)), 3, 100, 60, "float64"),
    "colour conv, batch 32": Workload((32, 32, 3), conv(16, 24), 10, 32, 20),
    "attention": Workload((64,), [("embedding", 5000, 64), ("attention", 4), FLAT], 10, 32, 12),
    "embedding into an LSTM": Workload((80,), [("embedding", 9000, 48), ("lstm", 48)], 2, 32, 10),
    KERAS_PARTS: Workload((400,), dense(300, 300, then=(NORM, RELU, HALF)), 10, 96, 40),
    MANY_IDS: Workload((200,), [("embedding", 20_000, 32), FLAT], 10, 256, 10),
    "`tf.data`": STREAMED,
    MANY_SIZES: STREAMED,
}
SHORT = {
    f"{name}, {steps} steps": dataclasses.replace(WORKLOADS[name], steps=steps)
    for name, steps in (("small", 100), ("medium", 100), ("lstm", 20), ("conv", 5))
}


def measure(job, side):
    import keras
    import on_keras
    import tensorflow as tf

    import keras_bookopt as bookopt

    ours = side == "ours"

    def trainer(name, workload):
        parts = on_keras.BOOKOPT if ours and name != KERAS_PARTS else on_keras.KERAS
        if name == MANY_IDS:
            optimizers = bookopt.optimizers if ours else keras.optimizers
            parts = dataclasses.replace(parts, optimizer=optimizers.SGD)
        model = on_keras.model_of(workload, parts)
        if workload is not STREAMED:
            return on_keras.trainer(workload, model, ours)
        batches = tf.data.Dataset.from_tensor_slices(workload.data()).batch(workload.batch_size)
        if name == MANY_SIZES:
            batches = batches.enumerate().map(lambda i, rows: tuple(t[i % 64 :] for t in rows))
        fit = bookopt.fit if ours else type(model).fit
        options = {"verbose": 0, "shuffle": False}
        return lambda epochs: fit(model, batches, epochs=epochs, **options).history["loss"][-1]

    for name, workload in SHORT.items():
        seconds, loss = harness.timed(trainer(name, workload), 1)
        yield f"Short job: {name}", {"seconds": [seconds], "loss": loss}
    for name, workload in SHAPES.items() if job == "all" else ():
        yield f"Shape: {name}", harness.step_times(trainer(name, workload), workload.steps)


def short_jobs_compiled_before(rounds):
    with tempfile.TemporaryDirectory() as folder:
        cache = {"TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={folder}"}
        runs = harness.in_turns(__file__, "short", {"ours": cache}, 1 + rounds)["ours"][1:]
    return {case: [run["cases"][case] for run in runs] for case in runs[0]["cases"]}


def races(rounds):
    cached = short_jobs_compiled_before(rounds)
    for case, runs in harness.by_case(__file__, {"ours": {}, "Keras on TensorFlow": {}}, rounds):
        harness.require_same_loss(runs)
        yield Race(case, runs.pop("ours"), runs, 0.95)
        if case in cached:
            yield Race(f"{case}, from a cache", cached[case], runs, 0.95)


if __name__ == "__main__":
    harness.report(cases=dict(measure(*sys.argv[2:])))
