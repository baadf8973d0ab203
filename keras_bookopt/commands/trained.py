"""A finished run's model, with what is known of its inputs and outputs."""

import contextlib
import zipfile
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
from . import folder
from .folder import Run

_VALUES_IN_A_BATCH = 1 << 19


@dataclass(frozen=True)
class Trained:
    run: Run
    model: keras.Model
    inputs: dict[str, Any]
    columns: list[Column]
    """Empty unless the run was trained on a table."""

    @property
    def batch_size(self) -> int:
        return max(32, min(_VALUES_IN_A_BATCH // int(np.prod(self.model.input_shape[1:])), 4096))

    def outputs(self, x: np.ndarray) -> np.ndarray:
        call = backend.compiler.compile_function(lambda batch: self.model(batch, training=False))
        size, dtype = self.batch_size, self.model.inputs[0].dtype
        batches = (x[start : start + size].astype(dtype, "C") for start in range(0, len(x), size))
        return np.concatenate([call(batch) for batch in batches])


@contextlib.contextmanager
def opened(run: str | Path | Run, allow_code: bool) -> Iterator[Trained]:
    """Holds the run's precision meanwhile. A mixed one gives way to float32."""
    run = folder.finished(run)
    inputs = folder.read_json(run.folder / "inputs.json")
    if inputs is None:
        raise InputError(f"{run.folder} has no inputs.json. `bookopt train` again will write it.")
    if run.status == "diverged":
        raise InputError(f"The run in {run.folder} diverged, so its model is of no use.")
    with recipe_precision("float64" if run.result["dtype"] == "float64" else "float32"):
        model = _load(run.folder, allow_code)
        for layer in all_layers(model):
            if layer.compute_dtype in ("float16", "bfloat16"):
                layer.dtype_policy = "float32"
        yield Trained(run, model, inputs, [Column(**c) for c in inputs.get("columns", ())])


def _load(run: Path, allow_code: bool) -> keras.Model:
    path, own = run / "model.keras", {}
    if allow_code:
        recipe = Recipe(run / "recipe.yaml", allow_code=True)
        with recipe.locating_errors():
            own = recipe.code[MODEL_CODE].names() if MODEL_CODE in recipe.code else {}
    try:
        return keras.saving.load_model(path.resolve(), own, False, safe_mode=not allow_code)
    except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        cause = str(error).strip().splitlines()[-1].split("Full object config")[0]
        raise InputError(
            f"Can't load {path}: {cause:.200} If it has layers of your own, add --allow-code. If "
            "it is damaged, remove it and run `bookopt train` again."
        ) from error
