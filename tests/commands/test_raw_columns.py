"""An export's first layers make the same inputs of a table's cells as training did."""

import keras
import numpy as np
import pytest
from table_helpers import read_file, save_as

from keras_bookopt.commands.exporting import raw_columns
from keras_bookopt.data.tables import encoding, reading

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")

TEXT = {
    "when": ["2013-01-01T07:00:00Z", "2014-03-01 23:59:59.75-03:30", "", "2016-02-29T01:02+05:45"],
    "tick": ["2024-01-01 00:00:00.25", "2024-01-01 00:00:01.123456789Z", "2024-01-01", ""],
    "member": ["Yes", "no", "", "NO"],
    "gene": ["AA", "Aa", "aa", ""],
    "icd": ["0311", "311", "4019", "4019"],
}
NUMBERS = {
    "zip": ["02134", "94110", "", "123456789"],
    "dose": ["0.1", "2.5", "0.1", "3"],
    "garden": ["True", "False", "True", "True"],
    "sold": ["44197", "45000.5", "", "44300"],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    path = save_as(folder / "t.csv", TEXT | NUMBERS | {"y": [1, 2, 3, 4]})
    data = read_file(path, categorical=["gene", "icd", "zip", "dose"], dates="sold")
    keras.Model(*raw_columns.matrix(data.columns)).save(folder / "m.keras")
    return data, keras.saving.load_model(folder / "m.keras")


def as_pandas_reads(**changes):
    words = {"True": 1, "False": 0, "": np.nan}
    numbers = {k: np.array([words.get(c, c) for c in v], float) for k, v in NUMBERS.items()}
    return numbers | {name: np.array(cells, object) for name, cells in (TEXT | changes).items()}


def called(model, cells):
    return np.asarray(model(keras.tree.map_structure(keras.ops.convert_to_tensor, cells)))


def test_the_training_tables_own_columns_are_taken(trained):
    data, model = trained
    np.testing.assert_allclose(called(model, as_pandas_reads()), data.train.x, atol=1e-6)
    rounded = {k: v.astype("float32") for k, v in as_pandas_reads().items() if k in NUMBERS}
    found = called(model, as_pandas_reads() | rounded)
    np.testing.assert_allclose(found, data.train.x, atol=1e-6)


def test_made_up_cells_agree_with_predict(trained):
    data, model = trained
    rng = np.random.default_rng(0)
    cells = {column.name: raw_columns.example_cells(column, 200, rng) for column in data.columns}
    expected = encoding.read_rows(cells, data.columns, None, reading.Hints(), "float32")[0]
    np.testing.assert_allclose(called(model, cells), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "cell", "form"),
    [
        ("when", "1/2/2021", "dates as 2024-12-31"),
        ("when", "2021-02-30", "dates as 2024-12-31"),
        ("when", "2021-02-03T10:00:00+0100", "dates as 2024-12-31"),
        ("member", "maybe", "yes, no"),
    ],
)
def test_another_form_is_refused_with_the_columns_name(trained, name, cell, form):
    with pytest.raises(Exception, match=f"The column {name} takes {form}"):
        called(trained[1], as_pandas_reads(**{name: [cell] * 4}))
