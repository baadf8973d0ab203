"""The result does not depend on the number of replicas."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    FIRST_ORDER,
    SECOND_ORDER,
    assert_same_weights,
    classification,
    network,
    regression,
)
from recipe_helpers import IRIS, write

import keras_bookopt as bookopt
from keras_bookopt import backend
from keras_bookopt.backend.tensorflow.distribute import replicas as replica_variables
from keras_bookopt.backend.tensorflow.distribute import strategies
from keras_bookopt.compat.tf_distribute import replica_view

OURS, STOCK = bookopt.layers, keras.layers


def scope(replicas):
    return backend.devices.scope(strategies.mirrored(replicas) if replicas else None)


def noisy(optimizer, **options):
    return network(optimizer, OURS.BatchNorm(), OURS.Dropout(keep_prob=0.8, seed=1), **options)


def assert_alike(build, *data, counts=(2,), fit=bookopt.fit, **options):
    """Returns the last history."""
    results = []
    for replicas in (0, *counts):
        keras.utils.set_random_seed(0)
        with scope(replicas):
            model = build()
        results.append((model, fit(model, *data, verbose=0, **options)))
    for model, history in results[1:]:
        assert_same_weights(model, results[0][0], atol=1e-9)
        for name, values in results[0][1].history.items():
            np.testing.assert_allclose(history.history[name], values, rtol=1e-6)
        for weight in model.weights:
            first, *others = weight.value.values
            assert all((other.numpy() == first.numpy()).all() for other in others)
    return history


def ten_steps(optimizer, counts):
    settings = {"global_clipnorm": 0.3} if optimizer in FIRST_ORDER else {}
    options = {"batch_size": 30, "epochs": 2, "seed": 0, "jit_compile": False}
    assert_alike(lambda: noisy(optimizer(**settings)), *regression(135), counts=counts, **options)


def test_a_stream_of_many_batch_sizes(float64):
    x, y = map(tf.constant, regression(12))
    data = tf.data.Dataset.range(3, 12).map(lambda rows: (x[:rows], y[:rows]))
    assert_alike(lambda: noisy(bookopt.optimizers.SGD()), data, seed=0, jit_compile=False)


# Each compiles for every replica, so the default run takes one optimizer of each kind.
@pytest.mark.parametrize(("name", "replicas"), [("Nadam", 4), ("NewtonCG", 2)])
def test_ten_steps_with_dropout_batch_norm_clipping_and_a_short_batch(float64, name, replicas):
    ten_steps(getattr(bookopt.optimizers, name), [replicas])


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", FIRST_ORDER + SECOND_ORDER)
def test_ten_steps_of_every_optimizer(float64, optimizer):
    ten_steps(optimizer, [2, 4])


@pytest.mark.internals
def test_five_rows_in_batches_of_four_with_keras_parts_and_xla(float64):
    def build():
        counts = keras.metrics.TruePositives(name="hits")
        hidden = [STOCK.Dense(3, kernel_regularizer="l2"), STOCK.BatchNormalization()]
        model = keras.Sequential([keras.Input((4,)), *hidden, STOCK.Dense(1, "sigmoid")])
        loss = keras.losses.BinaryCrossentropy(reduction="sum")
        model.compile(keras.optimizers.Adam(0.01, 0.5, epsilon=1e-3), loss, metrics=[counts])
        return model

    x, y = regression(5)
    data = x, (y > 0).astype(float)
    options = {"sample_weight": np.arange(1.0, 6), "validation_data": data, "seed": 0}
    assert assert_alike(build, *data, batch_size=4, epochs=2, **options).plan == "xla"


@pytest.mark.internals
def test_masked_sequences_and_added_losses(float64):
    class Penalty(STOCK.Layer):
        supports_masking = True

        def call(self, x):
            self.add_loss(keras.ops.mean(x * x))
            return x

    def build():
        layers = [STOCK.Embedding(5, 3, mask_zero=True), Penalty(), STOCK.Dense(5, "softmax")]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        model.compile(bookopt.optimizers.AdaGrad(0.1), "sparse_categorical_crossentropy")
        return model

    x = np.array([[1, 0, 0], [2, 0, 0], [1, 2, 3], [4, 4, 4], [3, 1, 0], [2, 2, 1], [1, 0, 0]])
    assert_alike(build, x, x[:, ::-1], batch_size=4, seed=0, jit_compile=True)


@pytest.mark.parametrize("name", ["BFGS", "LevenbergMarquardt"])
@pytest.mark.internals
def test_second_order_in_stock_fit(float64, name):
    def build():
        return bookopt.attach(network(getattr(bookopt.optimizers, name)()))

    assert_alike(build, *regression(61), epochs=3, fit=lambda m, *a, **k: m.fit(*a, **k))


@pytest.mark.parametrize("goal_replicas", [2, 0])
def test_minimize_on_mirrored_variables(goal_replicas):
    with scope(goal_replicas):
        goal = keras.Variable([1.0, 1.0], trainable=False)
    with scope(2):
        w = keras.Variable([0.0, 0.0])
        bookopt.minimize(
            lambda: keras.ops.sum((w - goal) ** 2), [w], bookopt.optimizers.SGD(0.1), 3
        )
    np.testing.assert_allclose([copy.numpy() for copy in w.value.values], 1 - 0.8**3, rtol=1e-6)


def test_a_layer_that_mixes_rows_gets_the_whole_batch(float64):
    def build():
        return network(
            bookopt.optimizers.SGD(0.1), STOCK.Lambda(lambda x: x - keras.ops.mean(x, 0))
        )

    with pytest.warns(UserWarning, match="depend on the other rows"):
        assert_alike(build, *regression(32), seed=0, jit_compile=False)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.internals
def test_an_overflow_on_the_second_replica_makes_both_skip(ours):
    keras.config.set_dtype_policy("mixed_float16")
    with scope(2):
        model = keras.Sequential([keras.Input((1,)), STOCK.Dense(1, kernel_initializer="ones")])
        scaler = keras.optimizers.LossScaleOptimizer(bookopt.optimizers.SGD(), initial_scale=16.0)
        model.compile(scaler, "mse")
    data = np.array([[0.1], [200.0]]), np.zeros((2, 1))
    options = {"batch_size": 2, "shuffle": False, "verbose": 0}
    bookopt.fit(model, *data, **options) if ours else model.fit(*data, **options)
    assert [copy.numpy().item() for copy in model.weights[0].value.values] == [1, 1]
    assert not ours or scaler.dynamic_scale.numpy() == 8


def test_divergence_leaves_every_replica_finite():
    with scope(2):
        model = network(bookopt.optimizers.SGD(1e6))
    with pytest.warns(RuntimeWarning, match="diverged"):
        bookopt.fit(model, *regression(64), batch_size=4, verbose=0, jit_compile=False)
    assert all(np.isfinite(copy).all() for w in model.weights for copy in w.value.values)


@pytest.mark.internals
def test_a_run_resumes_on_another_number_of_replicas(tmp_path):
    recipe = write(tmp_path, IRIS.replace("- relu", "- batch_norm\n  - dropout: {keep_prob: 0.8}"))

    def train(out, *overrides):
        fixed = ["dtype=float64", "train.batch_size=40"]
        return bookopt.train(recipe, tmp_path / out, [*fixed, *overrides], verbose=False)

    whole = train("whole")
    assert train("parts", "train.epochs=1", "distribute.mirrored.devices=2").result["replicas"] == 2
    parts = train("parts")
    assert_same_weights(parts.model, whole.model, atol=1e-9)
    assert parts.metrics == pytest.approx(whole.metrics)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("distribute.mirrored.devices=[gpu:7]", "GPU:7 is missing"),
        ("distribute.mirrored.devices=9", "CPU:4 is missing"),
        ("distribute=mirored", "Did you mean 'mirrored'"),
        ("distribute.mirrored.device=2", "Did you mean 'devices'"),
        ("distribute=multi_worker", "set TF_CONFIG"),
    ],
)
def test_a_strategy_that_cannot_be_had_is_refused(tmp_path, monkeypatch, override, message):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(bookopt.InputError, match=message):
        bookopt.train(write(tmp_path), tmp_path / "run", [override])


def test_an_optimizer_from_outside_the_scope_is_refused():
    optimizer = bookopt.optimizers.SGD()
    with scope(2):
        model = network(optimizer)
    with pytest.raises(ValueError, match="scope"):
        bookopt.fit(model, *regression(), verbose=0)


@pytest.mark.internals
def test_the_tpus_way_to_its_variables_works_on_cpu(float64, monkeypatch):
    monkeypatch.setattr(replica_variables.Replica, "_own_copy", lambda _, v: replica_view(v))
    build = lambda: noisy(bookopt.optimizers.Adam(epsilon=1e-3), outputs=3)  # noqa: E731
    assert_alike(build, *classification(12), batch_size=6, seed=0)


def test_self_check():
    found = bookopt.self_check("{mirrored: {devices: 2}}", ["nesterov"])
    assert found.passed
    assert "2 replicas agrees" in found.summary()
