"""A small table with a column of each kind, and ways to save and read it."""

import csv
import datetime

import numpy as np
import openpyxl
import pyarrow as pa
from pyarrow import parquet
from recipe_helpers import write

from keras_bookopt.data.tables import source
from keras_bookopt.recipe.loading import Recipe
from keras_bookopt.recipe.schema import Data

HEADER = ["Ref", "Size m2", "City", "Garden", "Sold", "Rooms", "Price"]
RECIPE = """\
task: regression
data: {table: houses.csv, target: price, id: ref}
model:
  - dense: {units: 8, use_bias: false}
  - batch_norm
  - relu
  - dropout: {keep_prob: 0.8}
train: {optimizer: {adam: {learning_rate: 0.03}}, epochs: 15, batch_size: 16}
"""


def houses(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    table = []
    for i in range(rows):
        size, city = round(rng.uniform(30, 2000), 2), ["Zürich", "São Paulo", "Oslo"][i % 3]
        sold = datetime.date(2021, 1, 1) + datetime.timedelta(int(rng.integers(900)))
        rooms = None if i % 10 == 3 else int(rng.integers(-2, 7))
        price = round(100 * size + 50_000 * (city == "Oslo"), 1)
        table.append([f"{i:04}", size, city, bool(i % 2), sold, rooms, price])
    return table


def save(path, rows, header=HEADER, above=(), encoding="utf-8", spell=lambda c: c, **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        cells = ([spell(cell) for cell in row] for row in rows)
        csv.writer(file, **dialect).writerows([*above, header, *cells])
    return path


def read(folder, *overrides):
    recipe = Recipe(write(folder, RECIPE), overrides)
    settings = recipe.settings
    return source.read(settings.data, settings.task == "classification", settings.seed)


def save_as(path, columns):
    """Writes a dict of typed columns in the format that the name's ending asks for."""
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(columns), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [list(columns), *rows]:
            book.active.append(row)
        book.save(path)
    else:
        save(path, rows, list(columns))
    return path


def read_file(path, classify=False, **keys):
    """Reads a table whose target is `y`. Unless told otherwise, every row is a training row."""
    settings = Data(**{"table": str(path), "target": "y", "validation": 0} | keys)
    return source.read(settings, classify, seed=0)
