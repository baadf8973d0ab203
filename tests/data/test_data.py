"""Sources, splits and scaling."""

import gzip
import io
import struct
import zipfile

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipe_helpers import job_of

import keras_bookopt as bookopt
from keras_bookopt.data import sources
from keras_bookopt.data.splits import split

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 3)), np.arange(20) % 2
IMAGES = RNG.integers(0, 256, (20, 4, 5), np.uint8)


def job_on(folder, *overrides, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return job_of(folder, f"data.arrays={folder}/a.npz", *overrides)


@given(
    counts=st.lists(st.integers(1, 60), min_size=2, max_size=6),
    share=st.floats(0.05, 0.5),
    seed=st.integers(0, 99),
)
def test_rows_sorted_by_label_get_a_stratified_split(counts, share, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    kept, held = split(len(labels), share, seed, labels)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(held) == max(1, round(share * len(labels)))
    held_counts = np.bincount(labels[held], minlength=len(counts))
    np.testing.assert_array_less(abs(held_counts - share * np.array(counts)), 2)


def test_splits_are_shuffled_by_the_seed():
    first, again, other = (split(100, 0.2, seed)[1].tolist() for seed in (0, 0, 1))
    assert first == again != other
    assert np.ptp(first) > 50


def test_columns_are_scaled_by_the_training_rows_and_a_constant_is_not_divided(tmp_path):
    x = np.c_[X * [1, 100, 0.01] + 5, np.full(20, 0.1)]
    job = job_on(tmp_path, x=x, y=Y, x_test=x + 1000, y_test=Y)
    scaling = job.model.get_layer("scaling")
    scaled = np.array(scaling(job.data.train.x))
    np.testing.assert_allclose(scaled.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(scaled.std(0), [1, 1, 1, 0], atol=1e-4)
    np.testing.assert_allclose(np.array(scaling(job.data.test.x))[:, 3], 1000)


def test_images_are_scaled_by_channel(tmp_path):
    colour = np.stack([IMAGES, IMAGES // 8], axis=-1)
    for x, axes in ((IMAGES, (0, 1, 2)), (colour, (0, 1, 2))):
        job = job_on(tmp_path, x=x, y=Y)
        rows = job.data.train.x
        expected = (rows - rows.mean(axes)) / rows.std(axes)
        np.testing.assert_allclose(job.model.get_layer("scaling")(rows), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.array(["no", "yes"])[Y], ["no", "yes"]),
        (np.array([b"no", b"yes"])[Y], ["no", "yes"]),
        (Y[:, None] * 4.0 - 1, [-1, 3]),
        (np.eye(2)[Y], [0, 1]),
    ],
)
def test_labels_in_any_form(tmp_path, y, classes):
    data = job_on(tmp_path, "data.validation=0", X=X, Y=y).data
    assert data.classes == classes
    np.testing.assert_array_equal(data.train.y, Y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "must hold `x` and `y`, but holds: a, b"),
        ({"x": X, "y": Y[:5]}, "one row for each example"),
        ({"x": np.where(X[7, 1] == X, np.nan, X), "y": Y}, r"x\[7, 1\] is nan"),
        ({"x": X.astype(object), "y": Y}, "not an .npz file of numbers"),
        ({"x": X, "y": Y, "weights": Y}, "holds weights, which training would not use"),
        ({"x": X, "y": Y, "x_train": X, "y_train": Y}, "holds x, y, which"),
        ({"x": X, "y": Y, "x_val": X}, "must hold `x_val` and `y_val`"),
        ({"x": X, "y": Y, "X": X}, "differ only in case"),
        ({"x": X, "y": Y * 0}, "nothing to learn"),
        ({"x": X, "y": X}, "one-hot"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "label 2"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "another shape"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    with pytest.raises(bookopt.InputError, match=message):
        job_on(tmp_path, **arrays)


def test_validation_rows_in_the_file_are_the_validation_rows(tmp_path):
    arrays = {"x": X, "y": Y, "x_val": X[:6] + 1, "y_val": Y[:6]}
    job = job_on(tmp_path, **arrays)
    np.testing.assert_array_equal(job.data.train.x, X)
    np.testing.assert_array_equal(job.data.validation.x, X[:6] + 1)
    assert job.describe()[0].startswith("Rows: 20 training, 6 validation. ")
    with pytest.raises(bookopt.InputError, match="its own validation rows"):
        job_on(tmp_path, "data.validation=0.3", **arrays)


def test_an_array_too_large_for_memory_is_named(tmp_path):
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": (10**16, 4)}
    np.lib.format.write_array_header_1_0(header, description)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(bookopt.InputError, match="a.npz is damaged, or too large"):
        job_of(tmp_path, f"data.arrays={tmp_path}/a.npz")


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


def test_idx_folders(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    with pytest.raises(bookopt.InputError, match="one train-labels"):
        sources.read_idx(tmp_path)
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(Y))
    (tmp_path / "T10K-IMAGES-IDX3-UBYTE").write_bytes(idx(IMAGES[:3]))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(Y[:3]))
    np.testing.assert_equal(
        tuple(sources.read_idx(tmp_path)), ((IMAGES, Y), (IMAGES[:3], Y[:3]), True, None)
    )
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(Y)[:-1])
    with pytest.raises(bookopt.InputError, match="announces 20 values and has 19"):
        sources.read_idx(tmp_path)


def test_keras_datasets_keep_their_test_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(
        keras.datasets.mnist, "load_data", lambda: ((IMAGES, Y), (IMAGES[:4], Y[:4]))
    )
    data = job_of(tmp_path, "data.dataset=mnist").data
    assert [len(rows.x) for rows in data.splits.values()] == [16, 4, 4]


def test_a_large_offset_needs_float64_and_is_then_exact(tmp_path):
    with pytest.raises(bookopt.InputError, match="column 1 .*float64"):
        job_on(tmp_path, x=X + np.array([0, 1.7e9, 0]), y=Y)
    job = job_on(tmp_path, "dtype=float64", x=X + 1.7e9, y=Y)
    np.testing.assert_allclose(
        np.mean(job.model.get_layer("scaling")(job.data.train.x), 0), 0, atol=1e-6
    )


def test_padding_reaches_a_mask_unscaled(tmp_path):
    job = job_on(tmp_path, "model=[masking, gru: 2]", x=IMAGES * 1.0, y=Y)
    assert "scaling" not in [layer.name for layer in job.model.layers]
