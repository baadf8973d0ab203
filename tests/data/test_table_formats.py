"""One table gives one result as CSV, as a workbook and as Parquet."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_helpers import read_file, save_as

from keras_bookopt.data.tables import encoding, reading

FORMATS = ("t.csv", "t.xlsx", "t.parquet")
ROWS = 7
EPOCH = datetime.datetime(1970, 1, 1)
FIRST, LAST = datetime.datetime(1905, 1, 1), datetime.datetime(2200, 1, 1)

# Each kind has its cells, and what a cell stands for. A workbook keeps 15 digits of a number.
KINDS = {
    "whole": (st.integers(-(10**14), 10**14), float),
    "float": (st.floats(-1e20, 1e20).map(lambda x: float(f"{x:.15g}")), float),
    "decimal": (st.decimals(-9999, 9999, places=3), float),
    "truth": (st.booleans(), float),
    "day": (st.dates(FIRST.date(), LAST.date()), lambda d: (d - EPOCH.date()).days * 86400),
    "moment": (
        st.datetimes(FIRST, LAST).map(lambda moment: moment.replace(microsecond=0)),
        lambda moment: (moment - EPOCH).total_seconds(),
    ),
    "word": (st.sampled_from(["Oslo", "Zürich", "東京", 'a "b"', "c;d", "e,f", "g\nh"]), None),
    "code": (st.sampled_from([0.5, 1.0, 2.5, 311.0, 1e15, -3.25]), None),
}


@st.composite
def tables(draw):
    columns = {}
    for kind in draw(st.lists(st.sampled_from(list(KINDS)), min_size=1, unique=True)):
        cells = KINDS[kind][0]
        two = draw(st.lists(cells, min_size=2, max_size=2, unique=True))
        rest = draw(st.lists(cells | st.none(), min_size=ROWS - 2, max_size=ROWS - 2))
        columns[kind] = two + rest
    return columns | {"y": [1.5 * row for row in range(ROWS)]}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(tables())
def test_random_typed_tables_give_their_own_values_in_each_format(tmp_path_factory, columns):
    paths = [save_as(tmp_path_factory.getbasetemp() / name, columns) for name in FORMATS]
    codes = ["code"] if "code" in columns else []
    read = [read_file(path, categorical=codes) for path in paths]
    for data in read:
        np.testing.assert_array_equal(data.train.x, read[0].train.x)
        assert data.train.y[:, 0].tolist() == columns["y"]
        assert [column.name for column in data.columns] == list(columns)[:-1]
        for column in data.columns:
            cells, meaning = columns[column.name], KINDS[column.name][1]
            if meaning is None:
                assert len(column.categories) == len(set(cells))
            else:
                values = [meaning(cell) for cell in cells if cell is not None]
                assert (column.low, column.high) == (min(values), max(values))
        # Whichever format a run was trained on, it predicts from the others.
        for path in paths:
            x = encoding.read_rows(path, data.columns, None, reading.Hints(), "float32")[0]
            np.testing.assert_array_equal(x, data.train.x)


@pytest.mark.parametrize("name", FORMATS[1:])
def test_typed_fractions_are_spelt_as_people_write_them(tmp_path, name):
    columns = {"id": [0.5, 1.0, 2.5] * 2, "dose": [0.5, 1.0, 2.5] * 2, "y": [1.5, 3.0, 4.5] * 2}
    path = save_as(tmp_path / name, columns)
    data = read_file(path, classify=True, categorical=["dose", "y"])
    assert (data.columns[0].categories, data.classes) == (["0.5", "1", "2.5"], ["1.5", "3", "4.5"])
    ids = encoding.read_rows(path, data.columns, "id", reading.Hints(), "float32")[1]
    assert ids.to_pylist()[:3] == ["0.5", "1", "2.5"]


@pytest.mark.parametrize("name", FORMATS[1:])
def test_typed_numbers_have_no_decimal_mark(tmp_path, name):
    columns = {
        "price": [decimal.Decimal("1.234"), decimal.Decimal("12.500")],
        "wait": [datetime.timedelta(hours=1), datetime.timedelta(days=200)],
        "text": ["1,5", "2.000"],
        "y": [0.125, 1.125],
    }
    if name == "t.parquet":
        columns["wait"] = pa.array(columns["wait"], pa.duration("ns"))
        columns["text"] = pa.array(columns["text"]).dictionary_encode()
    data = read_file(save_as(tmp_path / name, columns), decimal="comma")
    ranges = [(column.low, column.high) for column in data.columns]
    assert ranges == [(1.234, 12.5), (3600, 200 * 86400), (1.5, 2000)]


def test_a_column_of_lists_must_be_ignored(tmp_path):
    path = save_as(tmp_path / "t.parquet", {"a": [1, 5], "tags": [[1], [2, 3]], "y": [0, 1]})
    with pytest.raises(ValueError, match="column 'tags': cells of type list.*`ignore`"):
        read_file(path)
    assert len(read_file(path, ignore="tags").columns) == 1
