"""What `bookopt.fit` does when the numbers stop being finite."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_weights, classification, network, regression

import keras_bookopt as bookopt
from keras_bookopt.optimizers import SGD, Adam


@pytest.mark.parametrize(
    ("batch_size", "options"),
    [(1, {}), (1, {"jit_compile": False}), (1, {"eager": True}), (1, {"stream": True}), (30, {})],
)
def test_divergence_leaves_the_last_finite_weights(batch_size, options):
    # Each step takes w to -2w, so the loss w^2 / 2 overflows after a known number of them.
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense])
    options = dict(options)
    model.compile(SGD(1.5), "mse", run_eagerly=options.pop("eager", False))
    data = np.ones((30, 1), "float32"), np.zeros((30, 1), "float32")
    if options.pop("stream", False):
        data = (tf.data.Dataset.from_tensor_slices(data).batch(1),)
    with pytest.warns(RuntimeWarning, match="diverged"):
        history = bookopt.fit(model, *data, batch_size=batch_size, epochs=100, verbose=0, **options)
    # (2^64)^2 overflows float32; so does a sum of 30 times (2^62)^2.
    steps = 64 if batch_size == 1 else 62
    assert history.status == "diverged"
    assert model.optimizer.iterations.numpy() == steps
    assert dense.kernel.numpy() == pytest.approx(2.0**steps, rel=1e-4)
    assert ("step 5 of epoch 3" if batch_size == 1 else "step 1 of epoch 63") in history.message
    assert len(history.epoch) == (2 if batch_size == 1 else 62)
    assert np.isfinite(history.history["loss"]).all()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_nan_input_is_named_before_training(jit_compile):
    x, y = regression()
    x[37, 2] = np.nan
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)]
    )
    model.compile(Adam(), "mse")
    before = model.get_weights()
    with pytest.raises(ValueError, match="`x` has a NaN or an infinity in row 37"):
        bookopt.fit(model, x, y, jit_compile=jit_compile, verbose=0)
    with pytest.raises(ValueError, match="validation `x` has a NaN or an infinity in row 37"):
        bookopt.fit(model, *regression(), validation_data=(x, y), verbose=0)
    assert_same_weights(model, before, atol=0)


def test_a_nan_in_a_stream_is_named_when_it_arrives():
    x, y = regression()
    y[37] = np.inf
    model = network(Adam())
    with pytest.warns(RuntimeWarning, match="step 4 of epoch 1.*Row 7 of that batch's `y`"):
        bookopt.fit(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(10), verbose=0)
    assert model.optimizer.iterations.numpy() == 3


def test_a_loss_that_masks_missing_targets_may_have_them():
    def masked(y, prediction):
        return keras.ops.where(keras.ops.isnan(y), 0.0, (keras.ops.nan_to_num(y) - prediction) ** 2)

    x, y = regression()
    y[::5] = np.nan
    history = bookopt.fit(network(Adam(), loss=masked), x, y, validation_split=0.2, verbose=0)
    assert history.status == "max_steps"


def test_a_label_out_of_range_is_an_error_and_not_divergence():
    x, y = classification()
    y[20] = 7
    model = network(SGD(), outputs=3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 7"):
        bookopt.fit(model, x, y, verbose=0)
    assert all(np.isfinite(w).all() for w in model.get_weights())


def test_a_metric_may_be_nan():
    model = network(Adam(), metrics=[lambda y, prediction: prediction * np.nan])
    assert bookopt.fit(model, *regression(), epochs=2, verbose=0).status == "max_steps"


def test_bad_validation_labels_and_assertions_are_not_swallowed():
    x, y = classification()
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 3"):
        bookopt.fit(network(SGD(), outputs=3), x, y, validation_data=(x, y + 1), verbose=0)

    def positive(h):
        tf.debugging.assert_positive(h, message="not positive")
        return h

    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        bookopt.fit(network(SGD(), keras.layers.Lambda(positive)), *regression(), verbose=0)


def test_a_nan_among_batches_of_many_sizes_is_found_and_undone():
    batches = [regression(rows, seed=rows) for rows in range(2, 12)]
    batches[7][0][5, 1] = np.nan
    model, expected = (network(bookopt.optimizers.SGD()) for _ in range(2))
    expected.set_weights(model.get_weights())
    with pytest.warns(match="step 8 of epoch 1.*Row 5 of that batch's `x`"):
        bookopt.fit(model, (batch for batch in batches), verbose=0, jit_compile=False)
    for batch in batches[:7]:
        expected.train_on_batch(*batch)
    assert_same_weights(model, expected)
