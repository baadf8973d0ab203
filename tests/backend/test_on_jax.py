"""The JAX backend, without TensorFlow: `KERAS_BACKEND=jax pytest tests/backend/test_on_jax.py`."""

import keras
import numpy as np
import pytest
import scipy.sparse
from helpers import SECOND_ORDER, assert_same_weights, classification, network, regression
from keras import ops
from recipe_helpers import write

import keras_bookopt as bookopt

pytestmark = pytest.mark.skipif(keras.config.backend() != "jax", reason="KERAS_BACKEND is not jax")


def noisy(optimizer, **options):
    layers = bookopt.layers.BatchNorm(), bookopt.layers.Dropout(keep_prob=0.8, seed=1)
    return network(optimizer, *layers, **options)


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_fit_equals_stock_fit(jit_compile):
    x, y = classification()
    ours, stock = (
        noisy(bookopt.optimizers.Nesterov(), outputs=3, metrics=["accuracy"]) for _ in "ab"
    )
    options = {
        "batch_size": 16,
        "epochs": 2,
        "shuffle": False,
        "verbose": 0,
        "validation_split": 0.2,
    }
    history = bookopt.fit(ours, x, y, jit_compile=jit_compile, **options).history
    for name, values in stock.fit(x, y, **options).history.items():
        np.testing.assert_allclose(history[name], values, rtol=1e-4)
    assert_same_weights(ours, stock)


def test_a_generator_equals_its_arrays():
    x, y = regression(48)
    streamed, whole = (network(keras.optimizers.Adam()) for _ in "ab")
    bookopt.fit(streamed, (b for b in zip(np.split(x, 6), np.split(y, 6), strict=True)), verbose=0)
    bookopt.fit(whole, x, y, batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(streamed, whole)


@pytest.mark.parametrize("optimizer", SECOND_ORDER)
def test_linear_regression_has_its_closed_form(float64, optimizer):
    x, y = regression()
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(optimizer(), "mse")
    history = bookopt.fit(model, x, y, epochs=200, verbose=0)
    assert (history.status, history.plan) == ("converged", "xla")
    np.testing.assert_allclose(model.get_weights()[0], np.linalg.lstsq(x, y)[0], atol=1e-10)


def test_attach_equals_fit_and_gradients_are_reused(float64):
    ours, stock = (noisy(bookopt.optimizers.LBFGS()) for _ in "ab")
    bookopt.fit(ours, *regression(), epochs=4, verbose=0)
    bookopt.attach(stock).fit(*regression(), epochs=4, verbose=0)
    assert_same_weights(ours, stock, atol=1e-9)
    plain = network(bookopt.optimizers.LBFGS())
    bookopt.fit(plain, *regression(), epochs=30, verbose=0)
    assert plain.optimizer.evaluations.numpy() < 50


@pytest.mark.parametrize("name", ["SSBroyden", "LevenbergMarquardt", "Momentum"])
def test_a_function_follows_its_resampled_variables(float64, name):
    w, goal = keras.Variable([0.0, 0.0]), keras.Variable([1.0, 2.0], trainable=False)
    result = bookopt.least_squares(
        lambda: ops.sinh(w - goal),
        [w],
        getattr(bookopt.optimizers, name)(),
        1000,
        resample=lambda: goal.assign([2.0, 1 / 3]),
        resample_every=100,
    )
    np.testing.assert_allclose(w.numpy(), [2, 1 / 3], atol=1e-10)
    assert result.loss < 1e-20


def test_divergence_keeps_the_last_finite_weights():
    model = network(bookopt.optimizers.SGD(1e6))
    with pytest.warns(RuntimeWarning, match="diverged"):
        bookopt.fit(model, *regression(64), batch_size=4, verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_recipe_extends_exactly_and_predicts(tmp_path):
    def train(out, *overrides):
        return bookopt.train(write(tmp_path), tmp_path / out, overrides, verbose=False)

    train("parts", "train.epochs=1")
    run = train("parts")
    assert run.result["weights_sha256"] == train("whole").result["weights_sha256"]
    assert len(bookopt.predict(run, [[5, 3, 1, 1]])) == 1
    with pytest.raises(bookopt.InputError, match="KERAS_BACKEND=tensorflow"):
        train("other", "distribute=mirrored")


def test_an_export_that_needs_tensorflow_says_so(tmp_path):
    run = bookopt.train("penguins", tmp_path / "run", ["train.epochs=1"], verbose=False)
    with pytest.raises(bookopt.InputError, match="KERAS_BACKEND=tensorflow"):
        bookopt.export(run)


def test_scipy_sparse_inputs_equal_dense_ones():
    x, y = regression()
    x[x < 0.5] = 0
    sparse, dense = (network(bookopt.optimizers.Adam()) for _ in "ab")
    bookopt.fit(sparse, scipy.sparse.coo_matrix(x), y, 16, 2, seed=0, verbose=0)
    bookopt.fit(dense, x, y, 16, 2, seed=0, verbose=0)
    assert_same_weights(sparse, dense)


def test_a_variable_outside_the_model_is_followed_and_loss_scaling_works():
    factor, (x, y) = keras.Variable(1.0, trainable=False), regression()
    optimizer = keras.optimizers.LossScaleOptimizer(bookopt.optimizers.SGD(0.0))
    model = network(optimizer, loss=lambda y, p: factor * (y - p) ** 2)
    double = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: factor.assign(2 * factor))
    losses = bookopt.fit(model, x, y, 10, 3, verbose=0, callbacks=[double]).history["loss"]
    np.testing.assert_allclose(losses, np.mean((model(x) - y) ** 2) * np.array([1, 2, 4]), 1e-5)


def test_a_checkpoint_of_another_loss_is_refused(tmp_path):
    def fit(power, epochs):
        model = network(bookopt.optimizers.Adam(), loss=lambda y, p: ops.abs(y - p) ** power)
        return bookopt.fit(model, *regression(), epochs=epochs, verbose=0, checkpoint_dir=tmp_path)

    assert [fit(2, 1).epoch, fit(2, 2).epoch] == [[0], [0, 1]]
    with pytest.raises(bookopt.InputError, match="computes"):
        fit(3, 3)


def test_self_check():
    assert bookopt.self_check(optimizers=["adam"]).passed
