"""From a checked recipe to Keras objects."""

import random

import keras
import numpy as np
import pytest
from recipe_helpers import IRIS, job_of, write

import keras_bookopt as bookopt
from keras_bookopt.commands.preparing import prepared
from keras_bookopt.recipe import catalogue, components, grid, network
from keras_bookopt.recipe.loading import Recipe
from keras_bookopt.support import seeds


@pytest.mark.parametrize(
    ("kind", "spec", "cls"),
    [
        ("optimizer", "adagrad", bookopt.optimizers.AdaGrad),
        ("optimizer", "rmsprop_nesterov", bookopt.optimizers.RMSPropNesterov),
        ("optimizer", "keras.adagrad", keras.optimizers.Adagrad),
        ("optimizer", "adamw", keras.optimizers.AdamW),
        ("layer", "batch_normalization", bookopt.layers.BatchNorm),
        ("layer", "keras.batch_normalization", keras.layers.BatchNormalization),
        ("layer", {"keras.dropout": 0.2}, keras.layers.Dropout),
        ("layer", "Max_Pooling_2D", keras.layers.MaxPooling2D),
        ("layer", "tanh", keras.layers.Activation),
        ("layer", {"bidirectional": {"layer": {"lstm": 3}}}, keras.layers.Bidirectional),
        ("initializer", {"sparse": 3}, bookopt.initializers.Sparse),
        ("loss", "mae", keras.losses.MeanAbsoluteError),
    ],
)
def test_names(kind, spec, cls):
    component = components.parse(kind, spec, ())
    assert type(component.build()) is cls
    assert components.parse(kind, component.written(), ()).written() == component.written()


def test_regularizers_and_constraints_by_name(tmp_path):
    dense = "{units: 3, kernel_regularizer: {l2: 1e-4}, kernel_constraint: {max_norm: 3}}"
    layer = job_of(tmp_path, f"model.0.dense={dense}").model.get_layer("dense_1")
    assert (layer.kernel_regularizer.l2, layer.kernel_constraint.max_value) == (1e-4, 3)


def kernels(job):
    return [layer.kernel.numpy() for layer in job.model.layers if hasattr(layer, "kernel")]


def test_dropout_and_batch_norm_change_no_other_layers_weights(tmp_path):
    plain = kernels(job_of(tmp_path, "model=[{repeat: {times: 3, layers: [dense: 4]}}]"))
    block = "[dropout: {keep_prob: 0.5}, dense: {units: 4, use_bias: no}, batch_norm, relu]"
    dressed = kernels(job_of(tmp_path, f"model=[{{repeat: {{times: 3, layers: {block}}}}}]"))
    np.testing.assert_equal(dressed, plain)
    assert len({kernel.tobytes() for kernel in plain}) == 4
    assert not np.array_equal(kernels(job_of(tmp_path, "model=[dense: 4]", "seed=1"))[0], plain[0])


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        ("[dense: 5]", 36 * 5 + 5 + 5 * 2 + 2),
        ("[conv2d: {filters: 2, kernel_size: 3}]", 9 * 2 + 2 + 32 * 2 + 2),
        ("[simple_rnn: 3]", 6 * 3 + 9 + 3 + 3 * 2 + 2),
        ("[embedding: {input_dim: 256, output_dim: 2}]", 512 + 72 * 2 + 2),
    ],
)
def test_images_fit_any_first_layer(tmp_path, model, weights):
    x = np.random.default_rng(0).integers(0, 256, (20, 6, 6), np.uint8)
    np.savez(tmp_path / "a.npz", x=x, y=np.ones((20, 2)))
    job = job_of(tmp_path, "task=regression", f"data.arrays={tmp_path}/a.npz", f"model={model}")
    assert sum(np.prod(w.shape) for w in job.model.trainable_weights) == weights


@pytest.mark.parametrize(
    ("overrides", "units", "target_shape", "loss"),
    [
        ([], 3, (), "sparse_categorical_crossentropy"),
        (["metrics=[f1_score: {average: macro}]"], 3, (3,), "categorical_crossentropy"),
        (["loss=mse"], 3, (3,), "mse"),
        (["data.dataset=breast_cancer", "metrics=[auc, accuracy]"], 1, (1,), "binary_crossentropy"),
        (["data.dataset=breast_cancer", "loss=categorical_hinge"], 2, (2,), "categorical_hinge"),
        (["data.dataset=diabetes", "task=regression"], 1, (1,), "mse"),
    ],
)
def test_targets_take_the_form_that_the_loss_and_metrics_read(
    tmp_path, overrides, units, target_shape, loss
):
    job = job_of(tmp_path, *overrides)
    assert job.model.output.shape == (None, units)
    assert job.feed("train")[1].shape[1:] == target_shape
    assert job.task.loss_component.entry.name == loss


def test_initialize_sets_the_scale_and_the_output_bias(tmp_path):
    job = job_of(tmp_path, "data.dataset=breast_cancer", "initialize=[unit_variance, output_bias]")
    job.initialize()
    x, y = job.feed("train")
    hidden = job.model.get_layer("dense_1")(job.model.get_layer("scaling")(x))
    assert np.var(hidden) == pytest.approx(1, rel=1e-4)
    assert keras.ops.sigmoid(job.model.get_layer("output").bias).numpy() == pytest.approx(
        y.mean(), abs=1e-3
    )


