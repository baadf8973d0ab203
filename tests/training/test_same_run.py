"""A checkpoint belongs to a call only if the call computes the same thing."""

import csv
import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import network, regression
from keras import layers, ops

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt

pytestmark = pytest.mark.internals


def fit(model, folder, *data, epochs=2, **options):
    options = {"verbose": 0, "seed": 0, "jit_compile": False, "checkpoint_dir": folder} | options
    return bookopt.fit(model, *(data or regression()), epochs=epochs, **options)


def build(activation=ops.sin, skip=False, base=0.3, quantile=0.1, exponent=0.5, offset=0, slope=1):
    class Power(layers.Layer):
        def call(self, x):
            return (1 + x * x) ** exponent

    class Descent(opt.SGD):
        def rule(self, g, *, lr):
            return (-slope * lr * g,)

    x, frozen, scaling = keras.Input((4,)), layers.Dense(4, trainable=False), layers.Normalization()
    scaling.adapt(regression()[0] + offset)
    fixed = frozen(scaling(x))
    hidden = Power()(activation(layers.Dense(4)(fixed)))
    model = keras.Model(x, layers.Dense(1)(hidden + (x if skip else fixed)))
    frozen.kernel.assign(np.full((4, 4), base))
    model.compile(Descent(), lambda y, p: ops.maximum(quantile * (y - p), (quantile - 1) * (y - p)))
    return model


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, fit(build(), folder).history


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"activation": ops.relu}, "computes"),
        ({"skip": True}, "computes"),
        ({"quantile": 0.11}, "computes"),
        ({"exponent": 0.51}, "computes"),
        ({"slope": 2}, "computes"),
        ({"base": 0.3001}, "frozen weights.*kernel"),
        ({"offset": 0.1}, "frozen weights.*mean"),
    ],
)
def test_another_computation_is_refused_and_the_model_is_left_alone(finished, change, named):
    model = build(**change)
    before = model.get_weights()
    with pytest.raises(bookopt.InputError, match=named):
        fit(model, finished[0])
    np.testing.assert_equal(model.get_weights(), before)


def test_the_same_call_says_that_it_trained_nothing(finished, capsys):
    history = fit(build(), finished[0], verbose=2)
    assert history.history == finished[1]
    assert "Nothing was trained" in history.message
    assert "Nothing was trained" in capsys.readouterr().out


def test_an_upgrade_that_rewrites_configs_and_rounds_otherwise_resumes(tmp_path, monkeypatch):
    def model(rounding):
        return network(opt.Adam(), layers.Lambda(lambda h: h * (1 + rounding)))

    fit(model(0), tmp_path)
    config = layers.Dense.get_config
    monkeypatch.setattr(layers.Dense, "get_config", lambda s: config(s) | {"units": [s.units]})
    monkeypatch.setattr(keras, "__version__", "99.0")
    monkeypatch.setattr(tf, "__version__", "99.0")
    assert fit(model(1e-6), tmp_path, epochs=3).epoch == [0, 1, 2]


def test_a_converged_function_resumes_although_its_gradient_is_only_rounding(tmp_path):
    def solve(loss):
        w = keras.Variable([0.0, 0.0], dtype="float64")
        return bookopt.minimize(lambda: loss(w), [w], checkpoint_dir=tmp_path, jit_compile=False)

    assert solve(lambda w: ops.sum((3 * w - 1) ** 2)).status == "converged"
    assert "Nothing" in solve(lambda w: ops.sum((w + w + w - 1) * (3 * w - 1))).message
    with pytest.raises(bookopt.InputError, match="the function computes"):
        solve(lambda w: ops.sum((3 * w - 1) ** 4))  # The same minimum, loss and gradient.


def test_a_layer_with_unseeded_noise_resumes(tmp_path):
    for epochs in (1, 2, 3):
        noise = layers.Lambda(lambda h: h + tf.random.normal(tf.shape(h), stddev=0.1))
        assert len(fit(network(opt.Adam(), noise), tmp_path, epochs=epochs).epoch) == epochs


