"""Reading, splitting and fitting tables."""

import csv
import datetime
import gzip

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from recipe_helpers import write
from table_helpers import HEADER, RECIPE, houses, read, save

import keras_bookopt as bookopt
from keras_bookopt.data.tables import numbers, table_files
from keras_bookopt.data.tables.dates import Dates

ROWS = houses()
TOTALS = [sum(r[1] for r in ROWS), None, None, None, None, sum(r[6] for r in ROWS)]


def by_type(**spellings):
    return lambda cell: spellings.get(type(cell).__name__, lambda c: c)(cell)


def german(x):
    return f"{x:,}".translate(str.maketrans(",.", ".,"))


SAVED_AS = {
    "byte-order mark": {"encoding": "utf-8-sig"},
    "Windows": {"encoding": "cp1252"},
    "Unicode text": {"encoding": "utf-16", "delimiter": "\t"},
    "old Mac": {"lineterminator": "\r"},
    "all quoted": {"quoting": csv.QUOTE_ALL},
    "bars": {"delimiter": "|"},
    "decimal commas": {"delimiter": ";", "spell": by_type(float=german)},
    "quoted decimal commas": {"spell": by_type(float=german)},
    "accounts": {
        "spell": by_type(float="$ {:,.2f}".format, int=lambda n: f"({-n})" if n < 0 else n)
    },
    "title": {"above": [["Price"], [], ["Houses, sold", "", ""], ["sep=,"]]},
    "title on two lines": {"above": [["Houses\nsold"]]},
    "capitals": {"header": [f" {n.upper()}" for n in HEADER], "spell": by_type(str=str.upper)},
    "padding": {"spell": lambda c: f" {'' if c is None else c}\xa0"},
    "words": {"spell": by_type(NoneType=lambda _: "N/A", bool=lambda b: "Yes" if b else "no")},
    "infinite": {"spell": by_type(NoneType=lambda _: "-inf")},
    **{
        form: {"spell": by_type(date=lambda d, form=form: d.strftime(form))}
        for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%B %d, %Y", "%d-%b-%y", "%Y/%m/%d 0:00")
    },
}


def assert_same(a, b):
    for split, rows in a.splits.items():
        np.testing.assert_array_equal(rows.x, b.splits[split].x)
        np.testing.assert_array_equal(rows.y, b.splits[split].y)


@pytest.fixture
def clean(tmp_path):
    save(tmp_path / "houses.csv", ROWS)
    return read(tmp_path)


def test_columns_are_fitted_to_the_training_rows_alone(tmp_path):
    rows = [row.copy() for row in ROWS]
    rows[-1][1:3] = 1e9, "Lima"
    save(tmp_path / "houses.csv", rows)
    data = read(tmp_path, "data.split=ordered")
    size, city, garden, sold, rooms = data.columns
    sizes = np.array([row[1] for row in ROWS[:48]])
    np.testing.assert_allclose(data.train.x[:, 0], (sizes - sizes.mean()) / sizes.std(), atol=1e-6)
    assert (size.high, city.categories) == (sizes.max(), ["oslo", "são paulo", "zürich"])
    assert rooms.fill == np.median([row[5] for row in ROWS[:48] if row[5] is not None])
    assert (garden.kind, sold.kind, len(sold.periods)) == ("boolean", "date", 2)
    assert data.validation.x[-1, 1] == 0
    assert data.validation.y[:, 0].tolist() == [row[6] for row in ROWS[48:]]


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, clean, how):
    save(tmp_path / "houses.csv", ROWS, **SAVED_AS[how])
    assert_same(clean, read(tmp_path))


def test_empty_rows_and_unnamed_columns_are_passed_over(tmp_path, clean):
    rows = [[i, *row, None] for i, row in enumerate(ROWS)]
    save(
        tmp_path / "houses.csv",
        [[], *rows[:9], [None] * 9, [" "], *rows[9:], []],
        ["", *HEADER, ""],
    )
    assert_same(clean, read(tmp_path))


