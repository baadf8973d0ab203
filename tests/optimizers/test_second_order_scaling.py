"""The second-order optimizers on weights in very different units."""

import keras
import numpy as np
import pytest
import scipy.optimize
from helpers import SECOND_ORDER
from keras import ops

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt
from keras_bookopt.optimizers.second_order.line_search import LineSearchOptimizer

TIMES = np.linspace(0, 2e-8, 60)
COUNTS = 5e4 * np.exp(-TIMES / 4e-9) + 100 + 100 * np.random.default_rng(0).normal(size=60)
START = [3e4, 8e-9, 0.0]


def variable(values, dtype="float64"):
    return keras.Variable(np.array(values, dtype), dtype=dtype)


def decay_residuals(w, exp=ops.exp):
    return w[0] * exp(-TIMES / w[1]) + w[2] - COUNTS


def scipys_fit():
    units = np.array([1e4, 1e-9, 100])
    fit = scipy.optimize.least_squares(
        lambda w: decay_residuals(w * units, np.exp), START / units, ftol=1e-14, xtol=1e-14
    )
    return fit.x * units, np.mean(fit.fun**2)


def test_minimize_fits_a_decay_in_si_units_from_a_background_of_zero():
    w = variable(START)
    result = bookopt.minimize(lambda: ops.mean(decay_residuals(w) ** 2), [w])
    weights, loss = scipys_fit()
    assert (result.status, result.loss) == ("converged", pytest.approx(loss, rel=1e-9))
    np.testing.assert_allclose(w, weights, rtol=1e-5)


@pytest.mark.parametrize("kind", SECOND_ORDER)
def test_no_optimizer_converges_short_of_the_minimum_of_the_decay(kind):
    w = variable(START)
    result = bookopt.least_squares(lambda: decay_residuals(w), [w], kind(), 1000, jit_compile=False)
    if kind is opt.ConjugateGradient and result.status == "max_steps":
        return
    assert result.status == "converged"
    np.testing.assert_allclose(w, scipys_fit()[0], rtol=1e-5)


def test_a_method_that_bad_scaling_stops_says_so():
    class SteepestDescent(LineSearchOptimizer):
        def direction(self, context):
            return -1e-9 * context.start.g

    w = variable(START)
    result = bookopt.least_squares(
        lambda: decay_residuals(w), [w], SteepestDescent(), 1000, jit_compile=False
    )
    assert result.loss > 1.5 * scipys_fit()[1]
    assert result.status == "stalled"
    assert "badly scaled: choose units" in result.message


@pytest.mark.parametrize("kind", [opt.LBFGS, opt.BFGS, opt.Newton])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_minimum_with_weights_at_zero_is_converged(kind, dtype):
    w, minimum, floor = variable([0, 0, 0], dtype), variable([0, 0, 0], dtype), variable(0, dtype)

    def loss():
        error = w - minimum
        return ops.sum(error**2) + (error[0] + 3 * error[1]) ** 2 + floor

    for weights in ([2, 0, 0], [0, 0, 0]):
        for lowest_loss in (0, 1):
            w.assign([1, 0.5, -0.7])
            minimum.assign(weights)
            floor.assign(lowest_loss)
            result = bookopt.minimize(loss, [w], kind(), jit_compile=False)
            assert result.status == "converged", result.message
            np.testing.assert_allclose(w, weights, atol=1e-5)
