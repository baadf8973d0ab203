"""`checkpoint_dir` in `fit` and `minimize`."""

import errno
import itertools
import os
import signal
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import classification, network, regression

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt
from keras_bookopt.layers import BatchNorm, Dropout
from keras_bookopt.support import files
from keras_bookopt.training.checkpoints import migration


class CtrlC(keras.callbacks.Callback):
    def __init__(self, at=None):
        super().__init__()
        self.is_due = (step == at for step in itertools.count(1))

    def on_train_batch_end(self, batch, logs=None):
        if next(self.is_due):
            os.kill(os.getpid(), signal.SIGINT)


def trained(
    folder, epochs=4, stop_at=None, build=lambda: opt.Nadam(0.05, use_ema=True), rows=50, **options
):
    model = network(build(), BatchNorm(), Dropout(keep_prob=0.8), outputs=3, metrics=["accuracy"])
    callbacks = [CtrlC(stop_at)]
    if isinstance(model.optimizer, opt.Nadam):
        callbacks += [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=10),
        ]
    options = {"batch_size": 8, "seed": 0, "validation_split": 0.2, "jit_compile": False} | options
    history = bookopt.fit(
        model,
        *classification(rows),
        epochs=epochs,
        callbacks=callbacks,
        checkpoint_dir=folder,
        verbose=0,
        **options,
    )
    return [v.numpy() for v in [*model.variables, *model.optimizer.variables]], history.history


@pytest.mark.parametrize("options", [{}, {"build": opt.LBFGS}, {"jit_compile": True}])
def test_ctrl_c_saves_and_the_same_call_resumes_mid_epoch(tmp_path, options):
    for steps in (7, 3, 6):
        with pytest.raises(KeyboardInterrupt):
            trained(tmp_path, stop_at=steps, **options)
    np.testing.assert_equal(trained(tmp_path, **options), trained(None, **options))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_more_epochs_extend_a_run_and_few_files_remain(tmp_path):
    trained(tmp_path, 2, checkpoint_every=0)
    np.testing.assert_equal(trained(tmp_path, 4, seed=None), trained(None, 4))
    np.testing.assert_equal(trained(tmp_path, 4), trained(None, 4))
    assert len(list(tmp_path.glob("*.npz"))) == 2
    for path in tmp_path.glob("*.npz"):
        assert all(a.dtype != object for a in np.load(path, allow_pickle=False).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": 51}, "data"),
        ({"seed": 1}, "`seed`"),
        ({"batch_size": 9}, "batch size"),
        ({"build": lambda: opt.Nadam(0.01, use_ema=True)}, "learning rate"),
        ({"build": lambda: opt.Nadam(0.05, beta_1=0.5, use_ema=True)}, "optimizer"),
        ({"epochs": 1}, "already past"),
    ],
)
def test_another_run_is_refused(tmp_path, change, message):
    trained(tmp_path, 2)
    before = {path: path.read_bytes() for path in tmp_path.glob("[se]*")}
    with pytest.raises(bookopt.InputError, match=message):
        trained(tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.glob("[se]*")} == before


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:130] + b"?" + b[131:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage):
    trained(tmp_path, 2, checkpoint_every=0)
    newest = max(tmp_path.glob("*.npz"))
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        np.testing.assert_equal(trained(tmp_path), trained(None))
    for path in tmp_path.glob("*.npz"):
        path.write_bytes(b"")
    with (
        pytest.warns(UserWarning, match="damaged"),
        pytest.raises(bookopt.InputError, match="Every"),
    ):
        trained(tmp_path)


def test_a_full_disk_keeps_what_was_there(tmp_path, monkeypatch):
    def full(path, **arrays):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trained(tmp_path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        with pytest.raises(bookopt.WriteError, match="No space left.*intact"):
            trained(tmp_path)
    assert [zipfile.is_zipfile(path) for path in tmp_path.glob("*.npz")] == [True]
    np.testing.assert_equal(trained(tmp_path), trained(None))


def test_a_folder_in_use_is_refused(tmp_path):
    with files.locked(tmp_path), pytest.raises(bookopt.InputError, match="Another run"):
        trained(tmp_path)


def test_a_stream_resumes_at_an_epoch(tmp_path):
    def weights(*stages):
        for epochs, folder in stages:
            model, data = (
                network(opt.Adam()),
                tf.data.Dataset.from_tensor_slices(regression()).batch(8),
            )
            bookopt.fit(model, data, epochs=epochs, checkpoint_dir=folder, verbose=0)
        return model.get_weights()

    np.testing.assert_equal(weights((1, tmp_path), (3, tmp_path)), weights((3, None)))


@pytest.mark.parametrize("kind", [opt.SSBroyden, opt.Adam])
def test_minimize_resumes_with_its_curvature_and_its_points(tmp_path, kind):
    def solve(steps, folder):
        w, points = (keras.Variable(np.array([-1.2, 1.0]), dtype="float64") for _ in range(2))
        result = bookopt.minimize(
            lambda: 100 * (w[1] - w[0] ** 2) ** 2 + (w[0] - points[0]) ** 2,
            [w],
            kind(),
            steps,
            resample=lambda step: points.assign([step / 10, 0]),
            resample_every=5,
            checkpoint_dir=folder,
        )
        return w.numpy().tolist(), result

    solve(7, tmp_path)
    assert solve(14, tmp_path) == solve(14, None)


def test_a_changed_function_penalty_or_data_variable_is_refused(tmp_path):
    w, data = keras.Variable(0.0), keras.Variable(1.0)

    def solve(weight):
        terms = lambda: {"a": w - data, "b": w - 3}  # noqa: E731
        bookopt.least_squares(
            terms, [w], weights={"b": weight}, checkpoint_dir=tmp_path / "a", jit_compile=False
        )

    solve(1)
    with pytest.raises(bookopt.InputError, match="the function"):
        solve(100)
    data.assign(5)
    with pytest.raises(bookopt.InputError, match="variables that the function reads"):
        solve(1)
    assert data.numpy() == 5

    def fit(l2):
        model = network(
            opt.SGD(), keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2(l2))
        )
        bookopt.fit(
            model, *regression(), checkpoint_dir=tmp_path / "b", jit_compile=False, verbose=0
        )

    fit(0.1)
    with pytest.raises(bookopt.InputError, match="the model"):
        fit(0.2)


def test_a_functions_checkpoint_of_format_1_need_not_have_a_rate_variable():
    unknown, tracker, steps, slot = np.ones(3), [np.array(2.0)] * 2, np.array(7), np.zeros(3)
    identity = {"the model": [{"class": "Problem"}], "the optimizer": {"class": "Adam"}}
    state = {"identity": identity, "variables": [unknown, *tracker, steps, slot], "loss": 1.0}
    np.testing.assert_equal(migration.from_format_1(state)["variables"], [unknown, steps, slot])