SPARSE = bookopt.initializers.Sparse


@pytest.mark.parametrize(
    ("text", "make"),
    [
        (
            "dense: {units: 3, bias_initializer: normal}",
            lambda: keras.layers.Dense(
                3, kernel_initializer="glorot_uniform", bias_initializer="random_normal"
            ),
        ),
        (
            "dense: {units: 3, kernel_initializer: {sparse: 2}}",
            lambda: keras.layers.Dense(3, kernel_initializer=SPARSE(2)),
        ),
        (
            "lstm: 2",
            lambda: keras.layers.LSTM(
                2,
                kernel_initializer=keras.initializers.GlorotUniform(),
                recurrent_initializer=keras.initializers.Orthogonal(),
            ),
        ),
    ],
)
def test_weights_are_those_after_seeding_python_whatever_other_threads_draw(
    tmp_path, monkeypatch, text, make
):
    shape = (None, 2, 2) if "lstm" in text else (None, 4)
    expected = []
    for place, make_layer in ((("weights", 0), make), (("output",), lambda: keras.layers.Dense(3))):
        random.seed(seeds.derive(0, *place))
        layer = make_layer()
        layer.build(shape)
        shape = layer.compute_output_shape(shape)
        expected += layer.get_weights()

    build = components.Component.build

    def build_while_another_thread_draws(component):
        random.random()
        return build(component)

    monkeypatch.setattr(components.Component, "build", build_while_another_thread_draws)
    model = f"model=[reshape: [2, 2], {text}]" if "lstm" in text else f"model=[{text}]"
    found = [weight.numpy() for weight in job_of(tmp_path, model).model.trainable_weights]
    np.testing.assert_equal(found, expected)


def test_a_wrapper_seeds_each_of_its_copies_differently_and_repeatably(tmp_path):
    model = "model=[reshape: [2, 2], bidirectional: {layer: {gru: 2}}]"
    first, second = (job_of(tmp_path, model).model.get_layer("bidirectional_1") for _ in range(2))
    np.testing.assert_equal(first.get_weights(), second.get_weights())
    assert not np.array_equal(first.forward_layer.weights[0], first.backward_layer.weights[0])


def test_layers_that_are_handed_their_seeds_draw_no_others():
    built = 0
    for entry in {e.cls: e for e in catalogue.entries("layer").values()}.values():
        required = [n for n, p in entry.parameters.items() if p.default is p.empty]
        for shape in ((None, 4), (None, 4, 4), (None, 4, 4, 2)):
            try:
                component = components.parse("layer", {entry.name: dict.fromkeys(required, 2)}, ())
                if "seed" in entry.parameters or network._makes_own_initializers(component):
                    break
                state = random.getstate()
                layer = network._with_seeded_initializers(component, random.Random(0)).build()
                layer.build(shape)
            except Exception:
                continue  # The layer needs other arguments, or inputs of another shape.
            assert random.getstate() == state, entry.name
            built += 1
            break
    assert built > 40


@pytest.mark.parametrize("name", ["hidden 1", "é", "a:b", "a/b", "1", "output", "input", "scaling"])
def test_check_refuses_a_layer_name_at_its_line(tmp_path, name):
    text = IRIS.replace("dense: 8", f"dense: {{units: 8, name: {name}}}".replace("a:b", "'a:b'"))
    with pytest.raises(bookopt.InputError, match=r"recipe.yaml:4: .*name"):
        bookopt.check(write(tmp_path, text))


@pytest.mark.parametrize("key", ["loss={mse: {name: a b}}", "train.optimizer={adam: {name: _a}}"])
def test_check_refuses_other_names_that_tensorflow_would(tmp_path, key):
    with pytest.raises(bookopt.InputError, match="name .*Use"):
        bookopt.check(write(tmp_path), [key, "model=[dense: {units: 2, name: _allowed-1.a}]"])


@pytest.mark.parametrize("padding", ["", "x" * 50])
def test_sweep_labels_keep_the_users_text(tmp_path, padding):
    values = ", ".join(f"[mae: {{name: {name} {padding}}}]" for name in ("名前", "größe"))
    recipe = Recipe(write(tmp_path), [f"sweep.metrics=[{values}]"])
    first, second = (arm.choices["metrics"] for arm in grid.arms(recipe))
    assert "名前" in first
    assert "größe" in second


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.optimizer={keras.adam: {learning_rate: 0.03}}", "metrics=[auc, precision]"],
        ["train.optimizer=muon", "data.dataset=diabetes", "task=regression", "metrics=[r2_score]"],
        [
            "train.optimizer={nesterov: {learning_rate: {cosine_decay: "
            "{initial_learning_rate: 0.1, decay_steps: 7}}}}",
            "metrics=[f1_score: {average: macro}]",
        ],
    ],
)
def test_a_float64_recipe_does_not_depend_on_floatx(tmp_path, overrides):
    def trained():
        recipe = Recipe(write(tmp_path), ["dtype=float64", *overrides])
        with prepared(recipe) as job:
            job.compile(recipe.phases[0])
            job.model.run_eagerly = True
            logs = [job.model.train_on_batch(*job.feed("train")) for _ in range(2)]
            return logs, job.model.get_weights()

    under_float32 = trained()
    bookopt.use_float64()
    np.testing.assert_equal(under_float32, trained())
