"""Each rule against its printed formula."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from printed_rules import RULES, iterates

import keras_bookopt as bookopt

START = np.array([1.0, -2.0, 0.5])
MATRIX = np.array([[3.0, 1.0, 0.0], [1.0, 2.0, 0.5], [0.0, 0.5, 1.0]])

# Large enough that a misplaced constant fails.
LOUD = {
    "learning_rate": 0.07,
    "momentum": 0.6,
    "rho": 0.7,
    "beta_1": 0.6,
    "beta_2": 0.8,
    "epsilon": 0.3,
}


def gradient(w):
    return MATRIX @ w + np.cos(w)


def our_iterates(name, steps, mode="eager", **settings):
    optimizer = getattr(bookopt.optimizers, name)(**settings)
    w = keras.Variable(START, dtype="float64")
    optimizer.build([w])

    def step():
        optimizer.apply([tf.linalg.matvec(MATRIX, w) + tf.cos(w)], [w])

    if mode != "eager":
        step = tf.function(step, jit_compile=mode == "xla")
    found = []
    for _ in range(steps):
        step()
        found.append(np.array(optimizer.book_weights()[0] if "Nesterov" in name else w))
    return np.array(found)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("loud", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_fifty_steps_match_the_printed_rule(name, loud, mode):
    settings = {key: LOUD[key] for key in RULES[name][1]} if loud else {}
    np.testing.assert_allclose(
        our_iterates(name, 50, mode, **settings),
        iterates(name, gradient, START, 50, **settings),
        rtol=0,
        atol=1e-12,
    )


@pytest.mark.parametrize("name", RULES)
def test_schedules_match_the_printed_rule(name):
    ours = {"learning_rate": bookopt.schedules.LinearDecay(0.03, 20)}
    printed = {"learning_rate": lambda t: np.interp(t - 1, [0, 20], [0.03, 0.0003])}
    if "momentum" in RULES[name][1]:
        ours["momentum"] = bookopt.schedules.MomentumSchedule([5, 15])
        printed["momentum"] = lambda t: 0.5 if t <= 5 else 0.9 if t <= 15 else 0.99
    np.testing.assert_allclose(
        our_iterates(name, 50, "xla", **ours),
        iterates(name, gradient, START, 50, **printed),
        rtol=0,
        atol=1e-12,
    )


@given(name=st.sampled_from(sorted(RULES)), data=st.data())
def test_any_settings_match_the_printed_rule(name, data):
    ranges = {"learning_rate": (0, 0.1), "epsilon": (1e-8, 1)}
    settings = {
        key: data.draw(st.floats(*ranges.get(key, (0, 0.99)), allow_subnormal=False), key)
        for key in RULES[name][1]
    }
    np.testing.assert_allclose(
        our_iterates(name, 4, **settings),
        iterates(name, gradient, START, 4, **settings),
        atol=1e-12,
    )


def test_momentum_reaches_its_terminal_velocity():
    w = keras.Variable(0.0, dtype="float64")
    optimizer = bookopt.optimizers.Momentum(0.1, momentum=0.5)
    for _ in range(60):
        before = w.numpy()
        optimizer.apply([tf.constant(2.0, "float64")], [w])
    assert before - w.numpy() == pytest.approx(0.1 * 2 / (1 - 0.5))


def test_nesterov_holds_the_same_point_as_keras():
    ours, theirs = keras.Variable(START, dtype="float32"), keras.Variable(START, dtype="float32")
    pairs = [
        (bookopt.optimizers.Nesterov(0.05), ours),
        (keras.optimizers.SGD(0.05, momentum=0.9, nesterov=True), theirs),
    ]
    for optimizer, w in pairs * 10:
        optimizer.apply([tf.constant(gradient(w.numpy()), "float32")], [w])
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bookopt.schedules.LinearDecay(0.1, 0), "decay_steps=0"),
        (lambda: bookopt.schedules.MomentumSchedule([5]), "one shorter"),
        (lambda: bookopt.schedules.MomentumSchedule([5, 5]), "must rise"),
        (lambda: bookopt.optimizers.Adam(beta_2=1), "beta_2=1"),
        (lambda: bookopt.optimizers.Adam(-0.1), "learning_rate=-0.1"),
        (lambda: bookopt.optimizers.Momentum(momentum=float("nan")), "momentum=nan"),
        (lambda: bookopt.optimizers.SGD(momentum=0.9), "Use Momentum"),
        (lambda: bookopt.optimizers.SGD(clipnorm=0), "clipnorm=0"),
        (lambda: bookopt.optimizers.SGD(clipvalue=0), "clipvalue=0"),
        (lambda: bookopt.optimizers.SGD(global_clipnorm=0), "global_clipnorm=0"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
