"""An index out of range is an error under XLA too, wherever it comes from."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt

OUT_OF_RANGE = pytest.raises(
    tf.errors.InvalidArgumentError, match=r"(not in|out of range) \[0, 10\)|not index into"
)


class Lookup(layers.Layer):
    def __init__(self, look_up):
        super().__init__()
        self.table, self._look_up = self.add_weight((10, 3)), look_up

    def compute_output_shape(self, shape):
        return (shape[0], 3)

    def call(self, ids):
        return self._look_up(self.table.value, ids)


LOOKUPS = {
    "embedding": lambda: layers.Embedding(10, 3),
    "variable": lambda: Lookup(tf.gather),
    "gather_nd": lambda: Lookup(lambda table, ids: tf.gather_nd(table * 2, ids[:, None])),
    "in a branch": lambda: Lookup(
        lambda table, ids: tf.cond(
            ids[0] >= 0, lambda: tf.gather(table * 2, ids), lambda: tf.zeros((ids.shape[0], 3))
        )
    ),
}


def model_and_ids(kind, optimizer):
    x = keras.Input((2,), dtype="int32")
    model = keras.Model(x, layers.Dense(1)(LOOKUPS[kind]()(x[:, 0] + x[:, 1])))
    model.compile(optimizer, "mse")
    good = np.random.default_rng(0).integers(0, 5, (64, 2))
    bad = good.copy()
    bad[43] = 5
    return model, good, bad


@pytest.mark.parametrize("kind", LOOKUPS)
def test_training_stops_just_before_the_batch_with_the_bad_id(kind):
    model, good, bad = model_and_ids(kind, opt.SGD())
    history = bookopt.fit(model, good, np.ones(64), 4, verbose=0)
    assert history.plan == ("graph" if kind == "in a branch" else "xla")
    with OUT_OF_RANGE:
        bookopt.fit(model, bad, np.ones(64), 4, shuffle=False, verbose=0)
    if history.plan == "xla":
        assert model.optimizer.iterations.numpy() == 16 + 43 // 4


@pytest.mark.parametrize("optimizer", [opt.Adam, opt.LBFGS])
@pytest.mark.parametrize("where", ["training", "validation"])
def test_a_full_batch_and_its_validation_are_checked(optimizer, where):
    model, good, bad = model_and_ids("embedding", optimizer())
    x, held = (bad, good) if where == "training" else (good, bad)
    with OUT_OF_RANGE:
        bookopt.fit(model, x, np.ones(64), 64, validation_data=(held, np.ones(64)), verbose=0)


def test_a_function_is_checked():
    w = keras.Variable(np.zeros(10))
    with OUT_OF_RANGE:
        bookopt.minimize(lambda: ops.sum((ops.take(w, np.array([1, 10])) - 1) ** 2), [w])


def test_a_label_out_of_range_is_an_error_with_a_second_order_optimizer():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2, "softmax")])
    model.compile(opt.LBFGS(), "sparse_categorical_crossentropy")
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 2"):
        bookopt.fit(model, np.ones((3, 1)), np.arange(3), verbose=0)


SCATTERS = {
    "segment_sum": lambda rows, ids: tf.math.unsorted_segment_sum(rows, ids, 10),
    "scatter_nd": lambda rows, ids: tf.scatter_nd(ids[:, None], rows, [10, 3]),
    "scatter_add": lambda rows, ids: tf.tensor_scatter_nd_add(tf.ones((10, 3)), ids[:, None], rows),
}


@pytest.mark.parametrize("kind", SCATTERS)
def test_scattering_to_a_row_that_is_not_there_is_an_error(kind, monkeypatch):
    def pooled(table, ids):
        rows = tf.ones_like(ids, tf.float32)[:, None] * table[0]
        return rows + tf.reduce_mean(SCATTERS[kind](rows, ids))

    monkeypatch.setitem(LOOKUPS, kind, lambda: Lookup(pooled))
    model, good, bad = model_and_ids(kind, opt.SGD())
    assert bookopt.fit(model, good, np.ones(64), 4, verbose=0).plan == "xla"
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range|not index into"):
        bookopt.fit(model, bad, np.ones(64), 4, verbose=0)
