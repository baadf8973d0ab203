"""The second-order optimizers on Keras models, through `fit` and `attach`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import SECOND_ORDER, assert_same_weights, classification, network, regression
from keras import layers
from sklearn.linear_model import LogisticRegression, Ridge

import keras_bookopt as bookopt
from keras_bookopt import optimizers as opt
from keras_bookopt.layers import BatchNorm, Dropout
from keras_bookopt.objective import ModelObjective
from keras_bookopt.training import model_steps

pytestmark = pytest.mark.usefixtures("float64")

FAMILIES = [opt.NewtonCG, opt.SSBroyden, opt.LevenbergMarquardt]


def fit(model, *data, **options):
    return bookopt.fit(model, *data, **{"verbose": 0, "jit_compile": False} | options)


def linear(optimizer, loss="mse", units=1, **options):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(units, **options)])
    model.compile(optimizer, loss)
    return model


@pytest.mark.parametrize("kind", SECOND_ORDER)
def test_weighted_ridge_regression_has_its_closed_form(kind):
    (x, y), weights = regression(), np.linspace(0, 2, 50)
    model = linear(kind(), kernel_regularizer=keras.regularizers.L2(0.125))
    history = fit(model, x, y, sample_weight=weights, epochs=200, jit_compile="auto")
    ridge = Ridge(0.125 * 50).fit(x, y[:, 0], weights)
    assert_same_weights(model, [ridge.coef_[:, None], [ridge.intercept_]], atol=1e-10)
    assert (history.status, history.plan) == ("converged", "xla")
    assert len(history.epoch) < 60


@pytest.mark.parametrize(
    ("units", "activation", "loss"),
    [
        (3, "softmax", "sparse_categorical_crossentropy"),
        (3, None, keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float64")),
        (1, "sigmoid", "binary_crossentropy"),
    ],
)
def test_levenberg_marquardt_is_newtons_method_on_logistic_regression(units, activation, loss):
    x, y = classification()
    y = y if units > 1 else y == 0
    penalty = keras.regularizers.L2(1 / 128)
    model = linear(
        opt.LevenbergMarquardt(), loss, units, activation=activation, kernel_regularizer=penalty
    )
    fit(model, x, y * 1, epochs=12)
    reference = LogisticRegression(C=64 / 50, solver="newton-cg", tol=1e-12).fit(x, y)
    np.testing.assert_allclose(model.get_weights()[0], reference.coef_.T, atol=1e-8)


@pytest.mark.parametrize("kind", SECOND_ORDER)
def test_fit_attach_and_least_squares_take_the_same_steps(kind, tmp_path):
    x, y = regression()
    direct, attached, free, batchwise = (network(kind(), metrics=["mae"]) for _ in range(4))
    history = fit(direct, x, y, epochs=4)
    stock = bookopt.attach(attached).fit(x, y, epochs=4, verbose=0)
    bookopt.least_squares(lambda: free(x) - y, free.trainable_weights, kind(), 4, jit_compile=False)
    for _ in range(2):
        bookopt.attach(batchwise).train_on_batch(x, y)
    batchwise.save(tmp_path / "half.keras")
    loaded = keras.saving.load_model(tmp_path / "half.keras")
    with pytest.raises(ValueError, match="attach"):
        loaded.fit(x, y, verbose=0)
    fit(loaded, x, y, epochs=2)
    for other in (attached, free, loaded):
        assert_same_weights(direct, other, atol=1e-7)
    assert stock.status == history.status == "max_steps"
    np.testing.assert_allclose(stock.history["loss"], history.history["loss"], rtol=1e-6)
    assert history.history["mae"][-1] == pytest.approx(np.mean(abs(direct(x) - y)))


def test_attached_fit_stops_with_the_optimizer_and_leaves_first_order_alone():
    model = bookopt.attach(linear(opt.LBFGS()))
    history = model.fit(*regression(), epochs=500, validation_split=0.2, verbose=0)
    assert (history.status, len(history.epoch) < 60) == ("converged", True)
    model.compile(opt.SGD(), "mse")
    model.fit(*regression(), verbose=0)
    assert model.optimizer.iterations.numpy() == 2


def test_callbacks_and_validation_see_only_accepted_weights():
    model, (x, y), seen = network(opt.LBFGS()), regression(), []
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(np.mean((model(x) - y) ** 2))
    )
    history = fit(model, x, y, epochs=15, validation_data=(x, y), callbacks=[look]).history
    together = fit(network(opt.LBFGS()), x, y, epochs=15, validation_data=(x, y)).history
    for losses in (history["loss"], history["val_loss"], together["loss"], together["val_loss"]):
        np.testing.assert_allclose(losses, seen, rtol=1e-9)
    assert (np.diff(seen) < 0).all()


def test_a_change_behind_the_optimizers_back_is_noticed():
    (x, y), shift = regression(), keras.Variable(0.0)
    model = linear(opt.LBFGS(), lambda y, prediction: (y + shift - prediction) ** 2)
    fit(model, x, y, epochs=100)
    bias = model.get_weights()[1]
    shift.assign(1.0)
    fit(model, x, y, epochs=100)
    assert model.get_weights()[1] == pytest.approx(bias + 1)
    fit(model, x, y + 1, epochs=100)
    assert model.get_weights()[1] == pytest.approx(bias + 2)


@pytest.mark.parametrize("kind", FAMILIES)
def test_one_mask_and_one_update_of_the_statistics_in_each_step(kind):
    (x, y), norm, dropout = regression(20), BatchNorm(momentum=0), Dropout(keep_prob=0.7, seed=1)
    model = network(kind(), norm, dropout)
    history = fit(model, x, y, epochs=5)
    assert (history.status, dropout.seed_generator.state.numpy()[1]) == ("max_steps", 5)
    np.testing.assert_allclose(norm.moving_mean, np.mean(model.layers[0](x), 0), atol=1e-12)
    dropout.seed_generator.state.assign([1, 4])
    assert history.history["loss"][-1] == pytest.approx(np.mean((model(x, training=True) - y) ** 2))


def test_batch_norm_does_not_cost_a_second_evaluation():
    model = network(opt.LBFGS(), BatchNorm())
    fit(model, *regression(), epochs=40)
    assert model.optimizer.evaluations.numpy() < 55


class Slope(keras.Model):
    """Is told only its derivative, so the output bias gets no gradient."""

    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([layers.Dense(6, "tanh"), layers.Dense(1)])

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            u = self.net(x)
        return tape.gradient(u, x)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_loss_on_the_derivative_alone(kind):
    model, x = Slope(), np.linspace(-1, 1, 30)[:, None]
    model.compile(kind(), "mse")
    assert fit(model, x, np.cos(2 * x), epochs=100).history["loss"][-1] < 1e-5
    assert model.net.layers[1].bias.numpy() == 0


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * keras.ops.mean(x**2))
        return x


EXTRAS = {
    "add_loss": lambda: [Penalised()],
    "frozen": lambda: [layers.Dense(8, trainable=False)],
    "convolution": lambda: [
        layers.Reshape((4, 2, 1)),
        layers.Conv2D(2, 2),
        layers.MaxPooling2D((2, 1)),
        layers.Flatten(),
    ],
    "lstm": lambda: [layers.Reshape((4, 2)), layers.LSTM(2)],
}


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("extra", EXTRAS)
def test_real_layers(kind, extra):
    model, (x, y) = network(kind(), *EXTRAS[extra]()), regression(30)
    frozen, before = (
        [w.numpy() for w in model.non_trainable_weights],
        model.evaluate(x, y, verbose=0),
    )
    losses = fit(model, x, y, epochs=15, jit_compile="auto").history["loss"]
    assert losses[-1] < before / 5
    assert losses[-1] == pytest.approx(model.evaluate(x, y, verbose=0))
    np.testing.assert_equal([w.numpy() for w in model.non_trainable_weights], frozen)


@pytest.mark.parametrize("kind", FAMILIES)
def test_mini_batches_and_datasets(kind):
    x, y = regression(200)
    for data, options in (
        ((x, y), {"batch_size": 64}),
        ((tf.data.Dataset.from_tensor_slices((x, y)).batch(64),), {}),
    ):
        model = network(kind())
        history = fit(model, *data, epochs=8, seed=0, **options)
        assert (history.status, model.optimizer.iterations.numpy()) == ("max_steps", 32)
        assert model.evaluate(x, y, verbose=0) < 0.1


def test_derivatives_match_finite_differences():
    model = network("sgd", layers.Dense(2, kernel_regularizer="l2"), BatchNorm())
    x, y = regression(10)
    model.train_on_batch(x, y)
    objective = ModelObjective(model, (tf.constant(x), tf.constant(y)))
    w = objective.current()
    v = np.random.default_rng(0).normal(size=objective.size)
    ahead, behind = objective.evaluate(w + 1e-6 * v), objective.evaluate(w - 1e-6 * v)
    np.testing.assert_allclose(
        (ahead.f - behind.f) / 2e-6, objective.evaluate(w).g.numpy() @ v, rtol=1e-7
    )
    np.testing.assert_allclose(
        (ahead.g - behind.g) / 2e-6, objective.hessian_product(w, v), atol=1e-6
    )


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("rows", [20, 90])
def test_chunks_give_the_result_of_the_whole_batch(kind, rows):
    (x, y), found = classification(rows), []
    for chunk_size in (None, 7):
        extra = [Dropout(keep_prob=0.9, seed=0), Penalised()]
        model = network(kind(chunk_size=chunk_size), *extra, outputs=3, metrics=["accuracy"])
        history = fit(model, x, y, sample_weight=np.linspace(1, 2, rows), epochs=2).history
        found.append([*model.get_weights(), *history.values()])
    assert_same_weights(*found, atol=1e-8)


def test_a_large_batch_is_chunked_unasked_unless_rows_interact(monkeypatch):
    monkeypatch.setattr(model_steps, "_LARGE_BATCH_BYTES", 1 << 20)
    x, y = regression(5000)
    sizes = []
    for extra in ([], [BatchNorm()]):
        model = bookopt.attach(network(opt.LBFGS(), *extra))
        model.fit(x, y, verbose=0)
        sizes.append(model.train_step.step.chunk_size)
    assert 50 < sizes[0] < 2500
    assert sizes[1] is None


class Centred(layers.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, axis=0)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def own_step():
    model = OwnStep([keras.Input((4,)), layers.Dense(1)])
    model.compile(opt.LBFGS(), "mse")
    return model


def float32_loss():
    keras.config.set_floatx("float32")
    return network(opt.LBFGS())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: network(opt.LBFGS(chunk_size=8), BatchNorm()), "independent rows"),
        (lambda: network(opt.LBFGS(chunk_size=8), Centred()), "independent rows"),
        (lambda: network(opt.LBFGS(), layers.Dense(2, kernel_constraint="non_neg")), "constraint"),
        (
            lambda: network(opt.LBFGS(), layers.Dense(2, dtype="mixed_bfloat16")),
            "computes in bfloat16",
        ),
        (lambda: network(opt.LevenbergMarquardt(), loss="mae"), "squared error and cross-entropy"),
        (
            lambda: network(
                opt.LBFGS(chunk_size=8),
                loss=keras.losses.MeanSquaredError("mean_with_sample_weight"),
            ),
            "independent rows",
        ),
        (own_step, "own `train_step`"),
        (float32_loss, "use_float64"),
    ],
)
def test_what_cannot_be_honoured_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        fit(build(), *regression())
    with pytest.raises(ValueError, match=message):
        bookopt.attach(build()).fit(*regression(), verbose=0)


def test_a_plateau_callback_is_refused():
    with pytest.raises(ValueError, match="chooses its own step"):
        fit(network(opt.BFGS()), *regression(), callbacks=[keras.callbacks.ReduceLROnPlateau()])


def test_attach_uses_up_none_of_a_generator():
    model = bookopt.attach(network(opt.LBFGS()))
    model.fit((regression(8, seed=seed) for seed in range(4)), shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 4
