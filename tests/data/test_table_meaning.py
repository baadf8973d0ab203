"""A cell is read as it was meant, or an error names the key that settles it."""

import datetime
import shutil
import unicodedata

import numpy as np
import pytest
from table_helpers import read_file, save, save_as

from keras_bookopt import InputError
from keras_bookopt.data.columns import Column
from keras_bookopt.data.tables import encoding, source

ROWS = 60
Y = [row % 5 for row in range(ROWS)]


def repeated(*cells):
    return [cells[row % len(cells)] for row in range(ROWS)]


def seconds(*date):
    return datetime.datetime(*date, tzinfo=datetime.UTC).timestamp()


@pytest.fixture
def table(tmp_path):
    return lambda name="t.csv", **columns: save_as(tmp_path / name, {"y": Y} | columns)


def predicted(columns, rows, **hints):
    """Returns the inputs that a run with these columns makes of new rows, and its notes."""
    hints = source.hints_of(**dict.fromkeys(["sheet", "decimal", "date_order"]) | hints)
    x, _, notes = encoding.read_rows(rows, columns, None, hints, "float64")
    return x[:, 0].tolist(), notes


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (["", "length", "spam"], lambda i: [i, i % 7]),
        (["", "kind", "spam"], lambda i: [f"mail {i}", "ab"[i % 2]]),
        (["", "", "length", "spam"], lambda i: ["a", i, i % 7]),
    ],
)
def test_a_label_spelt_like_its_column_does_not_make_a_header(tmp_path, header, row):
    rows = [[*row(i), "spam" if i % 3 == 2 else "ham"] for i in range(ROWS)]
    path = save(tmp_path / "t.csv", rows, header, above=[["Spam"]])
    data = read_file(path, classify=True, target="spam")
    assert (data.sizes, data.classes) == ({"train": ROWS}, ["ham", "spam"])


def test_under_categorical_values_count_as_typed(table):
    labels = ["042", "42", "250.0", "250.00"]
    path = table(code=repeated("0311", "311", "007", "V220", "v220"), y=repeated(*labels))
    data = read_file(path, classify=True, categorical=["code", "y"])
    assert [data.classes[y] for y in data.train.y] == repeated(*labels)
    assert len(set(data.train.x[:, 0])) == 5
    assert "(5: 0311, 311, 007, V220, v220)" in "".join(data.details())
    new = {"code": ["0311", "311", "00311", "7", " V220 "]}
    assert predicted(data.columns, new)[0] == [1, 2, 0, 3, 4]


def test_a_code_that_is_only_held_out_is_not_taken_for_another(table):
    path = table(code=[*repeated("0311", "5")[:-1], "311"])
    data = read_file(path, categorical="code", split="ordered", validation=0.1)
    assert data.validation.x[-2:, 0].tolist() == [1, 0]


def test_a_stray_spelling_joins_the_common_one_but_common_ones_are_not_merged(table):
    sex = ["male", "MALE", "male", *repeated("Male", "Female")[3:]]
    assert read_file(table(sex=sex)).columns[0].categories == ["female", "male"]
    assert read_file(table(a=Y, y=sex), classify=True).classes == ["Female", "Male"]
    genes = repeated("AA", "AA", "AA", "Aa", "bb")
    for path, classify in ((table("a.csv", gene=genes), False), (table(a=Y, y=genes), True)):
        with pytest.raises(InputError, match="'AA' and 'Aa'.*`categorical`"):
            read_file(path, classify)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
@pytest.mark.parametrize(("tick", "value"), [("Yes", 1), (True, 1), (1, 1), ("no", 0)])
def test_a_tick_box_is_an_input(table, name, tick, value):
    data = read_file(table(name, smoker=repeated(tick, None)), scale=False)
    assert data.train.x[:, 0].tolist() == repeated(value, 1 - value)
    assert predicted(data.columns, {"smoker": ["yes", "no", ""]}) == ([1, 0, 1 - value], [])


