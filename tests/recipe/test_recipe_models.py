"""From a checked recipe to Keras objects."""

import keras
import numpy as np
import pytest
from recipe_helpers import job_of

import keras_bookopt as bookopt
from keras_bookopt.recipe import components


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
