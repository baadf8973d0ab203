import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import network, regression
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.utils import murmurhash3_32

import keras_bookopt as bookopt
from keras_bookopt.layers import BatchNorm, Dropout
from keras_bookopt.support import hashes

ONES = np.ones((400, 500), "float32")


def draw(layer, x=ONES):
    return np.array(layer(x, training=True))


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4.5 / np.sqrt(a.size)


@given(st.integers(0, 2**32 - 1))
def test_the_mixer_is_murmurhash3s_finalizer(word):
    assert hashes.mix(tf.constant(word, tf.uint32)) == murmurhash3_32(b"", word, positive=True)


@given(keep_prob=st.floats(0.01, 0.99), seed=st.integers(0, 2**31 - 1))
def test_training_keeps_the_right_share_and_does_not_rescale(keep_prob, seed):
    mask = draw(Dropout(keep_prob=keep_prob, seed=seed))
    assert set(np.unique(mask)) == {0, 1}
    assert stats.binomtest(int(mask.sum()), mask.size, keep_prob).pvalue > 1e-5


@pytest.mark.parametrize("seed", range(3))
def test_masks_look_independent_along_every_axis(seed):
    layer = Dropout(keep_prob=0.5, seed=seed)
    signs = np.stack([2 * draw(layer) - 1 for _ in range(8)])
    for axis in range(3):
        for lag in (1, 2, 3):
            assert_uncorrelated(signs, np.roll(signs, lag, axis))
        sums = signs.sum(axis).ravel()
        statistic = (sums**2).sum() / signs.shape[axis]
        assert abs(statistic - sums.size) < 4.5 * np.sqrt(2 * sums.size)
    # The four corners of a rectangle have hash inputs that cancel under xor.
    corners = signs[:, ::2, ::2] * signs[:, 1::2, ::2] * signs[:, ::2, 1::2] * signs[:, 1::2, 1::2]
    assert abs(corners.mean()) < 4.5 / np.sqrt(corners.size)
    octets = np.packbits(signs > 0).ravel()
    assert stats.chisquare(np.bincount(octets)).pvalue > 1e-4


def test_compiled_calls_and_layers_differ_but_a_seed_repeats():
    def sequence(seed, wrap):
        layer = Dropout(keep_prob=0.5, seed=seed)
        call = wrap(lambda x: layer(x, training=True))
        return [call(ONES).numpy() for _ in range(2)]

    xla = tf.function(jit_compile=True)
    drawn = [mask for seed in (0, 1, None, None) for mask in sequence(seed, xla)]
    for a, b in itertools.combinations(drawn, 2):
        assert_uncorrelated(a, b)
    any_shape = tf.function(input_signature=[tf.TensorSpec([None, None])])
    for wrap in (xla, any_shape, lambda f: f):
        np.testing.assert_array_equal(sequence(0, wrap), drawn[:2])


def test_inference_scales_and_the_inverted_form_does_not():
    np.testing.assert_allclose(Dropout(keep_prob=0.8)(ONES), 0.8)
    inverted = Dropout(keep_prob=0.8, inverted=True)
    np.testing.assert_array_equal(inverted(ONES), 1)
    np.testing.assert_allclose(np.unique(draw(inverted)), [0, 1.25])
    np.testing.assert_array_equal(draw(Dropout(keep_prob=1)), 1)


def test_inference_is_exact_in_float64(float64):
    assert Dropout(keep_prob=0.1)(np.ones((1, 1))).numpy() == 0.1


def test_noise_shape_shares_a_mask():
    x = np.ones((6, 7, 50), "float32")
    for noise_shape, shared in [((1, None, None), 0), ((None, 1, 50), 1), ((7, 50), 0)]:
        mask = draw(Dropout(keep_prob=0.5, noise_shape=noise_shape), x)
        assert [bool(np.ptp(mask, axis).any()) for axis in range(3)] == [
            a != shared for a in range(3)
        ]
    with pytest.raises(ValueError, match="does not fit"):
        draw(Dropout(keep_prob=0.5, noise_shape=(3, 50)), x)


@pytest.mark.parametrize("call", [lambda: Dropout(0.2), lambda: Dropout(rate=0.2), Dropout])
def test_a_ported_rate_is_refused(call):
    with pytest.raises(TypeError, match="keep_prob"):
        call()


@pytest.mark.parametrize("keep_prob", [0, 1.5, "half"])
def test_keep_prob_must_be_a_probability(keep_prob):
    with pytest.raises(ValueError, match="keep_prob"):
        Dropout(keep_prob=keep_prob)


def test_weights_of_a_stock_model_load(tmp_path):
    stock = network("sgd", keras.layers.Dropout(0.5))
    stock.fit(*regression(), verbose=0)
    stock.save_weights(tmp_path / "stock.weights.h5")
    ours = network("sgd", Dropout(keep_prob=0.5, inverted=True))
    ours.optimizer.build(ours.trainable_weights)
    ours.load_weights(tmp_path / "stock.weights.h5")
    x, _ = regression()
    np.testing.assert_array_equal(ours(x), stock(x))


def test_the_ensemble_of_a_linear_model_has_the_closed_form_mean_and_spread():
    model = keras.Sequential([keras.Input((4,)), Dropout(keep_prob=0.7), keras.layers.Dense(2)])
    x, _ = regression(5)
    kernel = model.get_weights()[0]
    mean, std = bookopt.predict_ensemble(model, x, samples=3000)
    expected_std = np.sqrt(0.7 * 0.3 * x**2 @ kernel**2)
    np.testing.assert_array_less(abs(mean - 0.7 * x @ kernel), 4 * expected_std / np.sqrt(3000))
    np.testing.assert_allclose(std, expected_std, rtol=0.05)


def test_the_ensemble_ignores_batching_and_leaves_the_model_alone():
    model = network("sgd", BatchNorm(), Dropout(keep_prob=0.5))
    x, _ = regression(20)
    before, prediction = [v.numpy() for v in model.variables], model(x)
    whole = bookopt.predict_ensemble(model, x, 5)
    backwards = bookopt.predict_ensemble(model, x[::-1], 5, batch_size=3)
    np.testing.assert_allclose(backwards.mean[::-1], whole.mean, atol=1e-6)
    assert not np.allclose(bookopt.predict_ensemble(model, x, 5, seed=1).mean, whole.mean)
    np.testing.assert_equal([v.numpy() for v in model.variables], before)
    np.testing.assert_array_equal(model(x), prediction)
    with pytest.raises(ValueError, match="no keras_bookopt.layers.Dropout"):
        bookopt.predict_ensemble(network("sgd"), x)
