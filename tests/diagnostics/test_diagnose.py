"""Planted faults are found and their remedies help. Healthy networks raise no alarm."""

import keras
import numpy as np
import planted
import pytest
from helpers import classification, network, python, regression
from keras import layers
from recipe_helpers import history_of, write
from sklearn.datasets import load_digits

import keras_bookopt as bookopt

PLANTED = planted.BEFORE_TRAINING | planted.AFTER_TRAINING


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found_and_its_remedy_helps(tmp_path, fault):
    kind, text, data = PLANTED[fault]
    if data:
        np.savez(tmp_path / "data.npz", x=data[0], y=data[1])
    recipe = write(tmp_path, text)
    run = bookopt.train(recipe, tmp_path / "faulty", verbose=False)
    report = bookopt.diagnose(recipe if fault in planted.BEFORE_TRAINING else run)
    findings = report.findings
    if kind == "noisy_gradients":
        # A lower rate cures the noise as well as a larger batch does, and is named first.
        findings = [finding for finding in findings if finding.kind != "learning_rate_too_high"]
    assert [finding.kind for finding in findings][:1] == [kind], report.summary()
    if kind == "vanishing_gradients":
        assert report.measurements.gg**0.5 > 0.05
    advice = findings[0].remedy
    words, model = planted.MODEL_AS_ADVISED.get(fault, ("", ""))
    assert words in advice.replace("\n# ", " ")
    remedy = write(tmp_path, f"extends: recipe.yaml\n{advice}\n{model}", "remedy.yaml")
    mended = bookopt.train(remedy, tmp_path / "mended", verbose=False)
    assert mended.status != "diverged"
    assert run.status == "diverged" or mended.metrics["val_loss"] < 0.85 * run.metrics["val_loss"]


def digits(*shape):
    x, y = load_digits(return_X_y=True)
    return (x / 16).reshape(-1, *shape), y, layers.Dense(10, "softmax")


def words():
    x = np.random.default_rng(0).integers(0, 20, (1500, 8))
    return x, (x == 3).any(axis=1).astype(int), layers.Dense(2, "softmax")


def residual():
    x = inputs = keras.Input((64,))
    for _ in range(6):
        x = x + layers.Dense(64)(layers.Dense(32, "gelu")(layers.LayerNormalization()(x)))
    return [keras.Model(inputs, x)]


def values(data):
    return *data, layers.Dense(1)


