"""`bookopt export`: one model of stock layers, checked against the run."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import backend
from ..layers.standardize import Standardize
from ..support import files, precision
from ..support.errors import InputError
from ..support.words import printable
from . import outputs
from .exporting import folding
from .folder import Run
from .loaded_run import LoadedRun, open_run

TOLERANCE = 1e-5

_TRIAL_ROWS = 256


@dataclass(frozen=True)
class Export:
    """What `export` wrote.

    Args:
        path: The file or the folder.
        inputs: Each input's dtype, by its name.
        outputs: What the outputs mean, in words.
        error: The largest difference from `predict` on the rows that were tried.
    """

    path: Path
    inputs: dict[str, str]
    outputs: str
    error: float

    def summary(self) -> str:
        inputs = ", ".join(f"{name} ({dtype})" for name, dtype in self.inputs.items())
        return printable(
            f"Wrote {self.path}. It agrees with the run to {self.error:.1e}.\n"
            f"  Inputs: {inputs}\n  Outputs: {self.outputs}"
        )


def export(
    run: str | Path | Run, out: str | Path | None = None, *, allow_code: bool = False
) -> Export:
    """Writes a finished run's model so that it loads without this package.

    Args:
        run: A run's folder, or what `train` returned.
        out: A .keras file, by default `exported.keras` in the run's folder. Any other name is a
            folder for a TensorFlow SavedModel, which must be new, empty or an earlier export.
        allow_code: Runs the recipe's Python file, if the model has layers from it.

    Raises:
        InputError: If the run can't be exported, or `out` holds something else.
        WriteError: If the disk is full or read-only.

    Example:
        >>> run = bookopt.train("digits", "run", ["train.epochs=1", "model=[]"], verbose=False)
        >>> keras.saving.load_model(bookopt.export(run).path).output_shape
        (None, 10)
    """
    with open_run(run, allow_code) as loaded:
        path = outputs.default_export(loaded.run.folder) if out is None else Path(out)
        as_keras = path.suffix == ".keras"
        if (loaded.columns or not as_keras) and keras.config.backend() != "tensorflow":
            raise InputError(
                "Exporting a table's model, or to a SavedModel, needs TensorFlow. Run the same "
                "command with KERAS_BACKEND=tensorflow."
            )
        with files.reporting(path):
            _check_destination(path, as_keras)
            destination = path.resolve()
            destination.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".export-", dir=destination.parent) as scratch:
                draft = Path(scratch, "draft.keras" if as_keras else "draft")
                portable, error = _write_checked(loaded, draft, as_keras)
                _check_destination(path, as_keras)  # Files may have been added meanwhile.
                _move_into_place(draft, destination)
    named = portable.input if loaded.columns else {"input": portable.input}
    dtypes = {name if as_keras else x.name: x.dtype for name, x in named.items()}
    return Export(path, dtypes, _describe_outputs(loaded), error)


def _check_destination(path: Path, as_keras: bool) -> None:
    if path.resolve().name == "model.keras" and (path.resolve().parent / "run.json").exists():
        raise InputError(f"{path} is a run's own model. Choose another name.")
    if path.suffix.lower() in (".h5", ".hdf5", ".onnx", ".tflite", ".pb"):
        raise InputError(f"Give a .keras file, or a folder for a SavedModel, not {path}.")
    if as_keras:
        is_replaceable = path.is_file()
    else:
        is_empty = path.is_dir() and not any(path.iterdir())
        is_replaceable = is_empty or outputs.is_saved_model_export(path)
    if path.name in ("", "..") or (path.exists() and not is_replaceable):
        raise InputError(
            f"{path} is there already, and holds something other than an export. Choose another "
            "name."
        )


def _write_checked(loaded: LoadedRun, draft: Path, as_keras: bool) -> tuple[keras.Model, float]:
    """Writes a model that agrees with the run, and returns it with its largest error."""
    # Folding changes the rounding, which a deep network may magnify.
    for folds in (True, False):
        portable = _portable_model(loaded, as_keras, folds)
        error = _largest_error(_write_and_load(portable, draft, as_keras), loaded)
        if error <= TOLERANCE:
            return portable, error
    raise InputError(
        f"The export differs from the run by {error:.1e}, more than {TOLERANCE:g}, so it was not "
        "written. If rounding is the cause, train in float64."
    )


def _move_into_place(draft: Path, destination: Path) -> None:
    """A folder can't be replaced in one step, so the old one is set aside beside the draft."""
    earlier = draft.with_name("earlier")
    if destination.is_dir():
        destination.rename(earlier)
    try:
        draft.replace(destination)
    except BaseException:
        if earlier.exists():
            earlier.rename(destination)
        raise