def test_a_mark_that_may_be_for_thousands_is_asked_about(tmp_path):
    def pay(*cells):
        return save(tmp_path / "t.csv", zip(cells, Y, strict=False), ["pay", "y"], delimiter=";")

    assert read_file(pay("1,125", "41,800")).columns[0].high == 41.8
    with pytest.raises(InputError, match="41,800 may mark decimals or thousands.*`decimal`"):
        read_file(pay("500", "41,800"))
    data = read_file(pay("500", "41,800"), decimal="point", scale=False)
    assert data.train.x[:, 0].tolist() == [500, 41800]
    with pytest.raises(InputError, match="`decimal`"):
        predicted(data.columns, pay("41,800"))


def test_two_digit_years(table):
    born = table("born.csv", born=[f"1/25/{40 + row}" for row in range(ROWS)])
    with pytest.raises(InputError, match="row 2.*'1/25/40'.*`latest_year`"):
        read_file(born)
    (column,) = read_file(born, latest_year=2025).columns
    assert (column.low, column.high) == (seconds(1940, 1, 25), seconds(1999, 1, 25))
    (due,) = read_file(table(due=repeated("1/25/24", "1/25/54"))).columns
    assert due.high == seconds(2054, 1, 25)
    in_full = read_file(table(born=repeated("1940-01-25", "1999-01-25"))).columns
    assert predicted(in_full, {"born": ["1/25/40", "1/25/99"]}) == (pytest.approx([-1, 1]), [])


def test_versions_are_not_dates(table):
    for cells in (["1.2.3", "1.10.2", "2.4.11"], ["4-4-2", "4-3-3"]):
        assert read_file(table(a=repeated(*cells))).columns[0].categories == sorted(cells)
    either = table(a=repeated("3.10.12", "3.9.18"))
    with pytest.raises(InputError, match="`dates` or `categorical`"):
        read_file(either)
    assert read_file(either, dates="a").columns[0].low == seconds(2012, 10, 3)
    assert read_file(table(a=repeated("31.1.21", "3.9.18"))).columns[0].kind == "date"


def test_fractions_of_a_second_count_in_a_short_recording(table):
    times = [f"2024-01-01 00:00:00.{row:02}0" for row in range(ROWS)]
    x = read_file(table(t=times)).train.x[:, 0]
    steps = np.arange(ROWS)
    np.testing.assert_allclose(x, (steps - steps.mean()) / steps.std(), atol=1e-5)
    ordered = read_file(table(t=times[::-1]), order_by="t")
    assert ordered.train.y[:, 0].tolist() == Y[::-1]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_spreadsheets_day_numbers(table, name):
    expected = read_file(table("iso.csv", SaleDate=repeated("2021-01-01", "2023-03-15 12:00")))
    serials = table(name, SaleDate=repeated(44197, 45000.5))
    with pytest.raises(InputError, match="`dates` or `numbers`"):
        read_file(serials)
    np.testing.assert_array_equal(read_file(serials, dates="saledate").train.x, expected.train.x)
    assert read_file(serials, numbers="saledate").columns[0].low == 44197
    assert predicted(expected.columns, serials)[0] == repeated(-1, 1)


def test_rows_that_add_up_by_chance_are_not_totals(table):
    sparse = table(kind=(["a"] * 20 + ["b"]) * 2, y=([0] * 20 + [1]) * 2)
    assert read_file(sparse).sizes == {"train": 42}
    graded = table(grade=repeated("poor", "average", "good"), y=repeated(1, 2, 3))
    assert read_file(graded).sizes == {"train": ROWS}


@pytest.mark.parametrize(("code_page", "city"), [("cp1251", "Москва"), ("iso8859-7", "Αθήνα")])
def test_another_encoding_is_asked_for_and_remembered(tmp_path, code_page, city):
    rows = list(zip(repeated(city, "Oslo"), Y, strict=True))
    path = save(tmp_path / "t.csv", rows, ["city", "y"], encoding=code_page)
    with pytest.raises(InputError, match="`encoding`"):
        read_file(path)
    with pytest.raises(InputError, match="'klingon' is not an `encoding`"):
        read_file(path, encoding="klingon")
    data = read_file(path, encoding=code_page)
    assert data.columns[0].categories == ["oslo", city.lower()]
    for new in (path, save(tmp_path / "utf8.csv", rows, ["city", "y"])):
        assert predicted(data.columns, new) == (repeated(2, 1), [])