def test_the_code_of_a_custom_train_step_is_compared(tmp_path):
    def model(power):
        class Custom(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = ops.mean(ops.abs(self(data[0]) - data[1]) ** power)
                self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
                return {"loss": loss}

        custom = Custom([keras.Input((4,)), layers.Dense(1, kernel_initializer="ones")])
        custom.compile(opt.Adam())
        return custom

    fit(model(2), tmp_path)
    assert fit(model(2), tmp_path, epochs=3).history == fit(model(2), None, epochs=3).history
    with pytest.raises(bookopt.InputError, match="computes"):
        fit(model(3), tmp_path, epochs=3)


@pytest.mark.parametrize("kind", ["a loss for each row", "graph only", "metric"])
def test_unusual_losses_and_metrics_are_compared(kind, tmp_path):
    def train(power, epochs):
        def error(y, p):
            scale = tf.gradients(p**2, p)[0] if kind == "graph only" else 1.0
            return ops.abs(scale * (y - p)) ** power

        class ByRow(keras.Loss):
            def call(self, y, p):
                return error(y, p)

        loss = {"a loss for each row": ByRow(reduction=None), "graph only": error}.get(kind, "mse")
        model = network(opt.SGD(1e-3), loss=loss, metrics=[error] if kind == "metric" else None)
        return fit(model, tmp_path, epochs=epochs).epoch

    assert [train(2, 1), train(2, 2)] == [[0], [0, 1]]
    with pytest.raises(bookopt.InputError, match="computes"):
        train(1, 3)


def test_text_inputs_are_compared(tmp_path):
    def train(words):
        x = keras.Input((), dtype="string")
        model = keras.Model(x, layers.Embedding(8, 1)(layers.Hashing(8)(x)))
        model.compile(opt.SGD(), "mse")
        return fit(model, tmp_path, tf.constant(words), np.ones(4), batch_size=2, shuffle=False)

    train(list("abcd"))
    assert train(list("abcd")).was_already_finished
    with pytest.raises(bookopt.InputError, match="the text"):
        train(list("abcz"))


def test_a_changed_schedule_is_refused(tmp_path):
    def train(factor):
        scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * factor)
        return fit(network(opt.SGD()), tmp_path, callbacks=[scheduler])

    train(0.9)
    with pytest.raises(bookopt.InputError, match="LearningRateScheduler"):
        train(0.5)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.x[8 * index :][:8], self.y[8 * index :][:8]