OURS = bookopt.optimizers
HEALTHY = {
    "linear": (list, lambda: values(planted.noisy(1500, 5, 0.5)), OURS.SGD),
    "logistic": (list, lambda: digits(64), OURS.Momentum),
    "relu": (
        lambda: [
            layers.Dense(64, "relu", kernel_regularizer=keras.regularizers.L2(1e-4)) for _ in "ab"
        ],
        lambda: digits(64),
        OURS.Nesterov,
    ),
    "tanh": (lambda: [layers.Dense(16, "tanh")], lambda: values(planted.smooth()), OURS.LBFGS),
    "dropout": (
        lambda: [layers.Dense(128, "relu"), bookopt.layers.Dropout(keep_prob=0.5)],
        lambda: digits(64),
        OURS.RMSProp,
    ),
    "batch norm": (
        lambda: [
            x
            for _ in range(4)
            for x in (layers.Dense(32), bookopt.layers.BatchNorm(), layers.ReLU())
        ],
        lambda: digits(64),
        keras.optimizers.Adam,
    ),
    "convolution": (
        lambda: [layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()],
        lambda: digits(8, 8, 1),
        OURS.Adam,
    ),
    "LSTM": (lambda: [layers.Embedding(20, 8, mask_zero=True), layers.LSTM(8)], words, OURS.Adam),
    "plain RNN": (lambda: [layers.SimpleRNN(16)], lambda: digits(8, 8), OURS.Adam),
    "residual": (residual, lambda: digits(64), OURS.Adam),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_network_raises_no_alarm(name):
    hidden, data, optimizer = HEALTHY[name]
    x, y, output = data()
    model = keras.Sequential([keras.Input(x.shape[1:]), *hidden(), output])
    model.compile(optimizer(), "mse" if output.units == 1 else "sparse_categorical_crossentropy")
    held = np.arange(len(x)) % 5 == 0
    for epochs in (0, 20):
        bookopt.fit(model, x[~held], y[~held], epochs=epochs, verbose=0, seed=0, jit_compile=False)
        report = bookopt.diagnose(model, x[~held], y[~held], validation_data=(x[held], y[held]))
        assert not report.findings, report.summary()


def dense_hessian(function, w, h=1e-4):
    steps = np.eye(len(w)) * h

    def second(a, b):
        return function(w + a + b) - function(w + a - b) - function(w - a + b) + function(w - a - b)

    return np.array([[second(a, b) for a in steps] for b in steps]) / (4 * h * h)


@pytest.mark.internals
def test_curvature_matches_a_dense_hessian_taken_in_numpy():
    x, y = regression()
    model = network(OURS.SGD(0.0))

    def loss(w):
        hidden = np.tanh(x @ w[:32].reshape(4, 8) + w[32:40])
        return np.mean((hidden @ w[40:48, None] + w[48] - y) ** 2)

    w = np.concatenate([weight.ravel() for weight in model.get_weights()]).astype(float)
    hessian = dense_hessian(loss, w)
    g = np.array([loss(w + step) - loss(w - step) for step in np.eye(49) * 1e-5]) / 2e-5
    found = bookopt.diagnose(model, x, y).eigenvalues
    np.testing.assert_allclose(found[[0, -1]], np.linalg.eigvalsh(hessian)[[0, -1]], rtol=1e-4)
    logs = model.fit(x, y, callbacks=[bookopt.callbacks.Curvature(x, y)], verbose=0).history
    np.testing.assert_allclose([*logs["gg"], *logs["gHg"]], [g @ g, g @ hessian @ g], rtol=1e-4)


def test_nothing_is_touched_and_names_stay_text(tmp_path):
    dead = layers.Dense(4, "relu", bias_initializer=keras.initializers.Constant(-99), name="b>x")
    noise = bookopt.layers.BatchNorm(), layers.Dropout(0.1), dead
    model = network(OURS.Adam(), *noise, outputs=3, metrics=["accuracy"])
    before = [variable.numpy() for variable in [*model.variables, *model.optimizer.variables]]
    report = bookopt.diagnose(model, *classification(), out=tmp_path / "page.html")
    after = [variable.numpy() for variable in [*model.variables, *model.optimizer.variables]]
    assert all((a == b).all() for a, b in zip(before, after, strict=True))
    assert not model.optimizer.built
    assert not any(variable.numpy() for variable in model.metrics_variables)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "b>x" in report.summary()
    assert "b&gt;x" in page
    assert "b>x" not in page
    assert "http" not in page.replace("data:image", "\0").partition("\0")[0]


def test_a_run_that_diverges_points_to_the_command(tmp_path):
    x, y = planted.noisy(640, 4)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    recipe = write(tmp_path, planted.ARRAYS + planted.train(planted.sgd(5), 20))
    run = bookopt.train(recipe, tmp_path / "run", ["train.log_curvature=true"], verbose=False)
    assert f"bookopt diagnose {run.folder}" in run.summary()
    assert float(history_of(run)[0]["gHg"]) > 0
    done = python("-m", "bookopt_cli", "diagnose", run.folder)
    assert (done.returncode, "1. ill_conditioning" in done.stdout) == (0, True), done.stderr
    assert (run.folder / "diagnosis.html").read_text("utf-8").count("<img") >= 4


def test_remedies_are_recipes_for_wrappers_and_several_phases(tmp_path):
    x, y = planted.first_step(3)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    dead = planted.dense(4, "relu", bias="{constant: -9}")
    model = f"model: [bidirectional: {{layer: {{gru: 2}}}}, {dead}]\n"
    phases = (
        f"train: [{{optimizer: {planted.sgd(300)}, epochs: 1}}, {{optimizer: lbfgs, epochs: 1}}]"
    )
    findings = bookopt.diagnose(write(tmp_path, planted.ARRAYS + model + phases)).findings
    assert {"dead_units", "ill_conditioning"} <= {finding.kind for finding in findings}
    for finding in findings:
        remedy = write(tmp_path, f"extends: recipe.yaml\n{finding.remedy}", "remedy.yaml")
        assert "Phase 2: lbfgs" in bookopt.check(remedy)
    remedies = {finding.kind: finding.remedy for finding in findings}
    assert "into phase 1 of `train`" in remedies["ill_conditioning"]
