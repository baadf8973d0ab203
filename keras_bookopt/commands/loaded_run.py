"""A finished run's model, with what is known of its inputs and outputs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from .. import backend
from ..backend.process_settings import recipe_precision
from ..compat.layers import all_layers
from ..data.columns import Column
from ..recipe.loading import MODEL_CODE, Recipe
from ..support.errors import InputError
from ..support.hashes import digest
from . import folder, ownership
from .folder import Run
from .preparing import reporting_lack_of_memory

_VALUES_IN_A_BATCH = 1 << 19

# `inputs.json` has the first group for a table, the second for arrays, and neither for residuals.
_INPUT_KEYS: tuple[dict[str, Any], ...] = (
    {"columns": list, "id": str | None, "targets": list},
    {"low": list, "high": list},
)
_REWRITE_INPUTS = "Remove it and run the same `bookopt train` again, which will write it anew."


@dataclass(frozen=True)
class LoadedRun:
    """What `predict` and `export` work with.

    Attributes:
        inputs: The contents of `inputs.json`.
        columns: Empty unless the run was trained on a table.
    """

    run: Run
    model: keras.Model
    inputs: dict[str, Any]
    columns: list[Column]

    @property
    def batch_size(self) -> int:
        return max(32, min(_VALUES_IN_A_BATCH // int(np.prod(self.model.input_shape[1:])), 4096))

    def outputs(self, x: np.ndarray) -> np.ndarray:
        call = backend.compiler.compile_function(lambda batch: self.model(batch, training=False))
        size, dtype = self.batch_size, self.model.inputs[0].dtype
        batches = (x[start : start + size].astype(dtype, "C") for start in range(0, len(x), size))
        return np.concatenate([call(batch) for batch in batches])


@contextlib.contextmanager
def open_run(run: str | Path | Run, allow_code: bool) -> Iterator[LoadedRun]:
    """Loads a run, and applies its precision meanwhile. A mixed one gives way to float32."""
    run = folder.finished(run)
    inputs, columns = _read_inputs(run.folder / "inputs.json")
    if run.status == "diverged":
        raise InputError(f"The run in {run.folder} diverged, so its model is of no use.")
    refuse_another_model(run.folder, allow_code)
    with (
        recipe_precision(full_precision(run), runs_user_code=_has_model_code(run, allow_code)),
        reporting_lack_of_memory("Give fewer rows at a time, or use a larger machine."),
    ):
        model = load_model(run.folder, allow_code)
        for layer in all_layers(model):
            if layer.compute_dtype in ("float16", "bfloat16"):
                layer.dtype_policy = "float32"
        yield LoadedRun(run, model, inputs, columns)


def full_precision(run: Run) -> str:
    return "float64" if run.result["dtype"] == "float64" else "float32"


def refuse_another_model(run_folder: Path, allow_code: bool) -> None:
    """Raises InputError if `model.keras` is a whole model, but not the one that the run saved."""
    path = run_folder / "model.keras"
    if not folder.has_whole_model(run_folder):
        return
    is_ours = ownership.is_unchanged(path, run_folder / "run.json")
    if is_ours is None:
        result = folder.read_result(run_folder)
        try:
            is_ours = result is None or has_recorded_weights(Run(run_folder, result), allow_code)
        except InputError as error:
            raise InputError(
                f"{error} To have `bookopt train` write the model anew, move {path}."
            ) from error
    if not is_ours:
        raise InputError(
            f"{path} is not the model that this run saved, so it may hold your changes. Move it, "
            "and run the same `bookopt train` again, which will write the run's own model anew "
            "from the last checkpoint."
        )


def has_recorded_weights(run: Run, allow_code: bool) -> bool:
    """Compares `model.keras` with `result.json`. Raises InputError if it can't be loaded."""
    with recipe_precision(full_precision(run)):
        weights = load_model(run.folder, allow_code).get_weights()
    return digest(weights) == run.result["weights_sha256"]


def _has_model_code(run: Run, allow_code: bool) -> bool:
    return allow_code and MODEL_CODE in Recipe(run.folder / "recipe.yaml", allow_code=True).code


def _read_inputs(path: Path) -> tuple[dict[str, Any], list[Column]]:
    inputs = folder.read_json(path, {}, _REWRITE_INPUTS)
    if inputs is None:
        raise InputError(f"{path} is missing. Run the same `bookopt train` again to write it.")
    for keys in _INPUT_KEYS:
        if keys.keys() & inputs.keys():
            folder.read_json(path, keys, _REWRITE_INPUTS)
    try:
        return inputs, [Column(**column) for column in inputs.get("columns", ())]
    except TypeError:
        raise InputError(f"{path} has a damaged column. {_REWRITE_INPUTS}") from None


def load_model(run_folder: Path, allow_code: bool) -> keras.Model:
    """Loads a run's model without its optimizer. `allow_code` runs the recipe's model file."""
    path, custom_objects = folder.model_path(run_folder), {}
    if allow_code and (run_folder / "recipe.yaml").exists():
        recipe = Recipe(run_folder / "recipe.yaml", allow_code=True)
        with recipe.locating_errors():
            custom_objects = recipe.code[MODEL_CODE].names() if MODEL_CODE in recipe.code else {}
    try:
        return keras.saving.load_model(
            path.resolve(), custom_objects, compile=False, safe_mode=not allow_code
        )
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = str(error).strip().splitlines()[-1].split("Full object config")[0]
        way_out = "" if allow_code else " If it has layers of your own, add --allow-code."
        raise InputError(f"Can't load {path}: {cause:.200}{way_out}") from error
