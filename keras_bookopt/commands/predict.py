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
from . import folder, trained
from .folder import Run
from .trained import Trained


@dataclass(frozen=True)
class Predictions:
    """`predictions["prediction"]` is a column as a NumPy array.

    Attributes:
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
    allow_code: bool = False,
) -> Predictions:
    """Predicts new rows with a finished run, which needs nothing outside its folder.

    Args:
        data: For a run on a table: a file, a data frame or a dict of columns. For any other: an
            array, an .npz, .npy or IDX file, a picture or a folder of pictures.
        out: A .csv, .tsv or .parquet file to write.
        spread: Adds the standard deviation over 100 networks that dropout draws.
        sheet, decimal, date_order: As in a recipe, for a table that can be read in two ways.
        allow_code: Runs the recipe's Python file, if the model has layers from it.
    """
    from ..data.tables import writing

    with trained.opened(run, allow_code) as model:
        if out is not None:
            _check_destination(Path(out), data, model)
            writing.check_name(Path(out))
        if spread and not any(isinstance(layer, Dropout) for layer in all_layers(model.model)):
            raise InputError("The spread comes from dropout, and this run's model has none.")
        if model.columns:
            from ..data.tables import encoding, source

            hints, id_name = source.hints_of(sheet, decimal, date_order), model.inputs["id"]
            x, ids, notes = encoding.read_rows(
                data, model.columns, id_name, hints, precision.floatx()
            )
        else:
            x, ids, notes = unlabelled.read(data, model.model.input_shape[1:])
            id_name, notes = "file", notes + _range_notes(x, model)
        outputs = model.outputs(x)
        spreads = (
            predict_ensemble(model.model, x, batch_size=model.batch_size).std if spread else None
        )
        del x
    if (lost := ~np.isfinite(outputs).all(axis=1)).any():
        notes.append(f"{lost.sum():,} rows have inputs so large that their prediction is blank.")
    columns = [(id_name, ids)] * (ids is not None) + _columns(model, outputs, spreads)
    table = writing.table_of(columns, lost, keep=int(ids is not None))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if out is not None:
        writing.write(table, Path(out))
    return Predictions(table, notes)


def _check_destination(out: Path, data: Any, model: Trained) -> None:
    section = (folder.read_json(model.run.folder / "run.json") or {}).get("recipe", {})
    sources = [data, model.run.folder / "history.csv", *section.get("data", {}).values()]
    for source in (Path(s) for s in sources if isinstance(s, str | Path)):
        if out.exists() and source.is_file() and out.samefile(source):
            raise InputError(f"The predictions would overwrite {source}. Choose another file.")


def _range_notes(x: np.ndarray, model: Trained) -> list[str]:
    if "low" not in model.inputs:
        return []
    low, high = (np.array(model.inputs[name]) for name in ("low", "high"))
    if model.model.inputs[0].dtype == "int32":
        limit = next(
            layer.input_dim
            for layer in model.model.layers
            if isinstance(layer, keras.layers.Embedding)
        )
        if x.min() < 0 or x.max() >= limit or (x % 1).any():
            raise InputError(f"The model takes whole numbers from 0 to {limit - 1}.")
        return []
    pieces = np.array_split(x, min(len(x), 1 + x.size // (1 << 20)))
    far = np.concatenate([is_far(p, low, high).reshape(len(p), -1).any(axis=1) for p in pieces])
    notes = [
        f"{far.sum():,} of {len(x):,} rows have a value far outside the training range. The first "
        f"is row {far.argmax()}, counting from 0."
    ] * bool(far.any())
    if x.ndim > 2 and high.max() > 100 and 0 < x.max() <= 1:
        notes.append(f"No value is above 1, but training had up to {high.max():g}. Do not rescale.")
    return notes


def _columns(model: Trained, outputs: np.ndarray, spreads: Any) -> list[tuple[str, Any]]:
    classes, width = model.run.result["classes"], outputs.shape[1]
    if classes is not None and not isinstance(classes[0], list):
        p = np.concatenate([1 - outputs, outputs], axis=1) if width == 1 else outputs
        best = p.argmax(axis=1)
        columns: list[tuple[str, Any]] = [("prediction", (classes, best))]
        columns += [(f"probability_{label}", p[:, i]) for i, label in enumerate(classes)]
        if spreads is not None:
            columns.append(("spread", spreads[np.arange(len(p)), best if width > 1 else 0]))
        return columns
    columns = []
    for i, target in enumerate(model.inputs.get("targets") or range(1, width + 1)):
        suffix, value = f"_{target}" * (width > 1), outputs[:, i]
        if classes is None:
            columns.append((f"prediction{suffix}", value))
        else:
            columns.append((f"prediction{suffix}", (classes[i], (value > 0.5).astype(np.int8))))
            columns.append((f"probability{suffix}_{classes[i][1]}", value))
        columns += [] if spreads is None else [(f"spread{suffix}", spreads[:, i])]
    return columns
