"""`predict` and `export`, from finished runs."""

import csv
import json
import shutil
import zipfile

import keras
import numpy as np
import pytest
from helpers import python
from PIL import Image
from recipe_helpers import IRIS, write
from sklearn.linear_model import LinearRegression, LogisticRegression
from table_helpers import HEADER, RECIPE, houses, read, save

import keras_bookopt as bookopt
from keras_bookopt.commands import baselines
from keras_bookopt.commands.exporting import folding, raw_columns
from keras_bookopt.data.dataset import Dataset
from keras_bookopt.data.sources import Rows

ROWS = houses()
NEW = houses(12, seed=1)

pytestmark = pytest.mark.filterwarnings("ignore:'Rooms' has a blank")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has moved, and its table is gone."""
    home = tmp_path_factory.mktemp("home")
    save(home / "houses.csv", ROWS)
    bookopt.train(write(home, RECIPE), home / "run", verbose=False)
    moved = shutil.move(home / "run", tmp_path_factory.mktemp("elsewhere") / "run")
    shutil.rmtree(home)
    return moved


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_predictions_reproduce_the_reported_error(run, tmp_path):
    found = bookopt.predict(run, save(tmp_path / "houses.csv", ROWS))
    result = json.loads((run / "result.json").read_text())
    errors = found["prediction"] - [row[6] for row in ROWS]
    squares = 48 * result["metrics"]["train_rmse"] ** 2 + 12 * result["metrics"]["val_rmse"] ** 2
    assert np.square(errors).sum() == pytest.approx(squares, rel=1e-4)
    assert found["Ref"].tolist() == [row[0] for row in ROWS]

    data = read(tmp_path)
    constant = np.sqrt(np.mean((data.validation.y - data.train.y.mean()) ** 2))
    assert result["baselines"]["constant"]["val_rmse"] == pytest.approx(constant)
    assert result["baselines"]["linear"]["val_rmse"] < constant / 10
    assert result["metrics"]["val_rmse"] < constant / 2


def test_the_summary_says_when_a_network_is_not_worth_it(tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 3))
    y = x @ [1, 2, 3] + np.sin(40 * x[:, 0])
    np.savez(tmp_path / "d.npz", x=x, y=y)
    text = "task: regression\ndata: {arrays: d.npz, split: ordered}\ntrain: {epochs: 2}"
    run = bookopt.train(write(tmp_path, text), tmp_path / "run", verbose=False)
    errors = LinearRegression().fit(x[:1600], y[:1600]).predict(x[1600:]) - y[1600:]
    linear = run.result["baselines"]["linear"]["val_rmse"]
    assert linear == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert "does no better than a" in run.summary()


@pytest.mark.parametrize("classes", [2, 4])
def test_the_linear_baseline_is_scikit_learns_logistic_regression(classes):
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(40, 6)), rng.normal(size=(2000, 6))
    y = np.argmax(x[:, :classes] + rng.normal(size=(40, classes)), axis=1)
    theirs = LogisticRegression(tol=1e-8).fit(x, y).predict(new)
    data = Dataset(Rows(x, y), Rows(new, theirs), None, list(range(classes)), -1)
    assert baselines.measure(data, [], ["val"])["linear"]["val_accuracy"] > 0.998


def test_columns_match_by_name(run, tmp_path):
    expected = bookopt.predict(run, save(tmp_path / "a.csv", NEW))["prediction"]
    header = ["extra", *(name.upper().replace(" ", "_") for name in HEADER[-2::-1])]
    rows = [["x", *(c.upper() if isinstance(c, str) else c for c in r[-2::-1])] for r in NEW]
    found = bookopt.predict(run, save(tmp_path / "b.csv", rows, header, delimiter=";"))
    np.testing.assert_array_equal(found["prediction"], expected)
    frame = dict(zip(HEADER, zip(*NEW, strict=True), strict=True))
    np.testing.assert_array_equal(bookopt.predict(run, frame)["prediction"], expected)
    del frame["City"]
    with pytest.raises(bookopt.InputError, match="no column 'City'"):
        bookopt.predict(run, frame)


def test_what_training_did_not_see_is_reported(run, tmp_path):
    rows = [row.copy() for row in NEW]
    rows[2][2], rows[4][1], rows[0][0] = "Lima", 1e6, "=1+1"
    with pytest.warns(UserWarning, match="has a") as caught:
        bookopt.predict(run, save(tmp_path / "a.csv", rows), tmp_path / "p.csv", spread=True)
    notes = " ".join(str(warning.message) for warning in caught)
    assert "'City' has a category that the model does not know ('Lima')" in notes
    assert "'Size m2' has a value far outside" in notes
    assert "a.csv, row 6" in notes
    written = rows_of(tmp_path / "p.csv")
    assert [row["Ref"] for row in written[:2]] == ["'=1+1", "0001"]
    assert all(float(row["spread"]) > 0 for row in written)
    with pytest.raises(bookopt.InputError, match="would overwrite"):
        bookopt.predict(run, tmp_path / "a.csv", tmp_path / "a.csv")


WITHOUT_US = """
import json, sys
sys.modules["keras_bookopt"] = None
import keras, numpy as np, tensorflow as tf
columns = json.load(open("columns.json"))
arrays = {k: np.array(v, object if isinstance(v[0], str) else float) for k, v in columns.items()}
served = tf.saved_model.load("served")
named = {k.replace(" ", "_"): tf.constant(v) for k, v in arrays.items()}
outputs = [
    keras.saving.load_model("m.keras").predict(arrays, verbose=0),
    served.serve(arrays),
    *served.signatures["serving_default"](**named).values(),
]
print(json.dumps([np.ravel(output).tolist() for output in outputs]))
"""


def test_commands_and_exports_work_in_fresh_processes(run, tmp_path):
    rows = [row.copy() for row in NEW]
    rows[0][2], rows[1][2], rows[2][4], rows[4][4] = "Lima", "ZÜRICH", "", "2024-02-29T13:14:15"
    save(tmp_path / "new.csv", rows)
    done = python("-m", "bookopt_cli", "predict", run, "new.csv", "-o", "p.csv", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "Wrote 12 predictions to p.csv\n")
    assert "Lima" in done.stderr
    expected = [float(row["prediction"]) for row in rows_of(tmp_path / "p.csv")]

    for name in ("m.keras", "served", "served"):
        assert bookopt.export(run, tmp_path / name).error < 1e-5
    assert b"bookopt" not in zipfile.ZipFile(tmp_path / "m.keras").read("config.json")
    columns = dict(list(zip(HEADER, zip(*rows, strict=True), strict=True))[1:-1])
    (tmp_path / "columns.json").write_text(json.dumps(columns, default=str))
    done = python("-c", WITHOUT_US, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]
    np.testing.assert_allclose(json.loads(done.stdout.splitlines()[-1]), [expected] * 3, rtol=1e-5)

    exported = keras.saving.load_model(tmp_path / "m.keras")
    assert not {"Rescaling", "BatchNormalization"} & {type(x).__name__ for x in exported.layers}
    one = {
        k: keras.ops.convert_to_tensor(v[:1], exported.input[k].dtype)
        for k, v in columns.items()
        if k in ("City", "Size m2")
    }
    one |= {
        "Garden": np.ones(1),
        "Rooms": np.ones(1),
        "Sold": keras.ops.convert_to_tensor(["1/2/2021"]),
    }
    with pytest.raises(Exception, match="vocabulary"):
        exported(keras.tree.map_structure(keras.ops.convert_to_tensor, one))


def test_an_export_that_disagrees_is_not_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(raw_columns, "DAY", 90_000)
    with pytest.raises(bookopt.InputError, match="differs from the run"):
        bookopt.export(run, tmp_path / "m.keras")
    assert not list(tmp_path.iterdir())
    for taken in (run, run / "model.keras"):
        with pytest.raises(bookopt.InputError, match="another name"):
            bookopt.export(run, taken)


@pytest.mark.parametrize("target", ["city", "[garden, price]"])
def test_labels_come_back_as_they_were_written(tmp_path, target):
    rows = [[*r[:2], f"={r[2]}", *r[3:6], "dear" if r[1] > 1000 else "cheap"] for r in ROWS]
    table = save(tmp_path / "houses.csv", rows)
    overrides = ["task=classification", f"data.target={target}", "data.validation=0"]
    run = bookopt.train(write(tmp_path, RECIPE), tmp_path / "run", overrides, verbose=False)
    found = bookopt.predict(run, table, tmp_path / "p.csv")
    if target == "city":
        hits = found["prediction"] == [row[2] for row in rows]
        assert rows_of(tmp_path / "p.csv")[0]["prediction"].startswith("'=")
        total = sum(found[f"probability_{label}"] for label in run.result["classes"])
        np.testing.assert_allclose(total, 1, rtol=1e-5)
    else:
        hits = [found[f"prediction_{HEADER[i]}"] == [str(r[i]) for r in rows] for i in (3, 6)]
    assert np.mean(hits) == pytest.approx(run.metrics["train_accuracy"])


@pytest.mark.internals
def test_odd_names_spellings_and_blank_rows(tmp_path):
    names = ["İzmir", "New  York", "McÉlan", "1,000", "1", "12345678901"]
    save(tmp_path / "houses.csv", [[names[i % 6], i % 6] for i in range(30)], ["class", "price"])
    run = bookopt.train(write(tmp_path, RECIPE), tmp_path / "run", ["data.id=null"], verbose=False)
    assert len(set(bookopt.predict(run, {"class": names})["prediction"])) == 6
    assert bookopt.export(run, tmp_path / "served").error < 1e-5
    with pytest.warns(UserWarning, match="1 of 2 rows"):
        found = bookopt.predict(run, {"class": [np.nan, 12345678901.0], "other": [1, "a"]})
    assert len(found) == 2


def test_arrays_and_pictures(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (40, 6, 8), dtype=np.uint8)
    np.savez(tmp_path / "d.npz", x=x, y=np.arange(40) % 2)
    text = """\
        task: classification
        data: {arrays: d.npz}
        dtype: mixed_bfloat16
        model: [conv2d: {filters: 2, kernel_size: 3}, batch_norm, relu, dense: 3]
        train: {epochs: 1}
    """
    run = bookopt.train(write(tmp_path, text), tmp_path / "run", verbose=False)
    expected = bookopt.predict(run, tmp_path / "d.npz")["probability_1"]
    np.testing.assert_allclose(expected, run.model.predict(x, verbose=0)[:, 0], atol=0.03)
    (tmp_path / "pictures").mkdir()
    for i in range(2):
        Image.fromarray(x[i]).convert("RGB").save(tmp_path / "pictures" / f"{i}.PNG")
    found = bookopt.predict(run, tmp_path / "pictures")
    assert found["file"].tolist() == ["0.PNG", "1.PNG"]
    np.testing.assert_allclose(found["probability_1"], expected[:2], atol=1e-6)
    with pytest.warns(UserWarning, match="Do not rescale"):
        bookopt.predict(run, x / 255)
    with pytest.raises(bookopt.InputError, match=r"takes \(rows, 6, 8\)"):
        bookopt.predict(run, x.swapaxes(1, 2))
    exported = keras.saving.load_model(bookopt.export(run).path)
    np.testing.assert_allclose(exported(x)[:, 0], expected, atol=1e-5)


def _branching():
    x = keras.Input((4,))
    y = bookopt.layers.BatchNorm()(bookopt.layers.Dropout(keep_prob=0.5)(x))
    return keras.Model(x, x + y)


L, OURS = keras.layers, bookopt.layers


@pytest.mark.parametrize(
    ("hidden", "left"),
    [
        (lambda: [L.Dense(4, "tanh"), OURS.BatchNorm(), OURS.Dropout(keep_prob=0.5)], []),
        (lambda: [OURS.Dropout(keep_prob=0.5), L.Activation("tanh")], ["Rescaling"]),
        (lambda: [OURS.Dropout(keep_prob=0.5, inverted=True), L.Activation("tanh")], []),
        (lambda: [L.Reshape((2, 2)), OURS.Dropout(keep_prob=0.7), L.LSTM(3)], []),
        (lambda: [L.Dense(3, kernel_initializer=bookopt.initializers.FanInUniform())], []),
        (
            lambda: [
                *(L.Reshape((2, 2)), OURS.BatchNorm(), L.Conv1D(2, 2, padding="same")),
                *(OURS.Dropout(keep_prob=0.5), L.MaxPooling1D(), L.Flatten()),
            ],
            ["BatchNormalization"],
        ),
        (lambda: [_branching()], []),
    ],
)
@pytest.mark.internals
def test_folding_is_exact(hidden, left):
    model = keras.Sequential([keras.Input((4,)), *hidden(), L.Dense(2)])
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.2, 1, w.shape) for w in model.weights])
    inputs = keras.Input((4,))
    stock = folding.folded(model, inputs, inputs, strict=True)
    x = rng.normal(size=(9, 4))
    np.testing.assert_allclose(stock(x), model(x), rtol=1e-5, atol=1e-5)
    assert "bookopt" not in stock.to_json()
    kinds = [type(layer).__name__ for layer in stock.layers]
    assert [kind for kind in kinds if kind in ("Rescaling", "BatchNormalization")] == left


OWN_LAYER = """
import keras
class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x
def model():
    return keras.Sequential([Twice(), keras.layers.Dense(3, "softmax")])
