"""The second-order optimizers on functions, through `minimize` and `least_squares`."""

import itertools

import keras
import nist
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import tensorflow as tf
from helpers import SECOND_ORDER
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt

GENERAL = [kind for kind in SECOND_ORDER if kind is not opt.LevenbergMarquardt]
general = pytest.mark.parametrize("kind", GENERAL)
every = pytest.mark.parametrize("kind", SECOND_ORDER)


def variable(values, dtype="float64"):
    return keras.Variable(np.array(values, dtype), dtype=dtype)


def rosenbrock(w):
    return ops.stack([10 * (w[1] - w[0] ** 2), 1 - w[0]])


def quadratic(size, seed=0):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(size, size))
    return root @ root.T + np.eye(size), rng.normal(size=size)


def value_of(matrix, target, w):
    return ops.sum(w * (tf.linalg.matvec(tf.constant(matrix, w.dtype), w) / 2 - target))


def iterates(function, w, optimizer, steps):
    found = [w.numpy()]
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: found.append(w.numpy()))
    bookopt.minimize(function, [w], optimizer, steps, callbacks=[record], jit_compile=False)
    return np.array(found)


@settings(max_examples=5)
@given(size=st.integers(1, 8), seed=st.integers(0, 99))
def test_newton_solves_a_quadratic_in_one_step(size, seed):
    (matrix, target), w = quadratic(size, seed), variable(np.full(size, 3.0))
    result = bookopt.minimize(
        lambda: value_of(matrix, target, w), [w], opt.Newton(), 1, jit_compile=False
    )
    np.testing.assert_allclose(w, np.linalg.solve(matrix, target), atol=1e-12)
    assert (result.status, result.steps, result.evaluations) == ("max_steps", 1, 2)


@pytest.mark.parametrize("damping", [0, 30])
def test_fixed_damping_is_the_printed_rule(damping):
    w = variable([-1.2, 1.0, 0.7])
    expected = [w.numpy()]
    for _ in range(6):
        hessian = scipy.optimize.rosen_hess(expected[-1]) + damping * np.eye(3)
        expected.append(
            expected[-1] - np.linalg.solve(hessian, scipy.optimize.rosen_der(expected[-1]))
        )

    def loss():
        return ops.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

    np.testing.assert_allclose(
        iterates(loss, w, opt.Newton(damping=damping), 6), expected, atol=1e-10
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda **wolfe: opt.ConjugateGradient(method="fletcher_reeves", **wolfe),
        opt.ConjugateGradient,
        opt.BFGS,
        opt.SSBFGS,
        opt.SSBroyden,
        opt.LBFGS,
    ],
)
def test_exact_searches_on_a_quadratic_give_linear_conjugate_gradients(build):
    (matrix, target), w = quadratic(6), variable(np.full(6, 2.0))
    expected = [w.numpy()]
    scipy.sparse.linalg.cg(
        matrix,
        target,
        w.numpy(),
        rtol=1e-14,
        maxiter=6,
        callback=lambda x: expected.append(x.copy()),
    )
    found = iterates(lambda: value_of(matrix, target, w), w, build(c1=1e-10, c2=1e-9), 6)
    np.testing.assert_allclose(found, expected, atol=1e-7)


def printed_update(name, matrix, s, y):
    """The self-scaled Broyden family as its paper prints it."""
    hy, ys = matrix @ y, y @ s
    b, h = s @ np.linalg.solve(matrix, s) / ys, y @ hy / ys
    phi, tau = 1, 1 if name in ("BFGS", "LBFGS") else min(1, 1 / b)
    if name == "SSBroyden":
        a = b * h - 1
        r = min(1, h * (1 - np.sqrt(abs(a) / (1 + a))))
        theta = max((r - 1) / a, min(1 / r, (1 - b) / b))
        sigma = 1 + a * theta
        phi, q = (1 - theta) / sigma, abs(sigma) ** (1 / (1 - len(s)))
        tau = min(tau * q, sigma) if theta <= 0 else tau * min(q, 1 / theta)
    v = s / ys - hy / (y @ hy)
    kept = matrix - np.outer(hy, hy) / (y @ hy) + phi * (y @ hy) * np.outer(v, v)
    return kept / tau + np.outer(s, s) / ys


