"""`bookopt export`: one model of stock layers, checked against the run."""

import contextlib
import io
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import backend
from ..data.columns import Column
from ..layers.standardize import Standardize
from ..support import files, precision
from ..support.errors import InputError
from . import trained
from .exporting import folding
from .folder import Run
from .trained import Trained

TOLERANCE = 1e-5

_PROBE_ROWS = 256


@dataclass(frozen=True)
class Export:
    """`inputs` gives each input's dtype by name. `error` is the largest gap from `predict`."""

    path: Path
    inputs: dict[str, str]
    outputs: str
    error: float

    def summary(self) -> str:
        inputs = ", ".join(f"{name} ({dtype})" for name, dtype in self.inputs.items())
        return (
            f"Wrote {self.path}. It agrees with the run to {self.error:.1e}.\n"
            f"  Inputs: {inputs}\n  Outputs: {self.outputs}"
        )


def export(
    run: str | Path | Run, out: str | Path | None = None, *, allow_code: bool = False
) -> Export:
    """Writes a finished run's model so that it loads without this package.

    Args:
        out: A .keras file, by default `exported.keras` in the run's folder. Any other name is a
            folder for a TensorFlow SavedModel.
        allow_code: Runs the recipe's Python file, if the model has layers from it.
    """
    with trained.opened(run, allow_code) as model:
        path = model.run.folder / "exported.keras" if out is None else Path(out)
        as_keras = path.suffix == ".keras"
        _check_destination(path, as_keras)
        if (model.columns or not as_keras) and keras.config.backend() != "tensorflow":
            raise InputError(
                "Exporting a table's model, or to a SavedModel, needs TensorFlow. Run the same "
                "command with KERAS_BACKEND=tensorflow."
            )
        with files.reporting(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".draft", dir=path.parent) as scratch:
                draft = Path(scratch, path.name).resolve()
                # Folding changes the rounding, which a deep network may magnify.
                for folds in (True, False):
                    portable = _portable(model, as_keras, folds)
                    error = _compared(_saved(portable, draft, as_keras), model)
                    if error <= TOLERANCE:
                        break
                else:
                    raise InputError(
                        f"The export differs from the run by {error:.1e}, more than {TOLERANCE:g}, "
                        "so it was not written. If rounding is the cause, train in float64."
                    )
                if path.is_dir():
                    shutil.move(path, Path(scratch, ".replaced"))
                draft.replace(path)
    named = portable.input if model.columns else {"input": portable.input}
    dtypes = {name if as_keras else x.name: x.dtype for name, x in named.items()}
    return Export(path, dtypes, _meaning(model), error)


def _portable(model: Trained, strict: bool, folds: bool) -> keras.Model:
    if model.columns:
        from .exporting import raw_columns

        inputs, x = raw_columns.matrix(model.columns)
    else:
        own = model.model.inputs[0]
        inputs = x = keras.Input(own.shape[1:], dtype=own.dtype, name="input")
    return folding.folded(model.model, inputs, x, strict, folds)


def _check_destination(path: Path, as_keras: bool) -> None:
    if path.name == "model.keras" and (path.parent / "run.json").exists():
        raise InputError(f"{path} is a run's own model. Choose another name.")
    if path.suffix.lower() in (".h5", ".hdf5", ".onnx", ".tflite", ".pb"):
        raise InputError(f"Give a .keras file, or a folder for a SavedModel, not {path}.")
    ours = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    replaceable = (
        path.is_file() if as_keras else path.is_dir() and ours >= {p.name for p in path.iterdir()}
    )
    if path.name in ("", "..") or (path.exists() and not replaceable):
        raise InputError(f"{path} is there already, and is no export. Choose another name.")


def _saved(portable: keras.Model, path: Path, as_keras: bool) -> Any:
    """Writes the model, and reads it back as its user would."""
    if as_keras:
        portable.save(path)
        return keras.saving.load_model(path)
    signature = keras.tree.map_structure(
        lambda x: keras.InputSpec(x.dtype, x.shape, name=x.name), portable.input
    )
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        portable.export(path, "tf_saved_model", False, [signature])
    return backend.compiler.load_saved_model(str(path))


def _made_up(column: Column, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Cells of every sort that the column may get. The run keeps none of the user's rows."""
    if column.kind == "category":
        cells = [*column.categories, *column.spellings, "", "not a category"]
        return rng.permutation(np.resize(np.array(cells, object), rows))
    values = np.clip(rng.normal(column.fill, column.spread, rows), column.low, column.high)
    blank = rng.random(rows) < 0.05
    if column.kind == "date":
        return np.where(blank, "", values.astype("datetime64[s]").astype(str)).astype(object)
    return np.where(blank, np.nan, values.round() if column.kind == "boolean" else values)


def _probe(model: Trained) -> tuple[Any, np.ndarray]:
    """Rows as the export takes them, and as the run's model does."""
    rng = np.random.default_rng(0)
    if model.columns:
        from ..data.tables import encoding, reading

        rows = max(
            _PROBE_ROWS,
            *(len(column.categories) + len(column.spellings) + 2 for column in model.columns),
        )
        raw = {column.name: _made_up(column, rows, rng) for column in model.columns}
        floatx = precision.floatx()
        return raw, encoding.read_rows(raw, model.columns, None, reading.Hints(), floatx)[0]
    own = model.model.inputs[0]
    shape = (min(_PROBE_ROWS, model.batch_size), *own.shape[1:])
    x = rng.uniform(model.inputs.get("low", 0), model.inputs.get("high", 1), shape)
    return x.astype(own.dtype), x


def _compared(exported: Any, model: Trained) -> float:
    """Probabilities are compared as they are, and numbers against their size or their spread."""
    raw, x = _probe(model)
    expected = model.outputs(x)
    last = model.model.layers[-1]
    spread = np.array(last.spread) if isinstance(last, Standardize) else 1.0
    found = np.asarray(exported(keras.tree.map_structure(ops.convert_to_tensor, raw)))
    return float((np.abs(found - expected) / np.maximum(np.abs(expected), spread)).max())


def _meaning(model: Trained) -> str:
    classes, targets = model.run.result["classes"], model.inputs.get("targets")
    if classes is None:
        return f"{', '.join(targets or ['the targets'])}, in the original units"
    if isinstance(classes[0], list):
        classes = [f"{name} = {pair[1]}" for name, pair in zip(targets or (), classes, strict=True)]
    shown = list(map(str, classes[-model.model.output_shape[1] :]))
    return f"the probability of {', '.join(shown[:20])}{', ...' * (len(shown) > 20)}"
