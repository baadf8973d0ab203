"""Compiled code is used again or freed."""

import gc
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import network, regression
from keras import ops

import keras_bookopt as bookopt
from keras_bookopt.backend.tensorflow import programs

MAPS = Path("/proc/self/maps")
pytestmark = [pytest.mark.internals, pytest.mark.skipif(not MAPS.exists(), reason="Needs Linux.")]


def code_maps():
    """Counts the regions of machine code that belong to no file, as XLA's do."""
    lines = map(str.split, MAPS.read_text().splitlines())
    return sum("x" in fields[1] and len(fields) == 5 for fields in lines)


def solve(goal, optimizer=lambda: bookopt.optimizers.SGD(0.25)):
    w = keras.Variable([0.0, 0.0])
    bookopt.minimize(lambda: ops.sum((w - goal) ** 2), [w], optimizer(), 60)
    np.testing.assert_allclose(w.numpy(), goal, rtol=1e-5)


@pytest.fixture(autouse=True)
def _room_in_the_cache(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 1000)


def test_solving_one_problem_again_compiles_nothing():
    solve(3.25, bookopt.optimizers.LBFGS)
    before = code_maps()
    for _ in range(2):
        solve(3.25, bookopt.optimizers.LBFGS)
    assert code_maps() == before
    solve(4.25, bookopt.optimizers.LBFGS)  # Another constant in the closure is another program.
    assert code_maps() > before


def test_a_new_model_of_one_shape_reuses_the_code_but_not_the_weights():
    def trained(rate):
        model = network(bookopt.optimizers.Adam(rate), keras.layers.Dense(7))
        model.set_weights([np.full_like(weight, 0.1) for weight in model.get_weights()])
        bookopt.fit(model, *regression(), epochs=2, seed=0, verbose=0)
        return model

    first = trained(0.01)
    weights, handle = first.get_weights(), weakref.ref(first.weights[0].value.handle)
    del first
    keras.backend.clear_session()
    gc.collect()
    assert handle() is None
    before = code_maps()
    assert not np.array_equal(trained(0.02).get_weights()[0], weights[0])
    np.testing.assert_equal(trained(0.01).get_weights(), weights)
    assert code_maps() == before


def test_many_problems_free_their_code_and_a_live_model_goes_on(monkeypatch):
    def train(model):
        return bookopt.fit(model, *regression(32), 8, seed=0, verbose=0).history["loss"]

    interrupted, unbroken = (network(bookopt.optimizers.Adam()) for _ in range(2))
    expected = train(unbroken) + train(unbroken)
    losses = train(interrupted)
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 2)
    counts = []
    for goal in range(1, 7):
        solve(goal + 0.125)
        counts.append(code_maps())
    assert max(counts[2:]) <= max(counts[:2]) * 1.1
    assert min(counts[1:]) < max(counts[1:])
    assert losses + train(interrupted) == expected


def test_nothing_is_freed_under_a_dataset_that_runs_compiled_code(monkeypatch):
    solve(7.5)
    freed = []
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 1)
    monkeypatch.setattr(programs.tf_runtime, "free_xla_cache", freed.append)
    doubled = tf.function(lambda x: 2 * x, jit_compile=True)
    dataset = tf.data.Dataset.range(4).map(lambda x: doubled(x), num_parallel_calls=2)
    solve(8.5)
    assert not freed
    del dataset
    gc.collect()
    solve(9.5)
    assert freed


def test_networks_that_differ_only_in_width_are_freed_too(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 1)
    counts = []
    for width in range(20, 25):
        model = network(bookopt.optimizers.SGD(), keras.layers.Dense(width, "relu"))
        bookopt.fit(model, *regression(32), 8, verbose=0)
        counts.append(code_maps())
    assert max(counts[2:]) <= max(counts[:2]) * 1.1
