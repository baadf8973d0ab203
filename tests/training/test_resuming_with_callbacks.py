"""Neither a checkpoint nor a pause changes a run whose callbacks or data keep state."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import network, regression
from keras import ops
from keras.callbacks import LambdaCallback, LearningRateScheduler

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt
from keras_bookopt.training.checkpoints import stream_summary

pytestmark = pytest.mark.internals


def fit(model, folder, *data, epochs=3, **options):
    options = {"verbose": 0, "seed": 0, "jit_compile": False, "checkpoint_dir": folder} | options
    return bookopt.fit(model, *(data or regression()), epochs=epochs, **options).history


def endless(seed=0):
    return (regression(8, seed=seed + number) for number in range(10_000))


class RawNoise(keras.Layer):
    def __init__(self):
        super().__init__()
        self._draw = tf.random.Generator.from_seed(1).normal

    def call(self, x):
        return x + self._draw(tf.shape(x))


class NoisyStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step((data[0] + tf.random.normal(tf.shape(data[0])), data[1]))


@pytest.mark.parametrize("kind", ["generator in a layer", "own step"])
def test_taking_checkpoints_draws_no_random_numbers(kind, tmp_path):
    def train(folder):
        keras.utils.set_random_seed(0)
        if kind == "own step":
            model = NoisyStep([keras.Input((4,)), keras.layers.Dense(1)])
            model.compile(opt.SGD(), "mse")
        else:
            model = network(opt.SGD(), RawNoise())
        return fit(model, folder, checkpoint_every=0)

    assert train(tmp_path) == train(None)


def freezing(model):
    def freeze_once(epoch, logs):
        if epoch == 1:
            model.layers[0].trainable = False

    return LambdaCallback(on_epoch_begin=freeze_once)


def decaying(model):
    return LearningRateScheduler(lambda epoch: 0.9 * float(model.optimizer.learning_rate))


@pytest.mark.parametrize("callback", [freezing, decaying])
def test_a_run_that_a_callback_has_changed_resumes(callback, tmp_path):
    def train(folder, epochs):
        model = network(opt.Adam(0.1))
        return fit(model, folder, epochs=epochs, callbacks=[callback(model)])

    for epochs in (2, 3):
        train(tmp_path, epochs)
    assert train(tmp_path, 4) == train(None, 4)


def test_an_optimizer_that_a_callback_compiled_in_is_named_and_can_be_given(tmp_path):
    def train(optimizer, epochs):
        model = network(optimizer)

        def switch(epoch, logs):
            if epoch == 0:
                model.compile(opt.LBFGS(), "mse")

        hook = LambdaCallback(on_epoch_end=switch)
        return fit(model, tmp_path, batch_size=50, epochs=epochs, callbacks=[hook])["loss"]

    losses = train(opt.SGD(), 3)
    with pytest.raises(bookopt.InputError, match="a callback had changed"):
        train(opt.SGD(), 4)
    assert train(opt.LBFGS(), 4)[:3] == losses


class Shrink(keras.callbacks.Callback):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.epochs_seen = rate, 0

    def on_epoch_end(self, epoch, logs):
        self.epochs_seen += 1
        self.model.optimizer.learning_rate = self.rate / self.epochs_seen


def test_a_callbacks_own_counter_is_resumed(tmp_path):
    def train(folder, epochs):
        return fit(network(opt.SGD()), folder, epochs=epochs, callbacks=[Shrink(0.1)])

    train(tmp_path, 2)
    assert train(tmp_path, 5) == train(None, 5)


def repeated(size):
    return tf.data.Dataset.from_tensor_slices(regression(200)).shuffle(200).repeat().batch(size)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"initial_epoch": 2}, {}),
        ({"callbacks": [Shrink(0.1)]}, {"callbacks": [Shrink(0.001)]}),
        tuple(
            {"callbacks": [keras.callbacks.EarlyStopping("loss", mode=m)]} for m in ("min", "max")
        ),
        tuple({"validation_data": regression(96), "validation_steps": n} for n in (1, 2)),
    ],
)
def test_other_arguments_are_refused(first, second, tmp_path):
    fit(network(opt.SGD()), tmp_path, **first)
    with pytest.raises(bookopt.InputError, match="another run"):
        fit(network(opt.SGD()), tmp_path, **second)


def test_another_batch_size_of_a_shuffled_stream_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_summary, "_DATASET_LIMITS", (30, 1 << 20))
    fit(network(opt.SGD()), tmp_path, repeated(4), steps_per_epoch=3)
    with pytest.raises(bookopt.InputError, match="the training data"):
        fit(network(opt.SGD()), tmp_path, repeated(16), steps_per_epoch=3)


def test_a_dataset_over_one_generator_loses_no_batch(tmp_path):
    def train(folder, epochs, wrap=True):
        batches = endless()
        spec = tuple(tf.TensorSpec(part.shape, part.dtype) for part in regression(8))
        data = tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)
        data = data if wrap else batches
        return fit(network(opt.SGD()), folder, data, epochs=epochs, steps_per_epoch=4)

    train(tmp_path, 2)
    assert train(tmp_path, 3) == train(None, 3) == train(None, 3, wrap=False)


def test_a_checkpoint_does_not_move_a_seeded_shuffle(tmp_path):
    def train(folder):
        tf.random.set_seed(0)
        data = tf.data.Dataset.from_tensor_slices(regression()).shuffle(50, seed=1).batch(10)
        return fit(network(opt.SGD()), folder, data)

    assert train(tmp_path) == train(None)


def test_a_validation_generator_goes_on_where_it_was(tmp_path):
    def train(folder, epochs):
        validation = {"validation_data": endless(7), "validation_steps": 2}
        return fit(network(opt.SGD()), folder, epochs=epochs, **validation)

    train(tmp_path, 2)
    assert train(tmp_path, 3) == train(None, 3)


def test_a_standstill_keeps_batch_hooks_and_is_remembered(tmp_path):
    def solve(folder, steps, hook):
        w, goal, calls = keras.Variable(0.0), keras.Variable(1.0, trainable=False), []

        def move_the_goal(number, logs):
            calls.append(1)
            goal.assign(5.0 if len(calls) >= 20 else 1.0)

        optimizer, callbacks = opt.LBFGS(), [LambdaCallback(**{hook: move_the_goal})]
        options = {"callbacks": callbacks, "checkpoint_dir": folder, "jit_compile": False}
        bookopt.minimize(lambda: ops.square(w - goal), [w], optimizer, steps, **options)
        return float(w.numpy()), int(optimizer.evaluations.numpy())

    assert solve(None, 25, "on_train_batch_end")[0] == pytest.approx(5.0)
    solve(tmp_path, 10, "on_epoch_end")
    assert solve(tmp_path, 15, "on_epoch_end") == solve(None, 15, "on_epoch_end")


def test_a_standstill_keeps_the_validation_schedule():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(opt.LBFGS(), "mse")
    validation = {"validation_data": regression(20, seed=1), "validation_freq": 40}
    hook = LambdaCallback(on_epoch_end=lambda epoch, logs: None)
    assert len(fit(model, None, epochs=80, callbacks=[hook], **validation)["val_loss"]) == 2


class OneBatchTwice(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.ones((4, 4), "float32"), np.ones((4, 1), "float32")


def test_a_py_dataset_goes_on_after_an_epoch_that_the_optimizer_cut_short():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(opt.LBFGS(), "mse")
    push = LambdaCallback(on_epoch_end=lambda *_: model.weights[1].assign([3.0]))
    model.set_weights([np.zeros((4, 1)), np.ones(1)])
    assert len(fit(model, None, OneBatchTwice(), epochs=8, callbacks=[push])["loss"]) == 8