STREAMS = {
    "tf.data": lambda x, y: tf.data.Dataset.from_tensor_slices((x, y)).batch(8),
    "shuffled": lambda x, y: tf.data.Dataset.from_tensor_slices((x, y)).shuffle(48, 1).batch(8),
    "generator": lambda x, y: (Batches(x, y)[i % 6] for i in range(1000)),
    "PyDataset": Batches,
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_resumes_exactly_and_other_contents_are_refused(kind, tmp_path):
    x, y = regression(48)

    def train(folder, epochs, y=y, power=2):
        model = network(opt.Adam(0.1), loss=lambda y, p: ops.abs(y - p) ** power)
        steps = 4 if kind in ("tf.data", "generator") else None
        keras.utils.set_random_seed(0)
        return fit(model, folder, STREAMS[kind](x, y), epochs=epochs, steps_per_epoch=steps).history

    train(tmp_path / "parts", 1)
    assert train(tmp_path / "parts", 3) == train(tmp_path / "whole", 3)
    with pytest.raises(bookopt.InputError, match="the training data"):
        train(tmp_path / "parts", 3, y=y[[*range(46), 47, 46]])
    with pytest.raises(bookopt.InputError, match="computes"):
        train(tmp_path / "parts", 3, power=3)


def test_a_stream_that_is_random_resumes_until_it_changes_beyond_its_noise(tmp_path):
    def train(epochs, scale=1, power=2):
        rows = tf.data.Dataset.from_tensor_slices(regression(400)).shuffle(400).batch(50)
        noisy = rows.map(lambda x, y: (scale * x + tf.random.normal(tf.shape(x), stddev=0.1), y))
        model = network(opt.Adam(), loss=lambda y, p: ops.abs(y - p) ** power)
        return fit(model, tmp_path, noisy, epochs=epochs).epoch

    assert [train(1), train(2)] == [[0], [0, 1]]
    with pytest.raises(bookopt.InputError, match="the training data"):
        train(3, scale=2)
    with pytest.raises(bookopt.InputError, match="computes"):
        train(3, power=3)


def test_a_csv_log_keeps_its_earlier_epochs_and_a_path_called_best_does_no_harm(tmp_path):
    for epochs in (1, 3):
        own = keras.callbacks.Callback()
        own.best = pathlib.Path("best.keras")
        callbacks = [own, keras.callbacks.CSVLogger(tmp_path / "log.csv")]
        fit(network(opt.SGD()), tmp_path / "run", epochs=epochs, callbacks=callbacks)
    with (tmp_path / "log.csv").open() as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2"]


def test_a_users_file_among_an_outdated_second_stage_stays(tmp_path):
    def train(epochs):
        stopping = bookopt.callbacks.EarlyStopping(then="restart")
        fit(network(opt.SGD()), tmp_path, epochs=epochs, validation_split=0.2, callbacks=[stopping])

    train(1)
    (stage,) = tmp_path.glob("state-all-data-*")
    (stage / "notes.txt").write_text("mine")
    train(2)
    assert [path.name for path in stage.iterdir()] == ["notes.txt"]


def rare_class(weight):
    def loss(y, p):
        return keras.losses.sparse_categorical_crossentropy(y, p) * ops.where(y == 2, weight, 1.0)

    return network(opt.SGD(), outputs=3, loss=loss)


def clipped(bound):
    class Clip(keras.constraints.Constraint):
        def __call__(self, w):
            return ops.clip(w, -bound, bound)

    return network(opt.SGD(), layers.Dense(2, kernel_constraint=Clip()), outputs=3)


def spared(names):
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=names)
    return network(optimizer, outputs=3)


def pretrained(bias):
    model = network(opt.SGD(), outputs=3)
    model.layers[0].bias.assign(np.full(8, bias))
    return model


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [(rare_class, 1.0, 20.0), (clipped, 5, 50), (spared, [], ["bias"]), (pretrained, 0.1, 0.2)],
)
def test_a_change_that_the_first_batch_does_not_show_is_refused(make, first, second, tmp_path):
    data = regression()[0], np.array([0] * 40 + [1] * 9 + [2])
    for _ in range(2):
        fit(make(first), tmp_path, *data, batch_size=8)
    with pytest.raises(bookopt.InputError, match="another run"):
        fit(make(second), tmp_path, *data, batch_size=8)


def test_a_rate_that_is_set_by_hand_is_not_undone(tmp_path):
    model = network(opt.SGD(0.02))
    for epochs in (1, 2):
        fit(model, tmp_path, epochs=epochs)
    model.optimizer.learning_rate = 1e-4
    with pytest.raises(bookopt.InputError, match="the learning rate"):
        fit(model, tmp_path, epochs=3)


def test_a_function_resumes_from_its_own_start_or_its_result_and_with_its_own_points(tmp_path):
    point = keras.Variable(0.0, trainable=False)

    def solve(start, resample=lambda: point.assign(0.5)):
        w = keras.Variable(start)
        point.assign(0.0)
        options = {"resample": resample, "resample_every": 2, "jit_compile": False}
        options["checkpoint_dir"] = tmp_path
        bookopt.minimize(lambda: (w * w - 1 - point) ** 2, [w], opt.SGD(0.01), 4, **options)
        return float(w.numpy())

    result = solve(-2.0)
    assert solve(-2.0) == solve(result) == result
    with pytest.raises(bookopt.InputError, match="starting values"):
        solve(2.0)
    with pytest.raises(bookopt.InputError, match="`resample`"):
        solve(-2.0, lambda: point.assign(3.0))