@pytest.mark.parametrize("name", ["BFGS", "SSBFGS", "SSBroyden", "LBFGS"])
def test_steps_follow_the_printed_update_and_meet_the_wolfe_conditions(name):
    w, f, gradient = (
        variable([-1.2, 1.0, 0.7, -0.3]),
        scipy.optimize.rosen,
        scipy.optimize.rosen_der,
    )
    optimizer = opt.LBFGS(history_size=3) if name == "LBFGS" else getattr(opt, name)()
    path = iterates(
        lambda: ops.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2), w, optimizer, 15
    )
    pairs = [(b - a, gradient(b) - gradient(a)) for a, b in itertools.pairwise(path)]
    s, y = pairs[0]
    matrix = np.eye(4) * max(1 / np.linalg.norm(gradient(path[0])), s @ s / (s @ y))
    for k, (s, y) in enumerate(pairs):
        slope = gradient(path[k]) @ s
        assert f(path[k + 1]) <= f(path[k]) + 1e-4 * slope
        assert abs(gradient(path[k + 1]) @ s) <= -0.9 * slope
        direction = -matrix @ gradient(path[k])
        np.testing.assert_allclose(
            s / np.linalg.norm(s), direction / np.linalg.norm(direction), atol=1e-7
        )
        if name == "LBFGS":
            matrix = np.eye(4) * (s @ y) / (y @ y)
        for pair in pairs[max(0, k - 2) : k + 1] if name == "LBFGS" else [(s, y)]:
            matrix = printed_update(name, matrix, *pair)


@every
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-9)])
def test_rosenbrock_at_any_scale_and_stepping_on_afterwards(kind, dtype, tolerance):
    w, scale = variable([3, 3], dtype), variable(1, dtype)
    for factor in (1, 1e-12, 1e12):
        w.assign([3, 3])
        scale.assign(factor)
        optimizer, options = kind(), {"weights": {"residuals": scale}, "jit_compile": factor == 1}
        result = bookopt.least_squares(lambda: rosenbrock(w), [w], optimizer, 500, **options)
        np.testing.assert_allclose(w, 1, atol=tolerance)
        assert result.status == "converged", result.message
        assert all(b <= a * (1 + 1e-5) for a, b in itertools.pairwise(result.history))


@general
def test_stepping_on_after_a_float32_quadratic_has_converged(kind):
    (matrix, target), w, optimizer = quadratic(5), variable(np.zeros(5), "float32"), kind()
    never_stop = {"resample": lambda: None, "resample_every": 1000}
    result = bookopt.minimize(
        lambda: value_of(matrix, target, w), [w], optimizer, 200, **never_stop
    )
    assert result.steps == 200
    np.testing.assert_allclose(w, np.linalg.solve(matrix, target), atol=1e-5)
    assert all(np.isfinite(v.numpy()).all() for v in optimizer.variables)


@every
def test_nan_everywhere_diverges_and_nan_at_a_trial_shortens_the_step(kind):
    w = variable([0.5])
    with pytest.warns(RuntimeWarning, match="not finite"):
        result = bookopt.least_squares(lambda: ops.sqrt(-w), [w], kind(), jit_compile=False)
    assert (result.status, result.steps, w.numpy()) == ("diverged", 1, 0.5)
    result = bookopt.least_squares(lambda: ops.log(w) + 5, [w], kind(), jit_compile=False)
    assert result.status == "converged"
    assert w.numpy() == pytest.approx(np.exp(-5), rel=1e-9)


