"""A `python` source that returns `tf.data` datasets."""

import numpy as np
import pytest
from recipe_helpers import write

import keras_bookopt as bookopt
from keras_bookopt.commands.preparing import prepared
from keras_bookopt.data import stream_mixing
from keras_bookopt.recipe.loading import Recipe

CODE = """
import numpy as np
import tensorflow as tf

x = np.random.default_rng(0).normal(100, 5, (1000, 3)).astype("float32")
x = x[x[:, 0].argsort()]
y = np.where(x[:, 0] > 100, "high", "low")

def rows(): return tf.data.Dataset.from_tensor_slices((x, y))
def shuffled(): return rows().shuffle(1000).batch(77)
def given(): return rows().skip(100), rows().take(100)
def leaky():
    mixed = rows().shuffle(1000)
    return mixed.skip(100), mixed.take(100)
def square(): return rows().batch(10, drop_remainder=True)
def endless(): return rows().repeat()
def noisy():
    pairs = lambda: zip(x + np.random.rand(), y)
    return tf.data.Dataset.from_generator(pairs, output_signature=rows().element_spec)
def holed(): return tf.data.Dataset.from_tensor_slices((np.where(x == x[700, 1], np.nan, x), y))
def relabelled(): return tf.data.Dataset.from_tensor_slices((x, y[::-1]))
def numbers(): return tf.data.Dataset.from_tensor_slices((x, 1000 * x[:, 0]))
"""
RECIPE = """\
task: classification
data: {python: stream.py:rows}
model: [dense: 4, batch_norm]
train: {optimizer: {adam: {learning_rate: 0.05}}, epochs: 2, batch_size: 50}
"""


def recipe_for(folder, name):
    write(folder, CODE, "stream.py")
    return write(folder, RECIPE.replace(":rows", f":{name}"))


def splits_of(folder, name):
    with prepared(Recipe(recipe_for(folder, name), allow_code=True)) as job:
        batches = {split: list(job.feed(split)[0]) for split in job.data.splits}
    return job, {split: np.concatenate([x for x, _ in b]) for split, b in batches.items()}


def test_a_stream_is_split_alike_in_any_order_and_scaled_by_its_training_rows(tmp_path):
    (job, first), (other, second) = (splits_of(tmp_path, name) for name in ("rows", "shuffled"))
    assert set(first["val"][:, 0]) == set(second["val"][:, 0])
    assert not set(first["val"][:, 1]) & set(second["train"][:, 1])
    assert job.data.sizes == {"train": len(first["train"]), "val": len(first["val"])}
    assert 160 < len(first["val"]) == 1000 - len(first["train"]) < 240
    np.testing.assert_allclose(job.data.input_scaling.spread, first["train"].std(0), rtol=1e-4)
    np.testing.assert_array_equal(job.contents()[1], other.contents()[1])
    assert job.stream_checksum() == other.stream_checksum()
    assert job.stream_checksum() != splits_of(tmp_path, "relabelled")[0].stream_checksum()
    assert splits_of(tmp_path, "given")[0].data.sizes == {"train": 900, "val": 100}


def test_a_stream_trains_and_extends_exactly(tmp_path):
    def train(out, *overrides, name="shuffled"):
        recipe = recipe_for(tmp_path, name)
        return bookopt.train(recipe, tmp_path / out, overrides, allow_code=True, verbose=False)

    whole = train("whole")
    train("parts", "train.epochs=1")
    assert train("parts").result["weights_sha256"] == whole.result["weights_sha256"]
    assert whole.metrics["val_accuracy"] > 0.9
    assert bookopt.predict(whole, [[108, 100, 100]])["prediction"].tolist() == ["high"]
    # The targets have a standard deviation of 5,000.
    assert train("numbers", "task=regression", name="numbers").metrics["val_rmse"] < 1500


def test_a_sorted_stream_is_mixed_anew_in_each_epoch(tmp_path):
    with prepared(Recipe(recipe_for(tmp_path, "rows"), allow_code=True)) as job:
        (batches, _), (order,) = job.data.training_feed(job.task.targets, 100, seed=0)

        def first_column(epoch):
            order.on_epoch_begin(epoch)
            return np.concatenate([x[:, 0] for x, _ in batches])

        first, second, first_again = map(first_column, (0, 1, 0))
    np.testing.assert_array_equal(first, first_again)
    np.testing.assert_array_equal(np.sort(first), np.sort(second))
    for other in (np.arange(len(first)), second):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.15
    assert job.data.train.y[:200].mean() == pytest.approx(0.5, abs=0.15)


def test_a_sorted_stream_too_large_to_mix_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_mixing, "WINDOW_BYTES", 4000)
    monkeypatch.setattr("keras_bookopt.backend.tensorflow.streams._CHUNK_VALUES", 150)

    def check(name, *overrides):
        return bookopt.check(recipe_for(tmp_path, name), overrides, allow_code=True)

    for arguments in (["rows"], ["numbers", "task=regression"]):
        with pytest.raises(bookopt.InputError, match="sorted by its targets"):
            check(*arguments)
    assert "Phase 1" in check("shuffled")
    assert "Phase 1" in check("rows", "train.shuffle=false")


@pytest.mark.parametrize("kinds", [2, 10, 1000])
@pytest.mark.parametrize("windows", [2, 50])
def test_sorted_labels_are_told_from_mixed_ones(kinds, windows):
    labels = np.random.default_rng(0).integers(0, kinds, 10_000)
    verdicts = [
        stream_mixing.differs_between_windows(np.split(y, 100), kinds, len(y) // windows)
        for y in (labels, np.sort(labels))
    ]
    assert verdicts == [False, True]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("leaky", "training rows too"),
        ("square", "rows or batches"),
        ("endless", "never ends"),
        ("noisy", "without a leak"),
        ("holed", r"x\[700, 1\] is nan"),
    ],
)
def test_a_stream_that_cannot_be_used_is_refused(tmp_path, name, message):
    with pytest.raises(bookopt.InputError, match=message):
        bookopt.check(recipe_for(tmp_path, name), allow_code=True)
