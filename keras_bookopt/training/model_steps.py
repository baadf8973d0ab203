"""The steps that a model trains with, in `fit` and in `attach`.

They are frozen dataclasses, so that equal steps share one traced loop.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from .. import backend
from ..backend import tensors
from ..backend.types import Batch, Logs, Step, Tensor
from ..compat.models import build_for_training, compute_loss, loss_tracker
from ..objective import ModelObjective, data_parallel, independence
from ..objective.precision_checks import refuse_mixed_precision
from ..optimizers import LevenbergMarquardt
from ..support import memory
from .task import second_order_of

# A batch whose gradient would fill more than this goes in chunks that each fill a quarter of it.
_LARGE_BATCH_BYTES = 1 << 30


@dataclass(frozen=True)
class GradientStep:
    """Keras's `train_step` or `test_step`, with the batch divided among any replicas.

    A model's own method is called as it is. Keras's is written out here, because on TensorFlow it
    can't divide a batch, and on JAX it treats any variable outside the model as a constant.
    """

    model: keras.Model
    trains: bool

    def __call__(self, batch: Batch) -> Logs:
        model, trains = self.model, self.trains
        if has_custom_train_step(model) if trains else has_custom_test_step(model):
            method = model.train_step if trains else model.test_step
            return backend.compiler.call_keras_step(model, method, batch, trains)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)

        def loss_and_prediction() -> tuple[Tensor, Any]:
            prediction = data_parallel.predict(model, x, trains)
            return compute_loss(model, x, y, prediction, sample_weight, trains), prediction

        if trains and model.trainable_weights:
            loss, prediction = self._descend(loss_and_prediction)
        else:
            if trains:
                warnings.warn("The model does not have any trainable weights.", stacklevel=2)
            loss, prediction = loss_and_prediction()
            loss = data_parallel.mean_loss(loss)
        loss_tracker(model).update_state(loss, data_parallel.rows_of(x))
        return model.compute_metrics(x, y, prediction, sample_weight)

    def _descend(self, function: Callable[[], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        loss, prediction, gradients = backend.calculus.variable_gradients(
            function, weights, optimizer.scale_loss
        )
        group = tensors.replica_group()
        if group is None:
            backend.compiler.apply_gradients(optimizer, gradients, weights)
            return loss, prediction
        # A loss scaler thus sees an overflow on any replica.
        total, *sums = group.all_reduce("SUM", [loss, *gradients])

        def update(sums: list[Tensor | None]) -> None:
            optimizer.apply([g if g is None else g / group.size for g in sums], weights)

        tensors.compiled_update(update, sums)
        return total / group.size, prediction  # type: ignore[operator]


@dataclass(frozen=True)
class SecondOrderStep:
    """Hands a second-order optimizer the model's objective."""

    model: keras.Model
    chunk_size: int | None = None
    independent_rows: bool = False

    def __call__(self, batch: Batch) -> Logs:
        model = self.model
        refuse_mixed_precision(model)
        model.optimizer.step(ModelObjective(model, batch, self.chunk_size, self.independent_rows))
        return model.get_metrics_result()


@dataclass(frozen=True)
class WholeEpochStep:
    """An epoch of one batch as a single step, on `(training,)` or `(training, validation)`."""

    model: keras.Model
    train_step: Step

    def __call__(self, batches: tuple[Batch, ...]) -> Logs:
        self.model.reset_metrics()
        logs = self.train_step(batches[0])
        for validation in batches[1:]:
            self.model.reset_metrics()
            validation_logs = GradientStep(self.model, trains=False)(validation)
            logs |= {f"val_{name}": value for name, value in validation_logs.items()}
        return logs


@dataclass(frozen=True)
class AttachedStep:
    """A `train_step` for `Model.fit`: `step` with a second-order optimizer, and otherwise Keras's.

    Attributes:
        rows: How many rows each batch has, if that is known.
    """

    model: keras.Model
    step: Step
    rows: int | None = None

    def __call__(self, *arguments: Any) -> Any:
        if second_order_of(self.model.optimizer) is None:
            return keras.Model.train_step(self.model, *arguments)
        build_for_training(self.model, arguments[-1])
        return backend.compiler.as_keras_step(self.model, self.step, self.rows, *arguments)


def has_custom_train_step(model: keras.Model) -> bool:
    attached = isinstance(model.train_step, AttachedStep)
    return not attached and backend.compiler.overrides_step(model, "train_step")


def has_custom_test_step(model: keras.Model) -> bool:
    return backend.compiler.overrides_step(model, "test_step")


def refuse_custom_train_step(model: keras.Model) -> None:
    if has_custom_train_step(model):
        raise ValueError(
            f"{type(model).__name__} has its own `train_step`, which a second-order optimizer "
            "would have to replace. Move its loss into `compute_loss`, or use "
            "`keras_bookopt.minimize`."
        )


def train_step_of(model: keras.Model, example: Callable[[], Batch]) -> Step:
    """Returns the step for batches like `example()`, on a model that is built for training."""
    replicas = backend.devices.replicas(backend.devices.strategy_of(model))
    if replicas > 1 and not has_custom_train_step(model):
        data_parallel.check_rows_can_be_divided(model, example())
    if second_order_of(model.optimizer) is None:
        return GradientStep(model, trains=True)
    refuse_custom_train_step(model)
    refuse_mixed_precision(model)
    return _second_order_step(model, example())


def _second_order_step(model: keras.Model, batch: Batch) -> SecondOrderStep:
    """Decides whether to evaluate the batch in chunks, and the Jacobian row by row."""
    optimizer, batches = model.optimizer, backend.batches
    rows, chunk_size, needed_bytes = batches.leaves(batch)[0].shape[0], optimizer.chunk_size, 0
    # Measuring takes a trace, which small batches are spared.
    may_be_large = batches.is_dense(batch) and (
        rows > 4096 or batches.size_in_bytes(batch) > 1 << 21
    )
    if chunk_size is None and may_be_large:
        needed_bytes = rows * independence.bytes_per_row(model, batch)
        if needed_bytes > _LARGE_BATCH_BYTES:
            chunk_size = max(1, rows * (_LARGE_BATCH_BYTES // 4) // needed_bytes)
    if chunk_size is not None and chunk_size >= rows:
        chunk_size = None
    if chunk_size is None and not isinstance(optimizer, LevenbergMarquardt):
        return SecondOrderStep(model)
    if independence.rows_are_independent(model, batch):
        return SecondOrderStep(model, chunk_size, independent_rows=True)
    # The estimate counts every intermediate result, of which at most about half live at once.
    if chunk_size is not None and (optimizer.chunk_size or needed_bytes / 2 > memory.available()):
        raise ValueError(
            f"A batch of {rows:,} rows can't be evaluated in chunks of {chunk_size:,}, because the "
            "loss is not a mean over independent rows: batch norm, Keras's own dropout, a padding "
            "mask or a summed loss ties them together. Give a smaller `batch_size`, and no "
            "`chunk_size`."
        )
    return SecondOrderStep(model)