def test_other_formats_read_as_the_clean_file(tmp_path, clean):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in [[], ["A title"], HEADER, *ROWS[:5], [], *ROWS[5:]]:
        sheet.append([None, *row])
    book.save(tmp_path / "h.xlsx")
    columns = dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))
    parquet.write_table(pa.table(columns), tmp_path / "h.parquet")
    (tmp_path / "h.csv.gz").write_bytes(gzip.compress((tmp_path / "houses.csv").read_bytes()))
    for name in ("h.xlsx", "h.parquet", "h.csv.gz"):
        assert_same(clean, read(tmp_path, f"data.table={tmp_path / name}"))
    book.copy_worksheet(sheet)
    book.save(tmp_path / "h.xlsx")
    with pytest.raises(bookopt.InputError, match="both fit"):
        read(tmp_path, f"data.table={tmp_path / 'h.xlsx'}")
    assert_same(clean, read(tmp_path, f"data.table={tmp_path / 'h.xlsx'}", "data.sheet=data"))


def test_the_size_of_a_batch_changes_nothing(tmp_path, monkeypatch):
    rows = houses(3000)
    for i, row in enumerate(rows[:2000]):
        row[1], row[5], row[6] = i, None, i
    save(tmp_path / "houses.csv", rows, **SAVED_AS["decimal commas"])
    whole = read(tmp_path)
    monkeypatch.setattr(table_files, "_BLOCK_BYTES", 1 << 10)
    assert_same(whole, read(tmp_path))
    assert whole.columns[-1].kind == "number"


def with_cell(row, column, value):
    rows = [r.copy() for r in ROWS]
    rows[row][column] = value
    return rows


def with_column(column, spell):
    return [[*r[:column], spell(i), *r[column + 1 :]] for i, r in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_cell(4, 6, None), "row 6, column 'Price': the target is blank"),
        ([[" "], [], *with_cell(4, 1, "12 m")], "row 8, column 'Size m2': '12 m' is not a number"),
        (with_cell(4, 1, "12,5"), "row 6, column 'Size m2'.*decimal mark is '.'"),
        (with_cell(4, 4, "2021-02-30"), "row 6, column 'Sold': '2021-02-30' is not a date"),
        (with_column(4, lambda i: f"1/{i % 12 + 1}/2021"), "'1/2/2021' can be read in two"),
        (with_column(1, lambda i: f"{i % 25} kg"), "numbers with text"),
        (with_column(2, lambda i: f"street {i}"), "60 different texts.*`ignore`"),
        ([["Total 2024", *TOTALS], *ROWS], "row 2: this is a row of totals"),
        ([*ROWS, [None, *TOTALS]], "row 62: this is a row of totals"),
        (with_column(4, lambda i: f"24-01-{i % 20 + 1:02}"), "can be read in two ways"),
        ([*ROWS, HEADER, *ROWS], "row 62.*second header"),
        ([*ROWS[:3], ["a note"], *ROWS[3:]], "row 5: there are 1 cells"),
        ([], "no rows below its header"),
    ],
)
def test_a_doubtful_table_gets_a_message_with_its_place(tmp_path, rows, message):
    save(tmp_path / "houses.csv", rows)
    with pytest.raises(bookopt.InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"PK\3\4\0\0\0\x81", "not text"),
        (b"ref,a,A,price\n1,2,3,4", "two columns named 'A'"),
        (b"ref,a,prize\n1,2,3", "no column 'price'. Did you mean 'prize'"),
        (b"ref;a;price\n1;1.234;3\n2;2.345;4", "may mark decimals or thousands"),
        (b'ref,price,a\n1,2,"x\n2,3,y\n3,4,z\n', "row 2, column 'a': a quote opens"),
        (b"ref,price" + b",a" * 5000, "at most 5,000 columns"),
    ],
    ids=range(7),
)
def test_a_broken_file_gets_a_message(tmp_path, content, message):
    (tmp_path / "houses.csv").write_bytes(content)
    with pytest.raises(bookopt.InputError, match=message):
        read(tmp_path)


