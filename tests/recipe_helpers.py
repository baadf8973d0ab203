"""Writing and running small recipes."""

import csv
import textwrap

from keras_bookopt.commands.preparing import prepared
from keras_bookopt.recipe.loading import Recipe

IRIS = """\
task: classification
data: {dataset: iris}
model:
  - dense: 8
  - relu
train:
  optimizer: adam
  epochs: 2
"""


def write(folder, text=IRIS, name="recipe.yaml"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text), "utf-8")
    return path


def job_of(folder, *overrides, text=IRIS):
    with prepared(Recipe(write(folder, text), overrides)) as job:
        return job


def history_of(run):
    with (run.folder / "history.csv").open() as file:
        return list(csv.DictReader(file))
