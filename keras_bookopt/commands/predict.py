"""`bookopt predict`: raw rows in, original units or labels out."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ..compat.layers import all_layers
from ..data import unlabelled
from ..data.columns import is_far
from ..layers import Dropout
from ..model_tools.mask_ensemble import predict_ensemble
from ..support import precision
from ..support.errors import InputError
from ..support.words import count_of, printable
from . import folder
from .folder import Run
from .loaded_run import LoadedRun, open_run


@dataclass(frozen=True)
class Predictions:
    """What `predict` returns. `predictions["prediction"]` gives a column as a NumPy array.

    Args:
        table: The columns as a `pyarrow.Table`, which has `to_pandas`.
        notes: What in the rows the model was not prepared for. Each is also a warning.
    """

    table: Any
    notes: list[str]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()


def predict(
    run: str | Path | Run,
    data: Any,
    out: str | Path | None = None,
    *,
    spread: bool = False,
    sheet: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    latest_year: int | None = None,
    allow_code: bool = False,
) -> Predictions:
    """Predicts new rows with a finished run, which needs nothing outside its folder.

    Args:
        run: A run's folder, or what `train` returned.
        data: For a run on a table: a file, a data frame or a dict of columns. For any other: an
            array, an .npz, .npy or IDX file, a picture or a folder of pictures.
        out: A .csv, .tsv or .parquet file to write.
        spread: Adds the standard deviation over 100 networks that dropout draws.
        sheet: The workbook's sheet, if several have the columns.
        decimal: "point" or "comma", if no cell shows which the decimal mark is.
        date_order: "dmy", "mdy" or "ymd", if no cell shows how to read 01/02/03.
        encoding: The encoding of a text table, such as "cp1251".
        latest_year: The last year that two digits can stand for.
        allow_code: Runs the recipe's Python file, if the model has layers from it.

    Raises:
        InputError: If the run or the rows can't be used.
        WriteError: If `out` can't be written.

    Example:
        >>> run = bookopt.train("digits", "run", ["train.epochs=1", "model=[]"], verbose=False)
        >>> bookopt.predict(run, np.zeros((3, 64)))["prediction"].shape
        (3,)
    """
    from ..data.tables import writing

    with open_run(run, allow_code) as loaded:
        if out is not None:
            _check_destination(Path(out), data, loaded)
            writing.check_name(Path(out))
        if spread and not any(isinstance(layer, Dropout) for layer in all_layers(loaded.model)):
            raise InputError("The spread comes from dropout, and this run's model has none.")
        if loaded.columns:
            from ..data.tables import source
            from ..data.tables.encoding import read_rows

            hints = source.hints_of(sheet, decimal, date_order, encoding, latest_year)
            id_name = loaded.inputs["id"]
            x, ids, notes = read_rows(data, loaded.columns, id_name, hints, precision.floatx())
        else:
            x, ids, notes = unlabelled.read(data, loaded.model.input_shape[1:])
            id_name, notes = "file", notes + _range_notes(x, loaded)
        outputs = loaded.outputs(x)
        spreads = (
            predict_ensemble(loaded.model, x, batch_size=loaded.batch_size).std if spread else None
        )
        del x
    overflowed = ~np.isfinite(outputs).all(axis=1)
    if overflowed.any():
        notes.append(
            f"The prediction is blank for {count_of(int(overflowed.sum()), 'row')} with inputs "
            "that are too large."
        )
    id_columns = [] if ids is None else [(id_name, ids)]
    columns = id_columns + _output_columns(loaded, outputs, spreads)
    table = writing.table_of(columns, overflowed, keep=len(id_columns))
    for note in notes:
        warnings.warn(printable(note), stacklevel=2)
    if out is not None:
        writing.write(table, Path(out))
    return Predictions(table, notes)


def _check_destination(out: Path, data: Any, loaded: LoadedRun) -> None:
    """Refuses to write over the rows to predict, the training data or the run's history."""
    record = folder.read_json(loaded.run.folder / "run.json", {}) or {}
    section = record.get("recipe", {})
    sources = [data, loaded.run.folder / "history.csv", *section.get("data", {}).values()]
    for source in (Path(s) for s in sources if isinstance(s, str | Path)):
        if out.exists() and source.is_file() and out.samefile(source):
            raise InputError(f"The predictions would overwrite {source}. Choose another file.")


def _range_notes(x: np.ndarray, loaded: LoadedRun) -> list[str]:
    """Returns notes on inputs unlike those of training. Ids out of range raise InputError."""
    if "low" not in loaded.inputs:
        return []
    low, high = (np.array(loaded.inputs[name]) for name in ("low", "high"))
    if loaded.model.inputs[0].dtype == "int32":
        limit = next(
            layer.input_dim
            for layer in loaded.model.layers
            if isinstance(layer, keras.layers.Embedding)
        )
        if x.min() < 0 or x.max() >= limit or (x % 1).any():
            raise InputError(f"The model takes whole numbers from 0 to {limit - 1}.")
        return []
    pieces = np.array_split(x, min(len(x), 1 + x.size // (1 << 20)))
    far = np.concatenate([is_far(p, low, high).reshape(len(p), -1).any(axis=1) for p in pieces])
    notes = []
    if far.any():
        notes.append(
            f"A value is far outside the training range in {far.sum():,} of "
            f"{count_of(len(x), 'row')}. The first is row {far.argmax()}, counting from 0."
        )
    if x.ndim > 2 and high.max() > 100 and 0 < x.max() <= 1:
        notes.append(f"No value is above 1, but training had up to {high.max():g}. Do not rescale.")
    return notes


def _output_columns(loaded: LoadedRun, outputs: np.ndarray, spreads: Any) -> list[tuple[str, Any]]:
    """Returns named columns as `writing.table_of` takes them."""
    classes, width = loaded.run.result["classes"], outputs.shape[1]
    if classes is not None and not isinstance(classes[0], list):
        p = np.concatenate([1 - outputs, outputs], axis=1) if width == 1 else outputs
        best = p.argmax(axis=1)
        columns: list[tuple[str, Any]] = [("prediction", (classes, best))]
        columns += [(f"probability_{label}", p[:, i]) for i, label in enumerate(classes)]
        if spreads is not None:
            columns.append(("spread", spreads[np.arange(len(p)), best if width > 1 else 0]))
        return columns
    columns = []
    for i, target in enumerate(loaded.inputs.get("targets") or range(1, width + 1)):
        suffix, value = f"_{target}" if width > 1 else "", outputs[:, i]
        if classes is None:
            columns.append((f"prediction{suffix}", value))
        else:
            columns.append((f"prediction{suffix}", (classes[i], (value > 0.5).astype(np.int8))))
            columns.append((f"probability{suffix}_{classes[i][1]}", value))
        if spreads is not None:
            columns.append((f"spread{suffix}", spreads[:, i]))
    return columns