def test_hints_settle_what_no_cell_shows(tmp_path):
    (tmp_path / "houses.csv").write_text("ref;a;d;price\n1;1.234;1/2/21;3\n2;2.345;1/3/21;4")
    data = read(tmp_path, "data.decimal=comma", "data.date_order=mdy", "data.validation=0")
    a, d = data.columns
    assert (a.low, d.high - d.low) == (1234, 86400)


def test_hints_bind(tmp_path):
    months = with_column(4, lambda i: f"01/{i % 13 + 1:02}/2021")
    save(tmp_path / "houses.csv", months)
    with pytest.raises(bookopt.InputError, match="'01/13/2021' is not a date"):
        read(tmp_path, "data.date_order=dmy")
    book = openpyxl.Workbook()
    for row in [
        ["ref", "a", "total", "price"],
        [1, "1,100", "total", 1.125],
        [2, 2.125, "part", 2],
    ]:
        book.active.append(row)
    book.save(tmp_path / "h.xlsx")
    data = read(
        tmp_path, f"data.table={tmp_path}/h.xlsx", "data.decimal=comma", "data.validation=0"
    )
    assert (data.columns[0].low, data.columns[0].high, data.train.y[0]) == (1.1, 2.125, 1.125)


def test_rows_sorted_by_label_are_split_in_proportion(tmp_path):
    labels = ["NA"] * 40 + ["EU ", "EU", "EU", "EU"] * 5
    save(tmp_path / "houses.csv", with_column(6, labels.__getitem__))
    with pytest.raises(bookopt.InputError, match="list the target under `categorical`"):
        read(tmp_path, "task=classification")
    data = read(tmp_path, "task=classification", "data.categorical=price")
    assert data.classes == ["EU", "NA"]
    assert np.bincount(data.validation.y).tolist() == [4, 8]


def test_a_time_series_is_validated_on_its_newest_rows(tmp_path):
    newest_first = sorted(ROWS, key=lambda row: row[4], reverse=True)
    save(tmp_path / "houses.csv", newest_first)
    with pytest.raises(bookopt.InputError, match="order_by: Sold"):
        read(tmp_path, "data.split=ordered")
    data = read(tmp_path, "data.order_by=sold", "data.test=10%")
    assert sorted(data.test.y[:, 0]) == sorted(row[6] for row in newest_first[:6])


def test_other_files_and_blank_targets(tmp_path):
    save(tmp_path / "houses.csv", with_cell(0, 6, None))
    other = save(tmp_path / "v.csv", [row[::-1] for row in ROWS[1:8]], HEADER[::-1])
    data = read(tmp_path, f"data.validation={other}", "data.skip_blank_targets=true")
    assert data.sizes == {"train": 59, "val": 7}
    np.testing.assert_array_equal(data.validation.x, data.train.x[:7])


def test_check_shows_how_each_column_was_read(tmp_path):
    save(tmp_path / "houses.csv", ROWS)
    lines = [" ".join(line.split()) for line in bookopt.check(write(tmp_path, RECIPE)).splitlines()]
    assert "City category 0 one-hot (3: oslo, são paulo, zürich)" in lines
    assert any(line.startswith("Rooms number 6 -2 to 6") for line in lines)
    assert any("48 training, 12 validation (split at random)" in line for line in lines)


@given(st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=8))
def test_numbers_come_back_from_either_spelling(values):
    for mark, spell in ((".", repr), (".", "{:,}".format), (",", german)):
        parsed, misfit = numbers.parse(pa.array(list(map(spell, values))), mark)
        assert (parsed.to_pylist(), misfit) == (values, None)


@given(st.datetimes(datetime.datetime(1000, 1, 2)), st.integers(-600, 600))
def test_dates_agree_with_the_standard_library(moment, minutes):
    moment = moment.replace(
        microsecond=0, tzinfo=datetime.timezone(datetime.timedelta(0, 60 * minutes))
    )
    forms = ("%Y-%m-%dT%H:%M:%S%z", "%a, %d %b %Y %I:%M:%S %p %z", "%d/%m/%Y %H:%M:%S%z")
    seconds = Dates(pa.array([moment.strftime(form) for form in forms])).seconds("dmy")
    assert seconds.tolist() == [moment.timestamp()] * 3
