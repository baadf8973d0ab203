"""Which step a model trains with. `fit`, `attach` and `minimize` all end in the same one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from .. import backend, keras_internals, memory, precision
from ..backend import Tensor, tensors
from ..backend.types import Logs, Step
from ..objective import ModelObjective, independence, sharing
from ..optimizers import LevenbergMarquardt
from ..optimizers.second_order.driver import SecondOrderOptimizer
from .problem import Problem

# A batch whose gradient would fill more than this goes in chunks that each fill a quarter of it.
_LARGE_BATCH_BYTES = 1 << 30


def second_order(model: keras.Model) -> SecondOrderOptimizer | None:
    optimizer = model.optimizer
    if isinstance(getattr(optimizer, "inner_optimizer", None), SecondOrderOptimizer):
        raise ValueError("Second-order optimizers need float32 or float64, not loss scaling.")
    return optimizer if isinstance(optimizer, SecondOrderOptimizer) else None


@dataclass(frozen=True)
class KerasStep:
    """The model's `train_step` or `test_step`. Replicas share the batch of a stock one."""

    model: keras.Model
    trains: bool

    def __call__(self, data: Any) -> Logs:
        model, trains = self.model, self.trains
        own = has_own_train_step(model) if trains else has_own_test_step(model)
        team = tensors.team()
        if own or team is None:
            method = model.train_step if trains else model.test_step
            return backend.compiler().call_keras_step(model, method, data, trains)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        prediction = None

        def loss() -> Tensor:
            nonlocal prediction
            prediction = sharing.predict(model, x, trains)
            return keras_internals.loss(model, x, y, prediction, sample_weight, trains)

        if trains and (weights := model.trainable_weights):
            scaled = model.optimizer.scale_loss
            value, gradients = backend.calculus().variable_gradients(loss, weights, scaled)
            # In one exchange with the gradients, which a loss scaler thus sees summed.
            total, *sums = team.all_reduce("SUM", [value, *gradients])
            value = total / team.size

            def update(sums: list[Tensor | None]) -> None:
                model.optimizer.apply([g if g is None else g / team.size for g in sums], weights)

            tensors.in_one_piece(update, sums)
        else:
            value = sharing.agreed(loss())
        keras_internals.loss_tracker(model).update_state(value, sharing.rows_of(x))
        return model.compute_metrics(x, y, prediction, sample_weight)


@dataclass(frozen=True)
class ModelStep:
    """Hands a second-order optimizer the model's objective."""

    model: keras.Model
    chunk_size: int | None = None
    independent_rows: bool = False

    def __call__(self, data: Any) -> Logs:
        model = self.model
        precision.refuse_leaks(model)
        model.optimizer.step(ModelObjective(model, data, self.chunk_size, self.independent_rows))
        return model.get_metrics_result()


@dataclass(frozen=True)
class Attached:
    """A `train_step` for stock `fit`: `step` for a second-order optimizer, and else Keras's."""

    model: keras.Model
    step: Step
    rows: int | None = None
    """Of each batch, if known."""

    def __call__(self, *arguments: Any) -> Any:
        if second_order(self.model) is None:
            return keras.Model.train_step(self.model, *arguments)
        keras_internals.build_for_training(self.model, arguments[-1])
        return backend.compiler().as_keras_step(self.model, self.step, self.rows, *arguments)


def has_own_train_step(model: keras.Model) -> bool:
    return not (
        isinstance(model.train_step, Attached) or keras_internals.is_stock(model, "train_step")
    )


def has_own_test_step(model: keras.Model) -> bool:
    return not keras_internals.is_stock(model, "test_step")


def has_own_steps(model: keras.Model) -> bool:
    return has_own_train_step(model) or has_own_test_step(model)


def refuse_own_train_step(model: keras.Model) -> None:
    if has_own_train_step(model):
        raise ValueError(
            f"{type(model).__name__} has its own `train_step`, which a second-order optimizer "
            "would have to replace. Move its loss into `compute_loss`, or use "
            "`keras_bookopt.minimize`."
        )


def train_step_of(model: keras.Model, example: Callable[[], Any]) -> Step:
    """The step for batches like `example()`, on a model that is built for training."""
    optimizer = second_order(model)
    if isinstance(model, Problem):
        return model.step
    compiler = backend.compiler()
    if compiler.replicas(compiler.strategy_of(model)) > 1 and not has_own_train_step(model):
        sharing.examine(model, example())
    if optimizer is None:
        return KerasStep(model, trains=True)
    refuse_own_train_step(model)
    precision.refuse_leaks(model)
    batch, data = example(), backend.compiler().data
    rows, chunk_size = data.leaves(batch)[0].shape[0], optimizer.chunk_size
    needed = 0
    # Measuring takes a trace, which small batches are spared.
    if (
        chunk_size is None
        and data.is_dense(batch)
        and (rows > 4096 or data.size_in_bytes(batch) > 1 << 21)
    ):
        needed = rows * independence.bytes_per_row(model, batch)
        if needed > _LARGE_BATCH_BYTES:
            chunk_size = max(1, rows * (_LARGE_BATCH_BYTES // 4) // needed)
    if chunk_size is not None and chunk_size >= rows:
        chunk_size = None
    if chunk_size is None and not isinstance(optimizer, LevenbergMarquardt):
        return ModelStep(model)
    if independence.rows_are_independent(model, batch):
        return ModelStep(model, chunk_size, independent_rows=True)
    # The estimate counts every intermediate result, of which at most about half live at once.
    if chunk_size is not None and (optimizer.chunk_size or needed / 2 > memory.available()):
        raise ValueError(
            f"A batch of {rows:,} rows can't be evaluated in chunks of {chunk_size:,}, because the "
            "loss is not a mean over independent rows: batch norm, Keras's own dropout, a padding "
            "mask or a summed loss ties them together. Give a smaller `batch_size`, and no "
            "`chunk_size`."
        )
    return ModelStep(model)
