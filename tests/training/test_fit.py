"""`bookopt.fit` beside stock `fit`."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import assert_same_weights, classification, network, regression
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_bookopt as bookopt
from keras_bookopt.backend.tensorflow import plans
from keras_bookopt.layers import BatchNorm, Dropout
from keras_bookopt.optimizers import SGD, Adam

NOT_ON_KERAS_3_12 = pytest.mark.skipif(
    keras.__version__.startswith("3.12."), reason="Stock Keras 3.12 handles this case otherwise."
)


def assert_same_as_stock(build, *data, jit_compile="auto", **options):
    """`data` may be functions, for what can be read only once."""
    options |= {"shuffle": False, "verbose": 0, "epochs": options.get("epochs", 2)}
    ours, stock = build(), build()
    if ours.built:
        ours.set_weights(stock.get_weights())
    first, second = ([d() if callable(d) else d for d in data] for _ in range(2))
    history = bookopt.fit(ours, *first, jit_compile=jit_compile, **options)
    expected = stock.fit(*second, **options)
    assert history.epoch == expected.epoch
    assert history.history.keys() == expected.history.keys()
    for name, values in expected.history.items():
        np.testing.assert_allclose(
            history.history[name], values, rtol=1e-4, atol=1e-6, err_msg=name
        )
    assert_same_weights(ours, stock)
    assert ours.history is history
    return history


def classifier(**options):
    metrics = {
        "metrics": ["accuracy"],
        "weighted_metrics": [keras.metrics.SparseCategoricalCrossentropy(name="ce")],
    }
    extra = [BatchNorm(), Dropout(keep_prob=0.8, seed=1)]
    return network(SGD(0.1), *extra, outputs=3, **metrics, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 8, "validation_split": 0.3, "sample_weight": np.linspace(0, 2, 50)},
        {"batch_size": 25, "class_weight": {0: 3.0, 2: 0.5}, "jit_compile": False},
        {"batch_size": 64, "validation_data": classification(20, 1), "epochs": 5},
        {"validation_data": (*classification(20, 1), np.arange(20.0)), "validation_batch_size": 7},
        {"validation_data": classification(40, 1), "validation_steps": 1, "validation_freq": 2},
        {
            "validation_data": classification(9, 1),
            "validation_freq": [3],
            "initial_epoch": 1,
            "epochs": 3,
        },
        {"batch_size": 5, "steps_per_epoch": 5, "epochs": 3},
        {"steps_per_epoch": 4},
    ],
)
def test_arguments_mean_what_they_do_in_keras(options):
    assert_same_as_stock(classifier, *classification(), **options)


def test_eager_models_stay_eager():
    history = assert_same_as_stock(lambda: classifier(run_eagerly=True), *classification())
    assert history.plan == "eager"


def test_named_inputs_and_outputs_with_penalties():
    def build():
        a, ids = keras.Input((4,), name="a"), keras.Input((2,), dtype="int32", name="ids")
        embedded = keras.layers.Flatten()(keras.layers.Embedding(5, 3)(ids))
        h = keras.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(
            keras.layers.concatenate([a, embedded])
        )
        outputs = {name: keras.layers.Dense(1, name=name)(h) for name in "uv"}
        model = keras.Model({"a": a, "ids": ids}, outputs)
        model.compile(SGD(), {"u": "mse", "v": "mae"}, {"u": 1.0, "v": 0.3}, {"u": ["mae"]})
        return model

    x, y = regression()
    inputs = {"a": x, "ids": np.arange(100).reshape(50, 2) % 5}
    assert_same_as_stock(build, inputs, {"u": y, "v": -y}, validation_split=0.2, batch_size=10)
    with pytest.raises(ValueError, match="run from 1 to 5.*input_dim=5"):
        bookopt.fit(build(), inputs | {"ids": inputs["ids"] + 1}, {"u": y, "v": y})


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(4, kernel_initializer=keras.initializers.HeNormal(seed=0))
        self.compile(SGD(0.1))

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean((x - y_pred) ** 2)


def test_an_unbuilt_model_with_its_own_loss_and_no_targets():
    assert_same_as_stock(Autoencoder, regression()[0])


class TwoPlayers(keras.Model):
    """Has its own step and optimizers, and no `call`."""

    def __init__(self):
        super().__init__()
        self.players = [network(Adam(0.01)), network(keras.optimizers.RMSprop())]
        self.tracker = keras.metrics.Mean(name="gap")
        self.compile()

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, data):
        x, y = data
        for player in self.players:
            with tf.GradientTape() as tape:
                gap = tf.reduce_mean((self.players[0](x) - self.players[1](x) - y) ** 2)
            weights = player.trainable_weights
            player.optimizer.apply(tape.gradient(gap, weights), weights)
        self.tracker.update_state(gap)
        return {"gap": gap}


def test_a_model_with_its_own_step():
    assert_same_as_stock(TwoPlayers, *regression(), batch_size=16)


class Batches(keras.utils.PyDataset):
    epochs_ended = 0

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return classification(8, seed=i + self.epochs_ended)

    def on_epoch_end(self):
        self.epochs_ended += 1


def dataset(rows=50, batch_size=8):
    return tf.data.Dataset.from_tensor_slices(classification(rows)).batch(batch_size)


def endless():
    return (classification(8, seed) for seed in range(1000))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (dataset, {"validation_data": dataset(20), "class_weight": {0: 2.0, 1: 1.0, 2: 1.0}}),
        (lambda: dataset(600), {}),
        pytest.param(lambda: dataset().filter(lambda x, y: True), {}, marks=NOT_ON_KERAS_3_12),
        (lambda: dataset().repeat(), {"steps_per_epoch": 5, "epochs": 3}),
        (lambda: dataset(48), {"steps_per_epoch": 3, "epochs": 3}),
        (dataset, {"validation_data": dataset(20).repeat(), "validation_steps": 2}),
        (endless, {"steps_per_epoch": 3}),
    ],
)
def test_streams(data, options):
    assert_same_as_stock(classifier, data, **options)


def test_a_py_dataset_hears_of_each_epoch():
    batches, model, reference = Batches(), classifier(), classifier()
    bookopt.fit(model, batches, epochs=2, shuffle=False, verbose=0)
    assert batches.epochs_ended == 1 + 2  # Keras ends an epoch before the first, too.
    for seed in (1, 2, 3, 2, 3, 4):
        reference.train_on_batch(*classification(8, seed))
    assert_same_weights(model, reference)


def test_a_spent_generator_is_an_error():
    with pytest.raises(ValueError, match="only once"):
        bookopt.fit(classifier(), (classification(8) for _ in range(4)), epochs=3, verbose=0)


def test_batches_of_ever_new_lengths_share_one_graph():
    traces = []

    def build():
        note = keras.layers.Lambda(lambda x: traces.append(x.shape) or x, output_shape=(None, 2))
        layers = [keras.Input((None, 2)), note, keras.layers.LSTM(3), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile(SGD(), "mse")
        return model

    data = tf.data.Dataset.range(2, 14).map(lambda n: (tf.ones((3, n, 2)), tf.ones((3, 1))))
    assert_same_as_stock(build, data, jit_compile=False)
    assert len({str(shape) for shape in traces}) < 7


def test_many_lengths_of_several_inputs_share_calls_and_train_as_in_stock_fit():
    rng = np.random.default_rng(0)

    def batch(rows, length):
        inputs = {"ids": rng.integers(0, 9, (rows, length)), "more": rng.normal(size=(rows, 2))}
        return inputs, rng.normal(size=(rows, 1)), rng.random(rows)

    batches = [batch(*rng.integers(1, 12, 2)) for _ in range(150)]

    def build():
        ids, more = keras.Input((None,), dtype="int64", name="ids"), keras.Input((2,), name="more")
        words = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(9, 3)(ids))
        output = keras.layers.Dense(1)(keras.layers.Concatenate()([words, more]))
        model = keras.Model({"ids": ids, "more": more}, output)
        model.compile(SGD(), "mse")
        return model

    specs = {"ids": tf.TensorSpec([None, None], tf.int64), "more": tf.TensorSpec([None, 2])}
    specs = specs, tf.TensorSpec([None, 1]), tf.TensorSpec([None])
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    data = data.apply(tf.data.experimental.assert_cardinality(150))
    assert_same_as_stock(build, data, validation_data=data, jit_compile=False)


def test_a_dataset_may_leave_out_an_optional_input():
    class Either(keras.layers.Layer):
        def call(self, x, more=None):
            return x if more is None else x + more

    def build():
        inputs = {"x": keras.Input((4,), name="x")}
        inputs["more"] = keras.Input((4,), name="more", optional=True)
        model = keras.Model(inputs, keras.layers.Dense(1)(Either()(inputs["x"], inputs["more"])))
        model.compile(SGD(), "mse")
        return model

    batches = tf.data.Dataset.from_tensor_slices(regression()).batch(10)
    assert_same_as_stock(build, batches.map(lambda x, y: ({"x": x, "more": None}, y)))


def test_sparse_and_text_inputs_run_as_graphs():
    x, y = regression()

    def linear(*front):
        model = keras.Sequential([*front, keras.layers.Dense(1)])
        model.compile(SGD(), "mse")
        return model

    sparse = scipy.sparse.csr_matrix(x * (x > 0))
    history = assert_same_as_stock(lambda: linear(keras.Input((4,), sparse=True)), sparse, y)
    assert history.plan == "graph"
    words = tf.constant([["a"], ["b"]] * 25)
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    history = assert_same_as_stock(
        lambda: linear(keras.Input((1,), dtype="string"), lookup), words, y
    )
    assert history.plan == "graph"


def test_the_plan_follows_from_the_operations():
    def plan(*extra, **options):
        return bookopt.fit(network(SGD(), *extra), *regression(32), verbose=0, **options).plan

    def convolution():
        return keras.layers.Reshape((8, 1)), keras.layers.Conv1D(2, 3), keras.layers.Flatten()

    def in_python(x):
        return x + tf.ensure_shape(tf.numpy_function(np.zeros_like, [x], x.dtype), x.shape)

    assert plan() == "xla"
    assert plan(jit_compile=False) == "graph"
    assert plan(*convolution()) == "graph"
    assert plan(*convolution(), jit_compile=True) == "xla"
    assert plan(keras.layers.Lambda(in_python, output_shape=(8,))) == "graph"


@pytest.mark.parametrize(
    ("layers", "length", "plan"),
    [
        (lambda: [keras.layers.Dropout(0.5)], 4, "xla"),
        (lambda: [keras.layers.Dropout(0.5)], 2000, "graph"),
        (lambda: [Dropout(keep_prob=0.5)], 2000, "xla"),
        (lambda: [keras.layers.GRU(32, return_sequences=True)], 4, "xla"),
        (lambda: [keras.layers.GRU(32, return_sequences=True)], 300, "graph"),
        (lambda: [keras.layers.Dense(2), keras.layers.GRU(2)], 4, "graph"),
        pytest.param(
            lambda: [keras.layers.Discretization([0.0, 1.0], output_mode="one_hot")],
            4,
            "graph",
            marks=NOT_ON_KERAS_3_12,
        ),
    ],
)
def test_the_plan_follows_from_sizes_where_xla_is_slow_on_large_ones(layers, length, plan):
    model = keras.Sequential(
        [keras.Input((length, 2)), *layers(), keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    x, y = tf.ones((32, length, 2)), tf.ones((32, 1))
    model.compile(SGD(), "mse")
    model.optimizer.build(model.trainable_weights)
    assert plans.choose(tf.function(model.train_step).get_concrete_function((x, y)).graph) == plan


class RowRecorder(keras.Model):
    def __init__(self):
        super().__init__()
        self.seen = []
        self.compile(run_eagerly=True)

    def train_step(self, rows):
        self.seen.append(rows.numpy().tolist())
        return {}


def row_orders(rows, **options):
    model = RowRecorder()
    bookopt.fit(model, np.arange(rows), verbose=0, **options)
    return np.concatenate(model.seen).reshape(-1, rows).tolist()


@settings(max_examples=10)
@given(rows=st.integers(20, 60), batch_size=st.integers(1, 19), seed=st.integers(0, 2**40))
def test_each_epoch_is_a_new_permutation_fixed_by_the_seed(rows, batch_size, seed):
    first, second = row_orders(rows, batch_size=batch_size, epochs=2, seed=seed)
    assert sorted(first) == sorted(second) == list(range(rows))
    assert first != second
    assert row_orders(rows, batch_size=5, initial_epoch=1, epochs=2, seed=seed) == [second]
    assert row_orders(rows, batch_size=5, seed=seed + 1) != [first]


def test_a_seed_fixes_the_bits_however_the_steps_are_grouped():
    def trained(seed, *spans, **options):
        model = network(Adam(), BatchNorm(), Dropout(keep_prob=0.5), keras.layers.Dropout(0.1))
        for first, last in spans:
            span = {"initial_epoch": first, "epochs": last}
            bookopt.fit(
                model, *regression(200), batch_size=4, seed=seed, verbose=0, **span, **options
            )
        return model.get_weights()

    each_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    np.testing.assert_equal(trained(1, (0, 4)), trained(1, (0, 1), (1, 4), callbacks=[each_step]))
    assert not np.allclose(
        trained(1, (0, 1), shuffle=False)[0], trained(2, (0, 1), shuffle=False)[0]
    )


def test_the_step_is_traced_once_until_the_model_is_compiled_again():
    traces = []

    def loss(y, prediction):
        traces.append(y.shape[0])
        return (y - prediction) ** 2

    model = network(SGD(), loss=loss)
    bookopt.fit(model, *regression(64), epochs=3, verbose=0)
    first = len(traces)
    bookopt.fit(model, *regression(64, seed=1), epochs=3, verbose=0)
    assert len(traces) == first <= 2  # Keras traces the loss once more to build it.
    model.compile(SGD(0), loss)
    before = model.get_weights()
    bookopt.fit(model, *regression(64), verbose=0)
    assert_same_weights(model, before, atol=0)


def test_flat_targets_are_not_broadcast_against_a_column():
    x, y = regression(32)
    model = network(SGD(0))
    (loss,) = bookopt.fit(model, x, y[:, 0], verbose=0).history["loss"]
    assert loss == pytest.approx(np.mean((model(x) - y) ** 2), rel=1e-5)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains(policy):
    keras.config.set_dtype_policy(policy)
    history = bookopt.fit(classifier(), *classification(64), epochs=30, seed=0, verbose=0)
    assert history.status == "max_steps"
    assert history.history["loss"][-1] < 0.6 * history.history["loss"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"epochs": 1.5}, "epochs=1.5"),
        ({"validation_split": 20}, "validation_split=20"),
        ({"jit_compile": "yes"}, "jit_compile"),
        ({"sample_weight": np.ones(3)}, "same number of samples"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bookopt.fit(network(SGD()), *regression(), **options)


def test_large_images_with_batch_norm_fused_inside_the_graph():
    def build():
        block = [keras.layers.Conv2D(16, 1), BatchNorm(), keras.layers.GlobalAveragePooling2D()]
        model = keras.Sequential([keras.Input((40, 40, 4)), *block, keras.layers.Dense(1)])
        model.compile(SGD(0.1), "mse")
        return model

    x = np.random.default_rng(0).normal(size=(64, 40, 40, 4)).astype("float32")
    assert assert_same_as_stock(build, x, x[:, 0, 0, 0]).plan == "graph"


def test_a_stream_is_not_read_before_the_callbacks_have_run():
    batches, model, reference = Batches(), classifier(), classifier()
    jump = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: setattr(batches, "epochs_ended", 7)
    )
    bookopt.fit(model, batches, shuffle=False, callbacks=[jump], verbose=0)
    for seed in (7, 8, 9):
        reference.train_on_batch(*classification(8, seed))
    assert_same_weights(model, reference)


def test_a_dataset_of_unknown_length_starts_again():
    model, data = classifier(), dataset(24).filter(lambda x, y: True)
    bookopt.fit(model, data, steps_per_epoch=3, epochs=3, verbose=0)
    assert model.optimizer.iterations.numpy() == 9
