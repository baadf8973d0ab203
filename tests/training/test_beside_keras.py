"""`bookopt.fit` does what `Model.fit` does, errors included."""

import os
import threading

import beside_keras
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import network, regression

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt

QUIET = {"verbose": 0, "shuffle": False}
needs_multi_optimizer = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="This Keras has no MultiOptimizer."
)


@pytest.mark.parametrize("seed", range(36))
def test_a_random_job_agrees(seed):
    beside_keras.compare(beside_keras.draw(seed))


def test_a_forced_retrace_sees_a_changed_attribute():
    model = network(opt.SGD(0.0), keras.layers.GaussianNoise(1e-4, name="noise"))
    x, y = regression()
    quiet = bookopt.fit(model, x, y, **QUIET).history["loss"][0]
    model.get_layer("noise").stddev = 100.0
    model.make_train_function(force=True)
    assert bookopt.fit(model, x, y, **QUIET).history["loss"][0] > 100 * quiet


def test_terminate_on_nan_raises_and_the_backup_stays(tmp_path):
    terminate = keras.callbacks.TerminateOnNaN()
    if not hasattr(terminate, "raise_error"):
        pytest.skip("This Keras has no `raise_error`.")
    terminate.raise_error = True
    explode = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 1e30 if epoch else rate)
    callbacks = [keras.callbacks.BackupAndRestore(tmp_path), terminate, explode]
    with pytest.raises(RuntimeError, match="NaN or Inf loss"):
        bookopt.fit(network(opt.SGD()), *regression(), 8, 3, callbacks=callbacks, **QUIET)
    assert (tmp_path / "latest.weights.h5").exists()


def test_validation_targets_may_be_nan_if_the_loss_masks_them():
    def masked(y, p):
        return keras.ops.where(keras.ops.isnan(y), 0.0, (keras.ops.nan_to_num(y) - p) ** 2)

    x, y = regression()
    model, blank = network(opt.SGD(0.0), loss=masked), np.where(x[:, :1] > 1, np.nan, y)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(10)
    history = bookopt.fit(model, batches, validation_data=(x, blank), **QUIET).history
    expected = np.nansum((blank - model.predict(x, verbose=0)) ** 2) / len(x)
    assert history["val_loss"] == [pytest.approx(expected, rel=1e-5)]


def test_the_debugging_limits_apply():
    model = network(opt.SGD())
    keras.config.set_max_epochs(2)
    keras.config.set_max_steps_per_epoch(3)
    try:
        with pytest.warns(UserWarning, match="Limiting"):
            history = bookopt.fit(model, *regression(), 5, 9, **QUIET)
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)
    assert (history.epoch, model.optimizer.iterations.numpy()) == ([0, 1], 6)


def test_tensorboard_profiles_the_batches_that_it_is_asked_to(tmp_path):
    board = keras.callbacks.TensorBoard(tmp_path, profile_batch=(2, 3))
    bookopt.fit(network(opt.SGD()), *regression(), 5, callbacks=[board], **QUIET)
    assert list(tmp_path.rglob("*.xplane.pb"))


def several_optimizers(default, first):
    model = network(default)
    choice = keras.optimizers.OptimizerMap(default, {f".*{model.layers[0].name}/.*": first})
    model.compile(keras.optimizers.MultiOptimizer(choice), "mse")
    return model


@needs_multi_optimizer
def test_the_averages_of_several_optimizers_are_validated():
    model = several_optimizers(opt.SGD(0.05, use_ema=True), opt.Adam(0.05, use_ema=True))
    x, y = regression()
    history = bookopt.fit(model, x, y, epochs=3, validation_data=(x, y), **QUIET).history
    assert history["val_loss"][-1] == pytest.approx(model.evaluate(x, y, verbose=0), rel=1e-5)


@needs_multi_optimizer
def test_several_optimizers_train_on_replicas_as_on_one_device(two_replicas):
    losses = []
    for strategy in (two_replicas, tf.distribute.get_strategy()):
        with strategy.scope():
            model = several_optimizers(keras.optimizers.SGD(0.05), keras.optimizers.Adam(0.05))
        losses.append(bookopt.fit(model, *regression(32), 16, 2, **QUIET).history["loss"])
    np.testing.assert_allclose(*losses, rtol=1e-4)


def aligned_buffer():
    """TensorFlow adopts such an array without copying it."""
    memory = np.zeros(16 * 4 + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: 16 * 4].view(np.float32).reshape(16, 1)


@pytest.mark.internals
@pytest.mark.parametrize("kind", ["generator", "PyDataset"])
def test_batches_from_a_refilled_array_are_copied(kind):
    y = aligned_buffer()

    class Refilled(keras.utils.PyDataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            y[:] = index
            return np.zeros((16, 4), "float32"), y

    data = Refilled() if kind == "PyDataset" else (Refilled()[i] for i in range(100))
    history = bookopt.fit(network(opt.SGD(0.0)), data, **QUIET).history
    assert history["loss"] == [pytest.approx(np.mean(np.arange(100.0) ** 2))]


@pytest.mark.internals
@pytest.mark.parametrize("optimizer", [opt.Adam, opt.LBFGS])
def test_a_dataset_with_workers_neither_hangs_nor_leaves_threads(optimizer, tmp_path):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return regression(8, seed=index)

    def others():
        return {t for t in threading.enumerate() if t.name.startswith("Worker_")}

    model, before = network(optimizer()), others()
    # A hang inside TensorFlow would not yield to an exception.
    watchdog = threading.Timer(120, os.abort)
    watchdog.start()
    try:
        bookopt.fit(model, Batches(workers=2), epochs=2, verbose=0, checkpoint_dir=tmp_path)
    finally:
        watchdog.cancel()
    assert model.optimizer.iterations.numpy() == 24
    assert others() <= before
