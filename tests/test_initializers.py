import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import keras_bookopt as bookopt
from keras_bookopt.initializers import FanInUniform, Sparse


@pytest.mark.parametrize("shape", [(100, 80), (5, 5, 4, 80)])
def test_fan_in_uniform(shape):
    weights = np.ravel(FanInUniform(seed=0)(shape))
    assert abs(weights).max() <= 0.1
    assert stats.kstest(weights, stats.uniform(-0.1, 0.2).cdf).pvalue > 0.001


@given(shape=st.lists(st.integers(1, 9), min_size=2, max_size=4), nonzero=st.integers(1, 20))
def test_sparse_gives_each_unit_exactly_k_weights(shape, nonzero):
    weights = np.reshape(Sparse(nonzero, seed=0)(shape), (-1, shape[-1]))
    np.testing.assert_array_equal(np.count_nonzero(weights, 0), min(nonzero, len(weights)))


def test_sparse_weights_are_normal_and_spread_over_the_inputs():
    weights = np.array(Sparse(10, stddev=0.5, seed=0)((50, 1000)))
    assert stats.kstest(weights[weights != 0], stats.norm(0, 0.5).cdf).pvalue > 0.001
    assert stats.chisquare(np.count_nonzero(weights, 1)).pvalue > 0.001


@pytest.mark.parametrize("initializer", [FanInUniform(seed=3), Sparse(2, 0.1, seed=3)])
def test_config_round_trip(initializer):
    copy = keras.initializers.deserialize(keras.initializers.serialize(initializer))
    np.testing.assert_array_equal(copy((5, 4)), initializer((5, 4)))


def test_unit_variance_holds_at_every_depth():
    dense = [keras.layers.Dense(20, "relu") for _ in range(12)]
    front = [keras.Input((6, 6, 1)), keras.layers.Conv2D(2, 3), keras.layers.Flatten()]
    model = keras.Sequential([*front, *dense])
    x = np.random.default_rng(0).normal(0, 30, (64, 6, 6, 1)).astype("float32")
    bookopt.initialize_unit_variance(model, x)
    h = np.reshape(model.layers[0](x), (64, -1))
    assert h.var() == pytest.approx(1, rel=1e-4)
    for layer in dense:
        z = h @ layer.kernel.numpy() + layer.bias.numpy()
        assert z.var() == pytest.approx(1, rel=1e-4)
        h = np.maximum(z, 0)
    np.testing.assert_allclose(model(x), h, atol=1e-4)


LABELS = np.repeat([0, 1, 2], [9000, 900, 100])


@pytest.mark.parametrize(
    ("activation", "y", "expected"),
    [
        ("softmax", LABELS, [0.9, 0.09, 0.01]),
        ("softmax", LABELS[:, None], [0.9, 0.09, 0.01]),
        ("softmax", np.eye(3)[LABELS], [0.9, 0.09, 0.01]),
        ("sigmoid", LABELS == 1, [0.09]),
        (None, np.array([[1.0, 10.0], [3.0, 30.0]]), [2, 20]),
    ],
)
def test_the_output_bias_predicts_the_marginals(activation, y, expected):
    layer = keras.layers.Dense(len(expected), activation)
    layer.build((None, 2))
    bookopt.initialize_output_bias(layer, y)
    np.testing.assert_allclose(layer(np.zeros((1, 2)))[0], expected, atol=1e-4)


def test_the_output_bias_of_logits_stays_finite_for_an_absent_class():
    layer = keras.layers.Dense(4)
    layer.build((None, 2))
    bookopt.initialize_output_bias(layer, LABELS, activation="softmax")
    assert np.isfinite(layer.bias).all()
    np.testing.assert_allclose(special.softmax(layer.bias), [0.9, 0.09, 0.01, 0], atol=2e-4)
    with pytest.raises(ValueError, match="from 0 to 3"):
        bookopt.initialize_output_bias(layer, LABELS + 5, activation="softmax")
