"""Which step a model trains with. `fit`, `attach` and `minimize` all end in the same one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from .. import backend, keras_internals, memory, precision
from ..backend import Tensor
from ..objective import ModelObjective, independence
from ..optimizers import LevenbergMarquardt
from ..optimizers.second_order.driver import SecondOrderOptimizer
from .problem import Problem

Step = Callable[[Any], dict[str, Tensor]]

# A batch whose gradient would fill more than this goes in chunks that each fill a quarter of it.
_LARGE_BATCH_BYTES = 1 << 30


def second_order(model: keras.Model) -> SecondOrderOptimizer | None:
    optimizer = model.optimizer
    if isinstance(getattr(optimizer, "inner_optimizer", None), SecondOrderOptimizer):
        raise ValueError("Second-order optimizers need float32 or float64, not loss scaling.")
    return optimizer if isinstance(optimizer, SecondOrderOptimizer) else None


@dataclass(frozen=True)
class ModelStep:
    """Hands a second-order optimizer the model's objective; with any other, it is Keras's step."""

    model: keras.Model
    chunk_size: int | None = None
    independent_rows: bool = False

    def __call__(self, data: Any) -> dict[str, Tensor]:
        model, optimizer = self.model, second_order(self.model)
        if optimizer is None:
            return keras.Model.train_step(model, data)
        keras_internals.build_for_training(model, data)
        precision.refuse_leaks(model)
        optimizer.step(ModelObjective(model, data, self.chunk_size, self.independent_rows))
        return model.get_metrics_result()


def has_own_train_step(model: keras.Model) -> bool:
    known = isinstance(model, Problem) or isinstance(model.train_step, ModelStep)
    return not (known or keras_internals.is_stock(model, "train_step"))


def has_own_steps(model: keras.Model) -> bool:
    return has_own_train_step(model) or not keras_internals.is_stock(model, "test_step")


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
    if optimizer is None or isinstance(model, Problem):
        return model.train_step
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
