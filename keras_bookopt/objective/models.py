"""A compiled model and a batch as an objective."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from .. import backend
from ..backend import Tensor, tensors
from ..compat.layers import all_layers
from ..compat.models import call_model, compute_loss, loss_tracker
from ..layers import BatchNorm
from . import data_parallel, likelihoods
from .base import CurvatureMatrix, Objective
from .data_parallel import rows_of

# The per-row Jacobian is formed in pieces of about this many numbers.
_JACOBIAN_PIECE = 1 << 23


def _slice(batch: Any, start: Tensor, count: Tensor) -> Any:
    rows = ops.arange(count, dtype="int32") + start
    return backend.batches.take_rows(batch, rows)


def in_chunks(function: Callable[..., Any], total: Any, batch: Any, size: int, dtype: str) -> Any:
    """Folds `function(total, chunk, first_row, share)` over a batch's chunks."""
    rows = rows_of(batch)
    full = (rows - 1) // size

    def add(total: Any, start: Tensor, count: Tensor) -> Any:
        share = ops.cast(count, dtype) / ops.cast(rows, dtype)
        return function(total, _slice(batch, start, count), start, share)

    # The last chunk, which may be short, goes first: it shows what shape the total has.
    total = add(total, full * size, rows - full * size)
    if isinstance(full, int) and not full:
        return total
    return ops.fori_loop(0, full, lambda i, total: add(total, i * size, size), total)