@pytest.mark.parametrize("kind", [opt.Newton, opt.NewtonCG])
def test_maxima_and_saddles_are_left(kind):
    for start in ([0, 0], [0, 2.0]):
        w = variable(start)
        result = bookopt.minimize(lambda w=w: ops.sum(ops.cos(w)), [w], kind())
        assert (result.loss, result.status) == (pytest.approx(-2), "converged")


def test_each_status_is_true():
    w = variable([1.3, -0.4])
    edge = bookopt.minimize(lambda: ops.sum(ops.where(w > -1, w, float("nan"))), [w], opt.BFGS())
    assert edge.status == "stalled"
    w.assign([1.3, -0.4])
    with pytest.warns(RuntimeWarning, match="without bound"):
        assert bookopt.minimize(lambda: -ops.sum(w * w), [w], opt.LBFGS()).status == "diverged"
    for limit in ({"target_loss": 1e-3}, {"gradient_tolerance": 1e-2}):
        w.assign([-1.2, 1])
        result = bookopt.least_squares(lambda: rosenbrock(w), [w], opt.LBFGS(**limit))
        assert (result.status, next(iter(limit)) in result.message) == ("converged", True)
        assert 1e-12 < result.loss <= 1e-3


def test_an_accepted_first_trial_costs_one_evaluation():
    calls, w = [], variable([-1.2, 1.0])

    def residuals():
        tf.numpy_function(lambda: calls.append(1), [], [])
        return rosenbrock(w)

    result = bookopt.least_squares(residuals, [w], opt.BFGS(), 25)
    assert result.evaluations == len(calls) - 1  # The result's own loss takes one more.
    assert result.evaluations < 1.5 * result.steps


@pytest.mark.parametrize("kind", [opt.LBFGS, opt.SSBroyden, opt.LevenbergMarquardt])
def test_nothing_stale_survives_new_points(kind):
    w, target, asked = variable([0.0, 0.0]), variable([1.0, 1.0]), []

    def resample(step):
        asked.append(step)
        target.assign([step, -step])

    result = bookopt.least_squares(
        lambda: w - target, [w], kind(), 8, resample=resample, resample_every=3
    )
    assert asked == [3, 6]
    np.testing.assert_allclose(w, [6, -6], atol=1e-3)
    assert result.history[-1] == pytest.approx(result.loss, abs=1e-20)


@pytest.mark.parametrize("build", [opt.LevenbergMarquardt, opt.LBFGS, lambda: opt.Momentum(0.05)])
def test_named_terms_are_weighted_mean_squares(build):
    a, unused = variable(0.0), variable(7.0)
    terms = {"low": np.array([0.0, 2.0]), "high": np.array([4.0, 4.0, 4.0])}
    result = bookopt.least_squares(
        lambda: {name: a - t for name, t in terms.items()},
        [a, unused],
        build(),
        500,
        weights={"high": 2},
    )
    assert (a.numpy(), unused.numpy()) == (pytest.approx(3), 7)
    assert result.terms == pytest.approx({"low": 5, "high": 1})
    assert result.loss == pytest.approx(7)


def test_levenberg_marquardt_with_fewer_residuals_than_weights():
    matrix, w = np.random.default_rng(0).normal(size=(3, 40)) * 5, variable(np.zeros(40))
    result = bookopt.least_squares(lambda: tf.linalg.matvec(matrix, w) - 1, [w], steps=8)
    assert result.loss < 1e-20
    np.testing.assert_allclose(w, np.linalg.pinv(matrix) @ np.ones(3), atol=1e-6)


@every
def test_eager_steps_agree_with_compiled_ones(kind):
    found = []
    for run_eagerly in (True, False):
        w = variable([-1.2, 1.0])
        bookopt.least_squares(lambda w=w: rosenbrock(w), [w], kind(), 4, run_eagerly=run_eagerly)
        found.append(w.numpy())
    np.testing.assert_allclose(*found, atol=1e-9)


