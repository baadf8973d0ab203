import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import keras_bookopt as bookopt
from keras_bookopt.layers import BatchNorm, Dropout

RNG = np.random.default_rng(0)


def standardised(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@given(shape=st.lists(st.integers(2, 5), min_size=2, max_size=4), data=st.data())
def test_training_follows_the_formula_on_any_axis(shape, data):
    axis = data.draw(st.integers(1, len(shape) - 1))
    x = np.random.default_rng(0).normal(3, 2, shape)
    layer = BatchNorm(axis=axis, epsilon=0.3, dtype="float64")
    layer.build(shape)
    gamma, beta = np.arange(1.0, shape[axis] + 1), np.arange(shape[axis]) / 3
    layer.gamma.assign(gamma)
    layer.beta.assign(beta)
    others = tuple(a for a in range(len(shape)) if a != axis)
    gamma, beta = np.expand_dims(gamma, others), np.expand_dims(beta, others)
    expected = gamma * standardised(x, others, 0.3) + beta
    np.testing.assert_allclose(layer(x, training=True), expected, atol=1e-12)
    np.testing.assert_allclose(layer(x), expected, atol=1e-12)


def test_gradients_pass_through_the_mean_and_the_variance():
    x, upstream = RNG.normal(size=(2, 6, 3))
    tensor = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(tensor)
        y = BatchNorm(dtype="float64")(tensor, training=True)
    z = standardised(x, 0)
    expected = (upstream - upstream.mean(0) - z * (upstream * z).mean(0)) / np.sqrt(x.var(0) + 1e-5)
    np.testing.assert_allclose(
        tape.gradient(y, tensor, tf.constant(upstream)), expected, atol=1e-12
    )


def test_moving_averages_are_weighted_means_of_the_batches():
    batches = RNG.normal(size=(4, 8, 2))
    layer = BatchNorm(momentum=0.7, dtype="float64")
    for batch in batches:
        layer(batch, training=True)
    weights = 0.7 ** np.arange(3, -1, -1)
    np.testing.assert_allclose(layer.moving_mean, np.average(batches.mean(1), 0, weights))
    np.testing.assert_allclose(layer.moving_variance, np.average(batches.var(1), 0, weights))


def test_inference_agrees_after_ten_steps_on_features_of_mean_100():
    x = RNG.normal(100, 1, (2560, 3)).astype("float32")
    layer = BatchNorm()
    for batch in np.split(x, 10):
        layer(batch, training=True)
    np.testing.assert_allclose(layer(x), standardised(x.astype(float), 0), atol=0.1)


def test_a_deep_sigmoid_network_validates_as_it_trains():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    model = keras.Sequential([keras.Input((64,))])
    for _ in range(20):
        for layer in (keras.layers.Dense(64), BatchNorm(), keras.layers.Activation("sigmoid")):
            model.add(layer)
    model.add(keras.layers.Dense(10, "softmax"))
    model.compile(
        bookopt.optimizers.Adam(), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    history = bookopt.fit(
        model,
        x[order] / 16,
        y[order],
        batch_size=56,
        epochs=10,
        validation_split=397 / 1797,
        seed=0,
        jit_compile=False,
        verbose=0,
    ).history
    assert model.optimizer.iterations.numpy() == 250
    assert history["accuracy"][-1] > 0.7
    assert history["val_accuracy"][-1] > history["accuracy"][-1] - 0.05


@pytest.mark.parametrize("axis", [-1, 1])
def test_padding_is_left_out_of_the_statistics(axis):
    x = RNG.normal(size=(3, 5, 2)).astype("float32")
    mask = np.arange(5) < np.array([[5], [2], [3]])
    padded = np.moveaxis(np.where(mask[..., None], x, 1e6), -1, axis)
    layer = BatchNorm(axis=axis)
    y = np.moveaxis(layer(padded, training=True, mask=mask), axis, -1)
    np.testing.assert_allclose(y[mask], standardised(x[mask], 0), atol=1e-5)
    layer(padded, training=True, mask=mask & False)
    np.testing.assert_allclose(layer.moving_mean, x[mask].mean(0), atol=1e-6)


def test_a_frozen_layer_uses_and_keeps_its_statistics():
    layer = BatchNorm(trainable=False)
    x = RNG.normal(5, 1, (8, 2)).astype("float32")
    np.testing.assert_allclose(layer(x, training=True), x, rtol=1e-4)
    np.testing.assert_array_equal(layer.moving_mean, 0)


def test_statistics_are_float32_under_float16():
    x = RNG.normal(0, 3000, (64, 2)).astype("float16")
    y = BatchNorm(dtype="mixed_float16")(x, training=True)
    assert y.dtype == tf.float16
    np.testing.assert_allclose(y, standardised(x.astype(float), 0), atol=2e-3)


def test_replicas_share_their_statistics(two_replicas):
    with two_replicas.scope():
        layer = BatchNorm()
        layer.build((None, 1))
    shards = two_replicas.experimental_distribute_values_from_function(
        lambda context: tf.constant([[1.0], [2.0]]) + 2 * context.replica_id_in_sync_group
    )
    two_replicas.run(lambda x: layer(x, training=True), (shards,))
    assert (layer.moving_mean.numpy(), layer.moving_variance.numpy()) == pytest.approx((2.5, 1.25))


def test_config_round_trip():
    layer = BatchNorm(axis=1, center=False, gamma_regularizer="l2", gamma_constraint="non_neg")
    assert BatchNorm.from_config(layer.get_config()).get_config() == layer.get_config()


@pytest.mark.parametrize("batch_size", [7, 1000, "dataset"])
def test_the_exact_pass_gives_population_statistics_with_dropout_off(batch_size, float64):
    x = np.sort(RNG.normal(2, 3, (50, 3)), axis=0)
    first, second, frozen = BatchNorm(), BatchNorm(), BatchNorm(trainable=False)
    dense = keras.layers.Dense(4, "relu")
    model = keras.Sequential(
        [keras.Input((3,)), first, Dropout(keep_prob=0.5), dense, second, frozen]
    )
    if batch_size == "dataset":
        bookopt.recompute_batch_norm(model, tf.data.Dataset.from_tensor_slices((x, x)).batch(8))
    else:
        bookopt.recompute_batch_norm(model, x, batch_size)
    hidden = np.maximum(0.5 * standardised(x, 0) @ dense.kernel.numpy(), 0)
    for layer, inputs in ((first, x), (second, hidden)):
        np.testing.assert_allclose(layer.moving_mean, inputs.mean(0), atol=1e-12)
        np.testing.assert_allclose(layer.moving_variance, inputs.var(0), atol=1e-12)
    np.testing.assert_array_equal(frozen.moving_variance, 1)


def test_a_short_batch_counts_for_little():
    x, layer = RNG.normal(size=(33, 2)).astype("float32"), BatchNorm()
    for batch in (x[:32], x[32:]) * 5:
        layer(batch, training=True)
    np.testing.assert_allclose(layer.moving_variance, x.var(0), rtol=0.15)
