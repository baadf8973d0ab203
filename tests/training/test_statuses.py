"""A true status is not lost, and a run does not end while its objective may still change."""

import keras
import numpy as np
import pytest
from helpers import network, regression

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt
from keras_bookopt.callbacks import EarlyStopping


def fit(optimizer, callback, epochs):
    x, y = regression(16)
    options = {"validation_data": (x, y + 3), "callbacks": [callback], "verbose": 0, "seed": 0}
    return bookopt.fit(network(optimizer), x, y, epochs=epochs, jit_compile=False, **options)


@pytest.mark.parametrize("then", ["restart", "continue"])
def test_a_second_stage_does_not_hide_a_divergence(then):
    with pytest.warns(RuntimeWarning, match="diverged"):
        history = fit(opt.SGD(50.0), EarlyStopping(100, then=then), 60)
    assert history.status == "diverged"
    assert "Then trained" not in history.message
    assert "the best epoch's weights" in history.message


def test_no_extra_epochs_means_none():
    stopping = EarlyStopping(5, then="continue", max_extra_epochs=0)
    assert fit(opt.SGD(), stopping, 3).epoch == [0, 1, 2]


def test_one_epoch_is_singular():
    assert fit(opt.SGD(), keras.callbacks.History(), 1).message == "Ran to the limit of 1 epoch."


@pytest.mark.parametrize("options", [{}, {"gradient_tolerance": 1e-4}])
@pytest.mark.parametrize("attached", [False, True])
def test_lbfgs_waits_for_a_callback_that_changes_the_loss(attached, options):
    """The minimum of (2 - w)^2 + penalty w^2 is at 2 / (1 + penalty)."""
    penalty, x = keras.Variable(0.0, trainable=False), np.ones((8, 1), "float32")
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(opt.LBFGS(**options), lambda y, p: (y - p) ** 2 + penalty * p**2)
    change = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: penalty.assign(float(epoch >= 60))
    )
    train = bookopt.attach(model).fit if attached else lambda *a, **k: bookopt.fit(model, *a, **k)
    history = train(x, 2 * x, epochs=100, verbose=0, callbacks=[change])
    assert dense.kernel.numpy().item() == pytest.approx(1, abs=1e-3)
    assert history.status == "converged"
    assert history.history["loss"][50] == pytest.approx(0, abs=1e-6)
    if not attached:
        assert model.optimizer.iterations.numpy() < 20


def test_callbacks_that_leave_the_loss_alone_let_lbfgs_stop():
    w = keras.Variable(0.0)
    callbacks = [bookopt.callbacks.PassiveCallback(), keras.callbacks.EarlyStopping("loss", 0, 50)]
    result = bookopt.minimize(lambda: (w - 3) ** 2, [w], steps=10**9, callbacks=callbacks)
    assert (result.status, w.numpy()) == ("converged", pytest.approx(3))
