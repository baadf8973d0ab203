"""Keras's callbacks work in `minimize`, which has no model to give them."""

import csv

import keras
import pytest

import keras_bookopt as bookopt
from keras_bookopt.optimizers import SGD

pytestmark = pytest.mark.internals


def descend(steps, *callbacks):
    """Each step of rate 0.25 halves the distance to 8."""
    w = keras.Variable(0.0)
    bookopt.minimize(lambda: (w - 8) ** 2, [w], SGD(0.25), steps, callbacks=callbacks, verbose=2)
    return w.numpy()


def test_a_scheduler_sets_the_rate():
    assert descend(3, keras.callbacks.LearningRateScheduler(lambda step: 0.25 * (step < 2))) == 6


@pytest.mark.parametrize("kind", [bookopt.callbacks.EarlyStopping, keras.callbacks.EarlyStopping])
def test_early_stopping_restores_the_best_step(kind):
    options = {"restore_best_weights": True} if kind is keras.callbacks.EarlyStopping else {}
    assert descend(50, kind(monitor="loss", min_delta=20, patience=2, **options)) == 6


def test_weights_and_logs_are_written(tmp_path):
    path = str(tmp_path / "{epoch}.weights.h5")
    saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    descend(3, saving, keras.callbacks.CSVLogger(tmp_path / "log.csv"))
    loading = keras.callbacks.LambdaCallback()
    loading.on_train_begin = lambda logs: loading.model.load_weights(path.format(epoch=2))
    assert descend(1, loading) == 7
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["loss"]) for row in rows] == [64, 16, 4]


def test_tensorboard_gets_the_loss(tmp_path):
    descend(2, keras.callbacks.TensorBoard(tmp_path))
    assert any(b"epoch_loss" in path.read_bytes() for path in tmp_path.rglob("events.*"))