@pytest.mark.parametrize("code_page", ["cp1252", "utf-8", "utf-16"])
def test_the_first_accent_may_come_late(tmp_path, code_page):
    text = "city,y\n" + "Berlin,1\n" * 130_000 + "Köln,2\n" * 200_000
    (tmp_path / "t.csv").write_text(text, code_page)
    assert read_file(tmp_path / "t.csv").columns[0].categories == ["berlin", "köln"]


@pytest.mark.parametrize(
    ("name", "cells", "is_input"),
    [
        ("n", range(ROWS), False),
        ("case", range(1, ROWS + 1), False),
        ("PassengerId", range(892, 892 + ROWS), False),
        ("index", range(3 * ROWS, 0, -3), False),
        ("season", range(1950, 1950 + ROWS), True),
        ("day", range(ROWS), True),
        ("n", [*range(ROWS - 1), 7], True),
    ],
)
def test_a_row_counter_is_no_input_unless_asked_for(table, name, cells, is_input):
    path = table(a=repeated(3, 1, 2), **{name: cells})
    assert (name in [column.name for column in read_file(path).columns]) == is_input
    assert read_file(path, numbers=name).columns[-1].name == name
    assert read_file(table(**{name: cells})).columns[0].name == name


def test_copies_of_a_row_stay_in_one_split(table):
    x = np.tile(np.random.default_rng(0).normal(size=(ROWS, 2)), (5, 1))
    path = table(n=range(5 * ROWS), a=x[:, 0], b=x[:, 1], y=Y * 5)
    data = read_file(path, classify=True, validation=0.25, test=1 / 3)
    assert data.sizes == {"train": 150, "val": 50, "test": 100}
    assert sum(len(set(rows.x[:, 0])) for rows in data.splits.values()) == ROWS
    assert np.bincount(data.validation.y).tolist() == [10] * 5


def test_rows_that_are_alike_by_nature_are_split_one_by_one(table):
    a, b = np.random.default_rng(0).integers(6, size=(2, 500))
    data = read_file(table(a=a, b=b, y=a + b), validation=0.2)
    assert data.sizes == {"train": 400, "val": 100}
    assert set(map(tuple, data.validation.x)) <= set(map(tuple, data.train.x))


def test_the_training_table_can_not_be_held_out_under_another_name(table, tmp_path):
    a = [row % 7 + 0.5 for row in range(ROWS)]
    path = table(a=a)
    reversed_rows = table("other.parquet", a=a[::-1], y=Y[::-1])
    for other in (path, shutil.copy(path, tmp_path / "copy.csv"), reversed_rows):
        with pytest.raises(InputError, match="this is the training table"):
            read_file(path, test=str(other), validation=0.2)
    assert read_file(path, test=str(table("new.csv", a=a[::-1]))).sizes["test"] == ROWS


def test_columns_that_the_first_release_stored_predict_as_they_did(tmp_path):
    def category(*names):
        return [Column("a", "category", categories=list(names))]

    def saved(*cells, **how):
        return save(tmp_path / "t.csv", [[cell, 1] for cell in cells], ["a", "b"], **how)

    workbook = save_as(tmp_path / "t.xlsx", {"a": [1.5, 3]})
    assert predicted(category("15e-1", "3"), workbook)[0] == [1, 2]
    assert predicted(category("311", "aa"), {"a": ["0311", "311", "Aa"]})[0] == [1, 1, 2]
    decomposed = unicodedata.normalize("NFD", "zürich")
    assert predicted(category("oslo", decomposed), {"a": ["ZÜRICH"]})[0] == [2]
    garbled = "Москва".encode("cp1251").decode("cp1252").lower()
    cyrillic = saved(*repeated("Torgersen Island", "Москва"), encoding="cp1251")
    assert predicted(category("torgersen island", garbled), cyrillic)[0] == repeated(1, 2)
    assert predicted([Column("a", "number")], saved(500, "41,800", delimiter=";"))[0] == [500, 41.8]
    dates = {"a": ["25.1.40", "1.2.3", "2024-01-01 00:00:00.75"]}
    expected = [seconds(2040, 1, 25), seconds(2003, 2, 1), seconds(2024, 1, 1)]
    assert predicted([Column("a", "date", date_order="dmy")], dates)[0] == expected
