"""The first-order optimizers with Keras's training loop and common arguments."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_weights, network, python, regression
from hypothesis import given
from hypothesis import strategies as st
from printed_rules import RULES

import keras_bookopt as bookopt
from keras_bookopt.optimizers import SGD, AdaGrad, Adam, Nadam

every_optimizer = pytest.mark.parametrize("kind", [getattr(bookopt.optimizers, n) for n in RULES])


def apply(optimizer, *gradients, start=0.0):
    """One step on fresh float64 weights."""
    weights = [keras.Variable(np.full(np.shape(g), start), dtype="float64") for g in gradients]
    optimizer.apply([tf.constant(g, "float64") for g in gradients], weights)
    return [w.numpy() for w in weights]


@every_optimizer
def test_stock_fit_in_each_mode_equals_a_tape_loop(kind):
    x, y = regression(32)
    reference = network(kind())
    for rows in [slice(0, 16), slice(16, 32)] * 2:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((reference(x[rows]) - y[rows]) ** 2)
        weights = reference.trainable_weights
        reference.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    assert np.abs(reference.get_weights()[0] - network(kind()).get_weights()[0]).max() > 1e-4
    for options in ({"run_eagerly": True}, {"jit_compile": False}, {"jit_compile": True}):
        model = network(kind(), **options)
        model.fit(x, y, batch_size=16, epochs=2, shuffle=False, verbose=0)
        assert_same_weights(model, reference)


@every_optimizer
def test_finds_the_minimum_of_a_quadratic_in_a_plain_tf_variable(kind):
    w = tf.Variable([0.0, 0.0])
    optimizer = kind(bookopt.schedules.LinearDecay(0.3, 300, 0.0))

    @tf.function
    def descend():
        for _ in tf.range(300):
            optimizer.apply([w - [1.0, -2.0]], [w])

    optimizer.build([w])
    descend()
    np.testing.assert_allclose(w, [1, -2], atol=1e-2)


@every_optimizer
def test_config_round_trip(kind):
    settings = {"learning_rate": bookopt.schedules.LinearDecay(0.5, 7), "clipnorm": 2.0}
    if "momentum" in RULES[kind.__name__][1]:
        settings["momentum"] = bookopt.schedules.MomentumSchedule([3, 4])
    optimizer = kind(**settings)
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert type(copy) is kind
    assert copy.get_config() == optimizer.get_config()


def test_two_steps_then_a_new_process_then_one_step(tmp_path):
    x, y = regression(8)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    unbroken = {}
    for name in RULES:
        optimizer = getattr(bookopt.optimizers, name)(0.05, use_ema=name == "Adam")
        extra = [bookopt.layers.BatchNorm(), bookopt.layers.Dropout(keep_prob=0.7)]
        model = unbroken[name] = network(optimizer, *extra, run_eagerly=True)
        for _ in range(2):
            model.train_on_batch(x, y)
        model.save(tmp_path / f"{name}.keras")
        model.train_on_batch(x, y)
    script = """
import pathlib, keras, numpy as np
import keras_bookopt
data = np.load("data.npz")
for path in pathlib.Path().glob("*.keras"):
    model = keras.saving.load_model(path)
    model.train_on_batch(data["x"], data["y"])
    np.savez(path.stem, *model.get_weights())
