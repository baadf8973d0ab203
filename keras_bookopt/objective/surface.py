"""The training loss as a function of flat weights, compiled. It changes nothing in the model."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import backend
from ..backend import Tensor
from ..backend.streams import BatchStream
from ..compat.data_adapters import are_arrays, arrays_of, data_adapter
from ..compat.layers import all_layers
from . import ModelObjective


def as_batch(x: Any, y: Any = None, sample_weight: Any = None, *, rows: int, seed: int) -> Any:
    """Returns at most `rows` rows: a random sample of arrays, or the first of a dataset."""
    data = backend.batches
    if not are_arrays((x, y, sample_weight)):
        batches: list[Any] = []
        for batch in itertools.islice(BatchStream(x, y, sample_weight).preview(), rows):
            # If each batch is padded to its own length, only those like the first can be joined.
            shapes = [[t.shape[1:] for t in data.leaves(b)] for b in (*batches[:1], batch)]
            if shapes[0] == shapes[-1]:
                batches.append(batch)
            if sum(len(data.leaves(b)[0]) for b in batches) >= rows:
                break
        return data.concatenate(batches)
    counts = {leaf.shape[0] for leaf in data.leaves((x, y, sample_weight))}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(f"The arrays must have one number of rows, but have {sorted(counts)}.")
    chosen = np.random.default_rng(seed).permutation(counts.pop())[:rows]
    some = data.map_tensors(
        lambda array: (
            data.take_rows(array, chosen) if ops.is_tensor(array) else np.asarray(array)[chosen]
        ),
        (x, y, sample_weight),
    )
    return data.to_device(arrays_of(data_adapter(*some)))


def count_rows(batch: Any) -> int:
    return int(backend.batches.leaves(batch)[0].shape[0])


def rows_between(batch: Any, start: int, stop: int) -> Any:
    return backend.batches.map_tensors(lambda t: t[start:stop], batch)


class Surface:
    """A model's training loss as a function of NumPy vectors.

    Each call meets the same dropout masks, and batch norm uses the batch's own statistics.
    """

    def __init__(self, model: keras.Model, example: Any) -> None:
        if not getattr(model, "compiled", False):
            raise ValueError("Call `model.compile(optimizer=..., loss=...)` first.")
        if any(getattr(layer, "stateful", False) for layer in all_layers(model)):
            raise ValueError("Stateful layers tie each batch to the last. Use a copy without them.")
        if not model.built:
            model(keras.utils.unpack_x_y_sample_weight(example)[0])
        if not model.trainable_weights:
            raise ValueError("The model has no trainable weights.")
        self._model = model
        self.objective = objective = ModelObjective(model, example)
        # Outside any trace, since the compiled loss builds itself at its first call.
        objective.function_of_weights(objective.loss, example)(objective.unflatten(self.weights()))
        compiled = backend.compiler.compile_function
        self._gradient, self._product = compiled(self._loss_and_gradient), compiled(self._hessian)

    def weights(self) -> np.ndarray:
        flat = [np.ravel(weight.numpy()) for weight in self.objective.weights]
        return np.concatenate(flat).astype(self.objective.dtype)

    def _loss_and_gradient(self, w: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        objective = ModelObjective(self._model, batch)
        loss = objective.function_of_weights(objective.loss, batch)
        f, _, gradients = backend.calculus.pull_back(loss, objective.unflatten(w))
        return f, objective.flatten(gradients)

    def _hessian(self, w: Tensor, v: Tensor, batch: Any) -> Tensor:
        return ModelObjective(self._model, batch).hessian_product(w, v)

    def _tensor(self, vector: np.ndarray) -> Tensor:
        return ops.convert_to_tensor(vector.astype(self.objective.dtype, copy=False))

    def at(self, w: np.ndarray, batch: Any) -> tuple[float, np.ndarray]:
        f, g = self._gradient(self._tensor(w), batch)
        return np.asarray(f, float).item(), np.asarray(g)

    def product(self, w: np.ndarray, v: np.ndarray, batch: Any) -> np.ndarray:
        return np.asarray(self._product(self._tensor(w), self._tensor(v), batch))

    def along_gradient(self, w: np.ndarray, g: np.ndarray, batch: Any) -> tuple[float, float]:
        """Returns `g'g` and `g'Hg`, the two terms of the book's equation 8.10."""
        size = norm(g)
        if not 0 < size < np.inf:
            return size * size, 0.0 * size
        unit = (g / np.float64(size)).astype(g.dtype)
        return size * size, float(self.product(w, unit, batch) @ unit) * size * size


def norm(values: Any) -> float:
    """Returns the norm in float64, in which the squares of float32 neither vanish nor overflow."""
    return float(np.linalg.norm(np.asarray(values, np.float64).ravel()))