class ModelObjective(Objective):
    """The training loss, with its penalties.

    Args:
        chunk_size: Evaluate this many rows at a time. The rows must be independent.
        independent_rows: Whether a row's output is the same whatever else is in the batch.
    """

    refuses_narrow_loss = False

    def __init__(
        self,
        model: keras.Model,
        batch: Any,
        chunk_size: int | None = None,
        independent_rows: bool = False,
    ) -> None:
        super().__init__(model.trainable_weights, batch)
        self._model, self._chunk_size, self._independent_rows = model, chunk_size, independent_rows
        norms = (BatchNorm, keras.layers.BatchNormalization)
        self.metrics = model.metrics_variables
        self.ignored = model.metrics_variables + [
            variable
            for layer in all_layers(model)
            if type(layer) in norms and layer.trainable and not getattr(layer, "renorm", False)
            for variable in layer.non_trainable_weights
        ]

    def predict(self, batch: Any) -> Any:
        """Returns the model's outputs in training mode, computed by this replica alone."""
        return call_model(self._model, self._unpacked(batch)[0], training=True)

    def average_over_replicas(self, derivative: Tensor) -> Tensor:
        return data_parallel.mean_gradients([derivative])[0]

    _unpacked = staticmethod(keras.utils.unpack_x_y_sample_weight)

    def loss(self, batch: Any) -> Tensor:
        return self.loss_and_prediction(batch)[0]

    def loss_and_prediction(self, batch: Any) -> tuple[Tensor, Any]:
        x, y, sample_weight = self._unpacked(batch)
        prediction = data_parallel.predict(self._model, x, training=True)
        loss = compute_loss(self._model, x, y, prediction, sample_weight, training=True)
        return loss, prediction

    def observe(self, batch: Any) -> Tensor:
        x, y, sample_weight = self._unpacked(batch)
        loss, prediction = self.loss_and_prediction(batch)
        loss = data_parallel.mean_loss(loss)
        loss_tracker(self._model).update_state(loss, rows_of(batch))
        self._model.compute_metrics(x, y, prediction, sample_weight)
        return loss

    def known_inputs(self) -> list[Any]:
        return list(map(tensors.handle, self._model.non_trainable_variables))

    def fold_over_chunks(self, function: Callable[..., Any], total: Any) -> Any:
        if self._chunk_size is None:
            return super().fold_over_chunks(function, total)
        return in_chunks(function, total, self.batch, self._chunk_size, self.dtype)

    def gauss_newton(self, w: Tensor) -> CurvatureMatrix:
        """Covers the compiled loss and L2 penalties. Other terms enter by their gradient alone."""
        diagonal = self._penalty_curvature(w)
        rows = rows_of(self.batch)
        width = self._weighted_means(w, _slice(self.batch, 0, 1), 0)[0].shape[1]
        known = isinstance(rows, int)
        # TensorFlow can't vectorise the gradient of a recurrent layer's loop.
        layers = all_layers(self._model)
        if not self._independent_rows or any(isinstance(x, keras.layers.RNN) for x in layers):
            if not known:
                raise ValueError(
                    "LevenbergMarquardt needs batches of a fixed size for this model. Use "
                    "`keras_bookopt.fit`, or a batch size that divides the rows."
                )
            scale = self._weighted_means(w, self.batch, None)[1]
            jacobian = self.jacobian(
                w,
                lambda batch: ops.reshape(scale * self._means(batch), (-1,)),
                rows * width,
            )
            return self.curvature_from(jacobian, diagonal)
        if known and rows * width < self.size:
            return self.curvature_from(self._row_jacobians(w, self.batch, 0), diagonal)

        def add(total: Tensor, batch: Any, first_row: Tensor, share: Tensor) -> Tensor:
            group = tensors.replica_group()
            part = (
                data_parallel.ReplicaPart(batch, 0, None)
                if group is None
                else data_parallel.part_of(batch, group)
            )
            jacobian = self._row_jacobians(w, part.batch, first_row + part.start)
            if part.is_real is not None:
                jacobian *= ops.cast(ops.repeat(part.is_real, width), self.dtype)[:, None]
            if group is not None:
                own, whole = (ops.cast(rows_of(b), self.dtype) for b in (part.batch, batch))
                share *= group.size * own / whole
            return total + share * self._calculus.gram(jacobian, of_rows=False)

        size = max(1, min(_JACOBIAN_PIECE // (width * self.size), self._chunk_size or 1 << 30))
        return CurvatureMatrix(
            self.average_over_replicas(in_chunks(add, 0, self.batch, size, self.dtype)),
            None,
            diagonal,
        )

    def _means(self, batch: Any) -> Tensor:
        return likelihoods.means(self._model, self.predict(batch))

    def _weighted_means(self, w: Tensor, batch: Any, first_row: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the predicted means, and the root of the loss's curvature by each of them."""

        def both(batch: Any) -> tuple[Tensor, Tensor]:
            prediction = self.predict(batch)
            curvatures = likelihoods.curvatures(self._model, prediction, self._unpacked(batch)[2])
            return likelihoods.means(self._model, prediction), ops.sqrt(curvatures)

        return self.function_of_weights(both, batch, first_row)(self.unflatten(w))[0]

    def _row_jacobians(self, w: Tensor, batch: Any, first_row: Tensor) -> Tensor:
        """Takes all rows' Jacobians in a few passes, which is right only for independent rows."""
        pieces = self.unflatten(w)

        def of_row(arguments: tuple[Any, Tensor]) -> Tensor:
            x = keras.tree.map_structure(lambda t: t[None], arguments[0])
            means = self.function_of_weights(self._means, (x,), arguments[1])
            parts = self._calculus.jacobian(lambda p: means(p)[0][0], pieces)
            return ops.concatenate([ops.reshape(p, (p.shape[0], -1)) for p in parts], axis=1)

        numbers = ops.arange(rows_of(batch), dtype="int32") + first_row
        jacobian = ops.vectorized_map(of_row, (self._unpacked(batch)[0], numbers))
        scale = self._weighted_means(w, batch, first_row)[1]
        return ops.reshape(scale[..., None] * jacobian, (-1, self.size))

    def _penalty_curvature(self, w: Tensor) -> Tensor:
        def of(weight: keras.Variable, piece: Tensor) -> Tensor | None:
            l2 = getattr(weight.regularizer, "l2", 0)
            return ops.ones_like(piece) * (2 * l2) if l2 else None

        return self.flatten(list(map(of, self.weights, self.unflatten(w))))