def _portable_model(loaded: LoadedRun, strict: bool, folds: bool) -> keras.Model:
    if loaded.columns:
        from .exporting import raw_columns

        inputs, x = raw_columns.matrix(loaded.columns)
    else:
        own = loaded.model.inputs[0]
        inputs = x = keras.Input(own.shape[1:], dtype=own.dtype, name="input")
    return folding.folded(loaded.model, inputs, x, strict, folds)


def _write_and_load(portable: keras.Model, path: Path, as_keras: bool) -> Any:
    """Writes the model, and reads it back as its user would."""
    if as_keras:
        portable.save(path)
        return keras.saving.load_model(path)
    signature = keras.tree.map_structure(
        lambda x: keras.InputSpec(x.dtype, x.shape, name=x.name), portable.input
    )
    archive = keras.export.ExportArchive()
    archive.track_and_add_endpoint("serve", portable, [signature])
    try:
        archive.write_out(str(path), verbose=False)
    except Exception as error:
        # TensorFlow reports a failed write with its own errors, which all have a code.
        if not hasattr(error, "error_code"):
            raise
        raise OSError(str(error).rpartition("; ")[2].partition(" [")[0]) from error
    return backend.compiler.load_saved_model(str(path))


def _trial_rows(loaded: LoadedRun) -> tuple[Any, np.ndarray]:
    """Returns the same rows as the export takes them, and as the run's model does."""
    rng = np.random.default_rng(0)
    if loaded.columns:
        from ..data.tables import encoding, reading
        from .exporting import raw_columns

        rows = max(
            _TRIAL_ROWS,
            *(len(column.categories) + len(column.spellings) + 2 for column in loaded.columns),
        )
        raw = {c.name: raw_columns.example_cells(c, rows, rng) for c in loaded.columns}
        floatx = precision.floatx()
        return raw, encoding.read_rows(raw, loaded.columns, None, reading.Hints(), floatx)[0]
    own = loaded.model.inputs[0]
    shape = (min(_TRIAL_ROWS, loaded.batch_size), *own.shape[1:])
    x = rng.uniform(loaded.inputs.get("low", 0), loaded.inputs.get("high", 1), shape)
    return x.astype(own.dtype), x


def _largest_error(exported: Any, loaded: LoadedRun) -> float:
    """Probabilities are compared as they are, and numbers against their size or their spread."""
    raw, x = _trial_rows(loaded)
    expected = loaded.outputs(x)
    last = loaded.model.layers[-1]
    spread = np.array(last.spread) if isinstance(last, Standardize) else 1.0
    found = np.asarray(exported(keras.tree.map_structure(ops.convert_to_tensor, raw)))
    return float((np.abs(found - expected) / np.maximum(np.abs(expected), spread)).max())


def _describe_outputs(loaded: LoadedRun) -> str:
    classes, targets = loaded.run.result["classes"], loaded.inputs.get("targets")
    if classes is None:
        return f"{', '.join(targets or ['the targets'])}, in the original units"
    if isinstance(classes[0], list):
        classes = [f"{name} = {pair[1]}" for name, pair in zip(targets or (), classes, strict=True)]
    shown = list(map(str, classes[-loaded.model.output_shape[1] :]))
    return f"the probability of {', '.join(shown[:20])}{', ...' if len(shown) > 20 else ''}"