"""


def test_a_layer_of_the_users_own(tmp_path):
    write(tmp_path, OWN_LAYER, "own.py")
    text = IRIS.replace("- dense: 8\n  - relu", "python: own.py:model")
    run = bookopt.train(write(tmp_path, text), tmp_path / "run", allow_code=True, verbose=False)
    with pytest.raises(bookopt.InputError, match="--allow-code"):
        bookopt.predict(run, [[5, 3, 1, 1]])
    assert len(bookopt.predict(run, [[5, 3, 1, 1]], allow_code=True)) == 1
    with pytest.raises(bookopt.InputError, match="Twice.*SavedModel"):
        bookopt.export(run, allow_code=True)
    assert bookopt.export(run, tmp_path / "served", allow_code=True).error < 1e-5


def test_reading_keys_reach_predict_export_and_a_longer_run(tmp_path):
    columns = {"n": range(30), "city": ["Москва", "Oslo"] * 15, "member": ["yes", "no", "no"] * 10}
    columns |= {"zip": [10115, 75001, 2134] * 10, "price": range(30)}
    rows = list(zip(*columns.values(), strict=True))
    save(tmp_path / "houses.csv", rows, list(columns), encoding="cp1251")
    recipe, out = write(tmp_path, RECIPE), tmp_path / "run"
    keys = ["data.id=null", "data.encoding=cp1251", "data.categorical=zip", "train.epochs=1"]
    bookopt.train(recipe, out, keys, verbose=False)
    run = bookopt.train(recipe, out, [*keys, "data.decimal=point", "train.epochs=2"], verbose=False)
    other = save(tmp_path / "koi.csv", rows, list(columns), encoding="koi8_r")
    found = bookopt.predict(run, other, encoding="koi8_r")
    assert found.notes == []
    exported = bookopt.export(run)
    assert exported.inputs == {"city": "string", "member": "string", "zip": "float64"}
    cells = {name: np.array(columns[name], object) for name in ("city", "member")}
    model = keras.saving.load_model(exported.path)
    outputs = model.predict(cells | {"zip": np.array(columns["zip"])}, verbose=0)
    np.testing.assert_allclose(outputs[:, 0], found["prediction"], rtol=1e-4, atol=1e-4)
    assert bookopt.export(run, tmp_path / "served").error < 1e-5
