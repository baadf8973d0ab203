"""Draws training jobs at random, and runs each through `Model.fit` and through `bookopt.fit`.

`python tests/beside_keras.py 500` runs so many draws, and prints those that disagree.
"""

import dataclasses
import random
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_bookopt as bookopt

ROWS, CLASSES, IDS = 22, 3, 6
STREAMS = ("tf.data", "tf.data of unknown length", "generator", "PyDataset", "PyDataset, workers")
CALLBACKS = {
    "EarlyStopping": lambda folder: keras.callbacks.EarlyStopping(
        "loss", min_delta=10, patience=1, restore_best_weights=True
    ),
    "ReduceLROnPlateau": lambda folder: keras.callbacks.ReduceLROnPlateau(
        "loss", 0.5, 0, 0, "min", 9
    ),
    "LearningRateScheduler": lambda folder: keras.callbacks.LearningRateScheduler(
        lambda epoch, rate: rate * 0.7
    ),
    "ModelCheckpoint": lambda folder: keras.callbacks.ModelCheckpoint(
        str(folder / "{epoch}.weights.h5"), save_weights_only=True
    ),
    "ModelCheckpoint by batch": lambda folder: keras.callbacks.ModelCheckpoint(
        str(folder / "b{epoch}-{batch}.weights.h5"), save_weights_only=True, save_freq=2
    ),
    "CSVLogger": lambda folder: keras.callbacks.CSVLogger(folder / "log.csv"),
    "BackupAndRestore": lambda folder: keras.callbacks.BackupAndRestore(folder / "backup"),
    "TerminateOnNaN": lambda folder: keras.callbacks.TerminateOnNaN(),
    "stop in a batch": lambda folder: _StopInBatch(),
    "compile again": lambda folder: _CompileAgain(),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """One draw. `fault` is a mistake in it, for which both sides must raise an error."""

    data: str
    validation: str | None
    optimizer: str
    wrapper: str | None
    callbacks: tuple[str, ...]
    arguments: dict
    weighting: str | None
    batch_size: int
    steps_per_execution: int
    watches_batches: bool
    jit_compile: bool | str
    fault: str | None


def draw(seed):
    """Leaves out only what `docs/fit.md` lists as a difference, and what Keras does by chance."""
    rng = random.Random(seed)

    def sometimes(chance, *values):
        return rng.choice(values) if rng.random() < chance else None

    data = rng.choice(("arrays", "arrays", *STREAMS))
    validation = sometimes(0.7, "arrays", "split" if data == "arrays" else "arrays", *STREAMS)
    wrapper = sometimes(0.5, "loss scale", "several", "accumulate", "clip", "average", "decay")
    wrapper = (
        None
        if wrapper == "several" and not hasattr(keras.optimizers, "MultiOptimizer")
        else wrapper
    )
    callbacks = set(rng.sample(sorted(CALLBACKS), rng.choice((0, 0, 1, 2, 3))))
    if wrapper == "several":
        callbacks -= {"ReduceLROnPlateau", "LearningRateScheduler"}
    if wrapper == "average":  # Our validation and our callbacks see the averages.
        validation, callbacks = None, callbacks - {"EarlyStopping", "compile again"}
    arguments = {
        "epochs": rng.choice((1, 3, 4)),
        "shuffle": data.startswith("PyDataset") and rng.random() < 0.5,
        "initial_epoch": sometimes(0.2, 1, 2),
        "steps_per_epoch": sometimes(1 if data == "generator" else 0.3, 1, 2, 4),
        "validation_freq": sometimes(0.3, 2, [1, 3]),
        "validation_steps": sometimes(1 if validation == "generator" else 0.3, 1, 2),
        "validation_batch_size": sometimes(0.3, 3, 50),
    }
    if "unknown length" in data or "workers" in data:
        # Keras trains an empty epoch when the first ends just with one, and drops what the
        # workers of the second happen to have read.
        arguments["steps_per_epoch"] = None
    if arguments["steps_per_epoch"] and data != "generator":
        arguments["initial_epoch"] = None  # Ours goes on where the earlier epochs would have ended.
    if wrapper == "several" and (arguments["initial_epoch"] or 0) >= arguments["epochs"]:
        arguments["initial_epoch"] = None  # Keras fails if this optimizer never takes a step.
    # Keras runs past the end of an epoch to fill a call.
    limited = arguments["steps_per_epoch"] or arguments["validation_steps"]
    return Job(
        data,
        validation,
        rng.choice(("ours", "Keras's")),
        wrapper,
        tuple(sorted(callbacks)),
        {name: value for name, value in arguments.items() if value is not None},
        sometimes(0.4, "sample", *([] if data == "generator" else ["class"])),
        rng.choice((4, 5, 11, 32)),
        (not limited and sometimes(0.3, 2, 3)) or 1,
        rng.random() < 0.5,
        rng.choice(("auto", False)),
        sometimes(0.15, "id", "label", "shape", "callback"),
    )


class _StopInBatch(keras.callbacks.Callback):
    calls = 0

    def on_train_batch_end(self, batch, logs=None):
        self.calls += 1
        self.model.stop_training |= self.calls == 5


class _CompileAgain(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            model = self.model
            options = {"metrics": ["accuracy"], "steps_per_execution": model.steps_per_execution}
            model.compile(keras.optimizers.SGD(0.2), model.loss, **options)
            model.make_train_function(force=True)


def _recorder(job, heard):
    def hook(name):
        def hear(*arguments, logs=None):
            place = [a for a in arguments if isinstance(a, int)]
            logs = next((a for a in arguments if isinstance(a, dict)), logs or {})
            heard.append((name, place, {key: float(value) for key, value in logs.items()}))
            if job.fault == "callback" and name == "on_epoch_end":
                raise ZeroDivisionError

        return hear

    stages = ["train", "test", "epoch"] + (
        ["train_batch", "test_batch"] if job.watches_batches else []
    )
    names = [f"on_{stage}_{end}" for stage in stages for end in ("begin", "end")]
    return keras.callbacks.LambdaCallback(**{name: hook(name) for name in names})


def _arrays(job, seed, weighted):
    rng = np.random.default_rng(seed)
    x = np.concatenate([rng.normal(size=(ROWS, 3)), rng.integers(0, IDS, (ROWS, 1))], axis=1)
    y = rng.integers(0, CLASSES, ROWS)
    # The fault is in the validation rows if there are any, so that both steps get their turn.
    if seed == (job.validation not in (None, "split")):
        x[1, 3] += IDS * (job.fault == "id")
        y[1] += CLASSES * (job.fault == "label")
        x = x[:, 1:] if job.fault == "shape" else x
    weights = [rng.uniform(0.5, 2, ROWS).astype("float32")] if weighted else []
    return x.astype("float32"), y, *weights


def _stream(kind, arrays, size, heard):
    batches = [tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size)]
    if kind == "generator":
        return (batch for _ in range(1000) for batch in batches)
    if kind.startswith("tf.data"):
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(size)
        return dataset.filter(lambda *batch: True) if "unknown" in kind else dataset

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return len(batches)

        def __getitem__(self, index):
            return batches[index]

        def on_epoch_begin(self):
            heard.append(("dataset begins", [], {}))

        def on_epoch_end(self):
            heard.append(("dataset ends", [], {}))

    return Batches(workers=2 if "workers" in kind else 1)


def _model(job):
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    ids = keras.layers.Embedding(IDS, 2, name="table")(keras.ops.cast(x[:, 3], "int32"))
    hidden = keras.layers.Dense(5, "tanh", kernel_regularizer="l2")(x)
    hidden = bookopt.layers.Dropout(keep_prob=0.8, seed=1)(keras.ops.concatenate([hidden, ids], 1))
    model = keras.Model(x, keras.layers.Dense(CLASSES, "softmax")(hidden))
    options = {
        "accumulate": {"gradient_accumulation_steps": 2},
        "clip": {"global_clipnorm": 0.1},
        "average": {"use_ema": True, "ema_momentum": 0.5},
        "decay": {"weight_decay": 0.3},
    }.get(job.wrapper, {})
    kind = bookopt.optimizers.Momentum if job.optimizer == "ours" else keras.optimizers.SGD
    optimizer = kind(0.1, momentum=0.5, **options)
    if job.wrapper == "loss scale":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    if job.wrapper == "several":
        choice = keras.optimizers.OptimizerMap(optimizer, {".*table.*": kind(0.3)})
        optimizer = keras.optimizers.MultiOptimizer(choice)
    options = {"metrics": ["accuracy"], "steps_per_execution": job.steps_per_execution}
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    return model


def run(job, fit):
    """Returns the weights, the history, the hook calls and the files, or the error's class."""
    heard, model, arguments = [], _model(job), dict(job.arguments)
    arrays = _arrays(job, 0, job.weighting == "sample")
    if job.data == "arrays":
        arguments |= dict(zip(("x", "y", "sample_weight"), arrays, strict=False))
        arguments["batch_size"] = job.batch_size
    else:
        arguments["x"] = _stream(job.data, arrays, job.batch_size, heard)
    if job.weighting == "class":
        arguments["class_weight"] = {0: 2.0, 1: 0.5, 2: 1.0, **dict.fromkeys(range(3, 6), 1.0)}
    if job.validation == "split":
        arguments["validation_split"] = 0.25
    elif job.validation:
        held = _arrays(job, 1, job.weighting == "sample")
        if job.validation == "generator":  # Keras repeats its first batches, so all are alike.
            held = tuple(array[:6] for array in held)
        is_arrays = job.validation == "arrays"
        arguments["validation_data"] = (
            held if is_arrays else _stream(job.validation, held, 6, heard)
        )
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        callbacks = [CALLBACKS[name](Path(scratch)) for name in job.callbacks]
        try:
            history = fit(
                model, verbose=0, callbacks=[*callbacks, _recorder(job, heard)], **arguments
            )
        except Exception as error:
            if job.fault is None:
                raise
            return {"error": type(error)}
        files = sorted(path.name for path in Path(scratch).iterdir())
    return {
        "weights": model.get_weights(),
        "history": history.history,
        "heard": heard,
        "files": files,
    }


def _without_empty_batches(heard):
    """Keras finds the end of a dataset of unknown length by beginning a batch that never ends."""
    return [
        call
        for call, following in zip(heard, [*heard[1:], ("",)], strict=True)
        if not call[0].endswith("batch_begin") or following[0].endswith("batch_end")
    ]


def compare(job):
    """Raises AssertionError where the two sides differ."""
    stock = run(job, keras.Model.fit)
    ours = run(job, lambda *a, **named: bookopt.fit(*a, jit_compile=job.jit_compile, **named))
    if job.fault == "shape" and job.arguments.get("initial_epoch", 0) >= job.arguments["epochs"]:
        # We try the model on the data even if no epoch is left, where Keras may not look at them.
        assert ours.get("error") in (ValueError, stock.get("error"))
        return
    assert ours.get("error") == stock.get("error")
    if "error" in stock:
        return
    assert ours["files"] == stock["files"]
    calls = [_without_empty_batches(side["heard"]) for side in (ours, stock)]
    assert [call[:2] for call in calls[0]] == [call[:2] for call in calls[1]]
    pairs = [(a[2], b[2]) for a, b in zip(*calls, strict=True)] + [
        (ours["history"], stock["history"])
    ]
    for our_logs, stock_logs in pairs:
        assert our_logs.keys() == stock_logs.keys()
        for name, value in stock_logs.items():
            np.testing.assert_allclose(our_logs[name], value, rtol=1e-4, err_msg=name)
    for our_weight, stock_weight in zip(ours["weights"], stock["weights"], strict=True):
        np.testing.assert_allclose(our_weight, stock_weight, atol=1e-5)


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    failures = 0
    for seed in seeds:
        try:
            compare(draw(seed))
        except Exception as error:
            failures += 1
            print(
                f"Draw {seed}: {draw(seed)}\n{type(error).__name__}: {error!s:.700}\n", flush=True
            )
    print(f"{len(seeds) - failures} of {len(seeds)} draws agree.")
    sys.exit(failures > 0)