@pytest.mark.parametrize("kind", [opt.BFGS, opt.Newton])
def test_dense_methods_refuse_a_million_weights(kind):
    w = variable(np.zeros(10**6))
    with pytest.raises(ValueError, match=r"needs [\d,.]+ GB.*LBFGS"):
        bookopt.minimize(lambda: ops.sum(w * w), [w], kind())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: opt.LBFGS(learning_rate=0.1), "can't honour `learning_rate`"),
        (lambda w: opt.BFGS(global_clipnorm=1), "can't honour `global_clipnorm`"),
        (lambda w: opt.BFGS(c1=0.5, c2=0.1), "0 < c1 < c2 < 1"),
        (lambda w: opt.Newton(c2=0.1), "no argument `c2`"),
        (lambda w: bookopt.minimize(lambda: w * w, [w]), "one number"),
        (lambda w: bookopt.minimize(lambda: ops.ones((), "float64"), [w]), "does not depend"),
        (lambda w: bookopt.minimize(lambda: ops.cast(ops.sum(w), "float32"), [w]), "use_float64"),
        (
            lambda w: bookopt.minimize(
                lambda: ops.sum(w * tf.random.normal([2], dtype="float64")), [w]
            ),
            "random",
        ),
        (lambda w: bookopt.minimize(lambda: ops.sum(w), [tf.Variable(1.0)]), "keras.Variable"),
        (
            lambda w: bookopt.minimize(lambda: ops.sum(w), [w], opt.LevenbergMarquardt()),
            "least_squares",
        ),
        (lambda w: bookopt.minimize(lambda: ops.sum(w), [w], resample_every=3), "both"),
        (lambda w: bookopt.least_squares(lambda: {"pde": w * 1}, [w], weights={"ped": 1}), "'pde'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(variable([1.0, 2.0]))


@pytest.mark.skipif(not nist.FOLDER.is_dir(), reason="NIST's files are not at hand")
@pytest.mark.parametrize("name", nist.MODELS)
def test_levenberg_marquardt_reaches_nists_certified_values(name):
    for start in (0, 1):
        digits, result = nist.solve(name, start, opt.LevenbergMarquardt(), jit_compile=False)
        assert (digits >= 6, result.status) == (True, "converged")


@pytest.mark.parametrize("kind", [opt.LBFGS, opt.SSBroyden, opt.Newton])
def test_one_optimizer_serves_a_changed_function(kind):
    w, optimizer = variable([0.0, 0.0]), kind()
    for mu in (1.0, 100.0):
        result = bookopt.minimize(
            lambda mu=mu: ops.sum(ops.cosh(w)) + mu * (ops.sum(w) - 2) ** 2,
            [w],
            optimizer,
            jit_compile=False,
        )
        root = scipy.optimize.brentq(
            lambda a, mu=mu: np.sinh(a) + 4 * mu * (a - 1), 0, 1, xtol=1e-14
        )
        np.testing.assert_allclose(w, root, atol=1e-9)
        assert result.status == "converged"


def test_an_edge_after_a_steep_start_is_not_convergence():
    w = variable([60.0, 3.0])
    result = bookopt.minimize(
        lambda: ops.exp(w[0]) - w[0] + ops.sum(ops.where(w[1:] > 1, w[1:], np.nan)), [w]
    )
    assert result.status == "stalled"


def test_the_third_derivative_of_tanh_is_right_at_zero():
    """Where a network without biases starts at the centre of a grid."""
    w, stock = variable([0.0]), tf.math.tanh

    def curvature_less_a_half():
        x = w * 1
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = ops.tanh(x)
            slope = inner.gradient(y, x)
        return outer.gradient(slope, x) - 0.5

    bookopt.least_squares(curvature_less_a_half, [w], opt.BFGS())
    y = np.tanh(w.numpy())
    np.testing.assert_allclose(-2 * y * (1 - y**2), 0.5)
    assert tf.math.tanh is stock