"""
    result = python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name, model in unbroken.items():
        assert_same_weights(model, list(np.load(tmp_path / f"{name}.npz").values()), atol=0)


@every_optimizer
@pytest.mark.parametrize("jit_compile", [False, True])
def test_repeated_ids_act_as_the_dense_gradient(kind, jit_compile):
    sparse = tf.IndexedSlices(
        tf.constant([[1.0, 2.0], [3.0, -1.0], [1.0, 0.5]]),
        tf.constant([2, 0, 2]),
        tf.constant([4, 2]),
    )
    dense = tf.constant([[3.0, -1.0], [0, 0], [2.0, 2.5], [0, 0]])
    found = []
    for gradient in (sparse, dense):
        w, optimizer = keras.Variable(np.ones((4, 2), "float32")), kind(0.1, global_clipnorm=2.0)
        optimizer.build([w])
        step = tf.function(optimizer.apply, jit_compile=jit_compile)
        for _ in range(3):
            step([gradient])
        found.append([w.numpy(), *(slot.numpy() for slot in optimizer.slots_of(w))])
    assert_same_weights(*found)


def test_one_id_twice_has_norm_two_and_adds_four_to_adagrad():
    twice = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]), tf.constant([3, 1]))
    w, adagrad = keras.Variable(np.zeros((3, 1), "float32")), AdaGrad()
    adagrad.apply([twice], [w])
    np.testing.assert_allclose(adagrad.slots_of(w)[0], [[0], [4], [0]])
    w = keras.Variable(np.zeros((3, 1), "float32"))
    SGD(1, clipnorm=1.5).apply([twice], [w])
    np.testing.assert_allclose(w, [[0], [-1.5], [0]])


@every_optimizer
def test_an_unused_variable_is_left_alone(kind):
    used, unused = keras.Variable(1.0), keras.Variable(1.0)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        kind(weight_decay=0.5).apply([tf.constant(1.0), None], [used, unused])
    assert used.numpy() < 1
    assert unused.numpy() == 1


@every_optimizer
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_survives_a_zero_gradient_and_learns(kind, policy):
    keras.config.set_dtype_policy(policy)
    model = network(kind(0.01))
    start = model.get_weights()
    x, y = regression(16)
    model.train_on_batch(x * 0, y * 0)
    assert_same_weights(model, start, atol=0)
    losses = model.fit(x, y, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_in_16_bits_are_refused(dtype):
    with pytest.raises(ValueError, match="mixed_float16.*mixed_bfloat16"):
        Adam().build([keras.Variable(1.0, dtype=dtype)])


@every_optimizer
def test_three_accumulated_batches_of_4_equal_one_of_12(kind, float64):
    x, y = regression(36)
    models = []
    for batch_size, batches in ((12, None), (4, 3)):
        optimizer = kind(
            bookopt.schedules.LinearDecay(0.1, 3),
            gradient_accumulation_steps=batches,
            global_clipnorm=0.5,
            weight_decay=0.1,
            use_ema=True,
            ema_momentum=0.5,
        )
        models.append(network(optimizer))
        models[-1].fit(x, y, batch_size=batch_size, shuffle=False, verbose=0)
    assert_same_weights(*models, atol=1e-12)


@given(values=st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=5), limit=st.floats(1e-3, 1e3))
def test_clipping(values, limit):
    g = np.array(values)
    norm = np.linalg.norm(g)
    expected = {
        "global_clipnorm": g * limit / max(norm, limit),
        "clipnorm": np.r_[
            np.clip(g[0], -limit, limit), g[1:] * limit / max(np.linalg.norm(g[1:]), limit)
        ],
        "clipvalue": np.clip(g, -limit, limit),
    }
    for name, clipped in expected.items():
        found = np.concatenate(apply(SGD(1, **{name: limit}), g[:1], g[1:]))
        np.testing.assert_allclose(-found, clipped, rtol=1e-13, atol=1e-300)


def test_a_gradient_whose_square_overflows_is_still_clipped():
    w = keras.Variable([0.0, 0.0])
    SGD(1, global_clipnorm=5).apply([tf.constant([3e30, 4e30])], [w])
    np.testing.assert_allclose(w, [-3, -4], rtol=1e-6)


def test_weight_decay_and_loss_scale():
    (w,) = apply(SGD(0.1, weight_decay=0.3, loss_scale_factor=8), [16.0], start=1.0)
    np.testing.assert_allclose(w, 1 - 0.1 * 0.3 - 0.1 * 2, rtol=1e-15)


def test_excluded_weights_do_not_decay():
    kernel, bias = keras.Variable(1.0, name="kernel"), keras.Variable(1.0, name="bias")
    optimizer = SGD(0.5, weight_decay=1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([tf.zeros(())] * 2, [kernel, bias])
    assert (kernel.numpy(), bias.numpy()) == (0.5, 1.0)


@pytest.mark.parametrize("frequency", [None, 2])
def test_polyak_averaging_agrees_with_keras(frequency):
    settings = {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": frequency}
    models = [network(kind(0.1, **settings)) for kind in (SGD, keras.optimizers.SGD)]
    for model in models:
        model.fit(*regression(), batch_size=10, shuffle=False, verbose=0)
    assert_same_weights(*models)


def test_constraints_hold_after_each_step():
    limited = keras.layers.Dense(8, kernel_constraint=keras.constraints.MaxNorm(0.3))
    network(Nadam(0.1), limited).fit(*regression(), verbose=0)
    np.testing.assert_array_less(np.linalg.norm(limited.kernel, axis=0), 0.3 + 1e-6)


def test_reduce_lr_on_plateau_reaches_the_compiled_step():
    model = network(SGD(0.1), jit_compile=True)
    to_zero = keras.callbacks.ReduceLROnPlateau("loss", factor=0, patience=0, min_delta=100)
    losses = model.fit(*regression(32), epochs=4, callbacks=[to_zero], verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert losses[3] == pytest.approx(losses[2])


def test_an_unfrozen_layer_needs_a_new_optimizer_and_then_learns():
    model = network(Adam(0.1))
    first = model.layers[0]
    start = first.get_weights()
    first.trainable = False
    bookopt.fit(model, *regression(), verbose=0)
    assert_same_weights(first, start, atol=0)
    first.trainable = True
    with pytest.raises(ValueError, match="new optimizer"):
        bookopt.fit(model, *regression(), verbose=0)
    model.compile(Adam(0.1), "mse")
    bookopt.fit(model, *regression(), verbose=0)
    assert np.abs(first.get_weights()[0] - start[0]).min() > 0


def test_replicas_are_summed_before_clipping(two_replicas):
    with two_replicas.scope():
        w, optimizer = keras.Variable(0.0), SGD(1, global_clipnorm=1)
        optimizer.build([w])

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply([tf.gather([3.0, -1.0], replica)], [w])

    tf.function(lambda: two_replicas.run(step))()
    assert [v.numpy() for v in two_replicas.experimental_local_results(w.value)] == [-1, -1]


def test_stock_fit_on_two_replicas_equals_one_device(two_replicas, float64):
    def trained():
        extra = [bookopt.layers.BatchNorm(), bookopt.layers.Dropout(keep_prob=0.5, seed=1)]
        model = network(Nadam(global_clipnorm=0.1, gradient_accumulation_steps=2), *extra)
        model.fit(*regression(32), batch_size=8, shuffle=False, verbose=0)
        return model

    with two_replicas.scope():
        mirrored = trained()
    assert_same_weights(mirrored, trained(), atol=1e-9)


def test_state_saved_under_loss_scaling_is_loaded(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = network(Adam())
    model.fit(*regression(), epochs=8, verbose=0)
    model.save(tmp_path / "mixed.keras")
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(tmp_path / "mixed.keras").optimizer
    saved = model.optimizer.inner_optimizer
    assert saved.iterations.numpy() > 0
    assert_same_weights(
        getattr(loaded, "inner_optimizer", loaded).variables, saved.variables, atol=0
    )
