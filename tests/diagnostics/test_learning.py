"""A model that does not learn always gets a finding, and the finding names the cause."""

import keras
import numpy as np
import planted
import pytest
import yaml
from helpers import network, regression
from keras import layers
from recipe_helpers import write

import keras_bookopt as bookopt
from keras_bookopt.diagnostics.optimizer_settings import settings_of
from keras_bookopt.diagnostics.trials import TrialTrainer
from keras_bookopt.objective.surface import as_batch

OURS, STOCK = bookopt.optimizers, keras.optimizers


class OurSubclass(OURS.SGD):
    pass


class WithOwnConstructor(STOCK.SGD):
    def __init__(self, rate):
        super().__init__(learning_rate=rate)


def kinds(report):
    return [finding.kind for finding in report.findings]


def two_optimizers(rate):
    if not hasattr(STOCK, "MultiOptimizer"):
        pytest.skip("This version of Keras has no MultiOptimizer.")
    adam, sgd = STOCK.Adam(rate / 10), STOCK.SGD(rate)
    return STOCK.MultiOptimizer(lambda weight: adam if "kernel" in weight.path else sgd)


@pytest.mark.parametrize(
    "make",
    [WithOwnConstructor, lambda rate: STOCK.LossScaleOptimizer(OURS.Adam(rate)), two_optimizers],
    ids=["subclass", "loss scale", "two optimizers"],
)
def test_a_tiny_rate_is_named_through_subclasses_and_wrappers(make):
    finding, *_ = bookopt.diagnose(network(make(1e-7)), *regression(400)).findings
    assert finding.kind == "learning_rate_too_low"
    assert finding.evidence["learning_rate"] == pytest.approx(1e-7)
    assert finding.evidence["best_learning_rate"] >= 1e-3
    assert isinstance(yaml.safe_load(finding.remedy), dict | None)


@pytest.mark.parametrize(
    ("make", "adaptive"),
    [
        (OurSubclass, False),
        (WithOwnConstructor, False),
        (lambda rate: STOCK.LossScaleOptimizer(OurSubclass(rate)), False),
        (type("SGD", (STOCK.Adam,), {}), True),
    ],
)
def test_the_class_decides_what_is_adaptive_and_not_its_name(make, adaptive):
    assert settings_of(network(make(0.1))).adaptive == adaptive


def test_a_trial_ends_where_gradient_descent_in_numpy_does():
    x, y = regression(40)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    model.compile(STOCK.SGD(0.01, momentum=0.5), "mse")
    rows = as_batch(x, y, rows=40, seed=0)
    x, y = (np.asarray(part, float)[:30] for part in rows[:2])
    w, velocity, losses = model.get_weights()[0].astype(float), 0, []
    for _ in range(10):
        velocity = 0.5 * velocity - 0.01 * 2 * x.T @ (x @ w - y) / 30
        w = w + velocity
        losses.append(np.mean((x @ w - y) ** 2))
    trainer = TrialTrainer(model, rows, batch_size=30, steps=10, scored_rows=30, seed=0)
    search = trainer.search(None, bookopt.diagnose(model, x, y).measurements.training)
    assert search.own.loss == pytest.approx(np.median(losses[-3:]), rel=1e-4)


def test_a_tiny_rate_is_named_although_the_start_is_lucky():
    x, _ = regression(400)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    model.set_weights([np.full((4, 1), 0.4)])
    model.compile(OURS.SGD(1e-7), "mse")
    assert kinds(bookopt.diagnose(model, x, x.sum(axis=1, keepdims=True))) == [
        "learning_rate_too_low"
    ]


def test_inputs_without_signal_are_never_cleared():
    noise = planted.normal(1200, 5)
    x, y = noise[:, :4], noise[:, 4:]
    model = network(OURS.Adam())
    for epochs in (0, 5):
        model.fit(x, y, epochs=epochs, verbose=0)
        report = bookopt.diagnose(model, x, y)
        assert kinds(report) == ["not_learning"]
        assert "no signal" in report.findings[0].message


def test_a_sound_model_is_told_that_it_has_taken_too_few_steps():
    x, y = regression(400)
    model = network(OURS.Adam())
    model.layers[-1].kernel.assign(np.zeros((8, 1)))
    assert "300 trial steps take the loss" in bookopt.diagnose(model, x, y).summary()
    model.train_on_batch(x, y)
    (finding,) = bookopt.diagnose(model, x, y).findings
    assert (finding.kind, finding.evidence["steps_taken"]) == ("not_learning", 1)
    assert "more epochs" in finding.remedy


@pytest.mark.parametrize(
    "make",
    [
        lambda: STOCK.Adadelta(1.0),
        lambda: OURS.Adam(
            STOCK.schedules.CosineDecay(0.0, 900, warmup_target=0.01, warmup_steps=9)
        ),
    ],
    ids=["a rate of 1 for Adadelta", "a warm-up from 0"],
)
def test_unusual_rates_that_work_raise_no_alarm(make):
    assert not bookopt.diagnose(network(make()), *regression(400)).findings


def test_a_loss_from_add_loss_alone_is_compared_with_the_initial_weights():
    class Reconstruction(layers.Dense):
        def call(self, inputs):
            outputs = super().call(inputs)
            self.add_loss(keras.ops.mean((outputs - inputs) ** 2))
            return outputs

    x, _ = regression(400)
    model = keras.Sequential([keras.Input((4,)), Reconstruction(4)])
    model.compile(OURS.SGD(0.1))
    model.fit(x, epochs=2, verbose=0)
    assert not bookopt.diagnose(model, x).findings
    model.compile(OURS.SGD(1e-7))
    model.set_weights([np.zeros((4, 4)) + 0.5, np.zeros(4)])
    report = bookopt.diagnose(model, x, initial_weights=model.get_weights())
    assert kinds(report) == ["learning_rate_too_low"]


def test_a_float64_recipe_is_measured_in_float64(tmp_path):
    x, y = planted.smooth(300)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    model = "dtype: float64\nmodel: [dense: 8, batch_norm, tanh, dropout: {keep_prob: 0.9}]\n"
    text = planted.ARRAYS + model + planted.train("{keras.adam: {learning_rate: 1e-8}}", 1)
    report = bookopt.diagnose(write(tmp_path, text))
    assert kinds(report) == ["learning_rate_too_low"]
    for loss in (report.measurements.loss, report.measurements.training.constant_loss):
        assert loss != float(np.float32(loss))
    assert keras.config.floatx() == "float32"
