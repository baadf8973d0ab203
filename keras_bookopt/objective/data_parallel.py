"""A model's forward pass with the batch divided among replicas.

Every replica holds the whole batch, runs the model on its own part, and gets all the outputs. The
loss and the metrics are then those of one device, whatever their masks, weights and reductions.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from .. import backend
from ..backend import Tensor, tensors
from ..backend.protocol import ReplicaGroup
from ..backend.scopes import VariableScope
from ..compat.access import overriding
from ..compat.layers import all_layers, seed_generators, with_moments
from ..compat.models import call_model
from ..layers import Dropout, batch_norm, masks

# The models whose batches can't be divided, because their rows depend on each other.
_undivided: "weakref.WeakSet[keras.Model]" = weakref.WeakSet()


def rows_of(batch: Any) -> Tensor:
    return ops.shape(backend.batches.leaves(batch)[0])[0]


class ReplicaPart(NamedTuple):
    """One replica's rows. All parts have one size, so the last ones repeat the batch's last row.

    Attributes:
        batch: The rows.
        start: Where they start in the whole batch.
        is_real: Which of them are not padding, or None if no part has any padding.
    """

    batch: Any
    start: Tensor
    is_real: Tensor | None


def part_of(batch: Any, group: ReplicaGroup) -> ReplicaPart:
    rows = rows_of(batch)
    size = (rows + group.size - 1) // group.size
    start = ops.cast(group.replica_id_in_sync_group, "int32") * size
    places = ops.arange(size, dtype="int32") + start
    own = backend.batches.take_rows(batch, ops.minimum(places, rows - 1))
    return ReplicaPart(
        own, start, None if isinstance(rows, int) and not rows % group.size else places < rows
    )


def check_rows_can_be_divided(model: keras.Model, batch: Any) -> None:
    """Tests whether some rows give the same outputs in parts. If not, no batch is divided."""
    data = backend.batches
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    if model in _undivided or not data.is_dense(x) or rows_of(x) < 2:
        return

    def outputs(rows: np.ndarray) -> list[np.ndarray]:
        with keras.StatelessScope():
            found = call_model(model, data.take_rows(x, rows), training=False)
        return [np.asarray(output, float) for output in data.leaves(found)]

    rows = np.arange(min(rows_of(x), 8))
    narrow = any("16" in layer.compute_dtype for layer in all_layers(model))
    # Whatever a part makes the model raise, such as a stateful layer's complaint, settles it too.
    with contextlib.suppress(Exception):
        whole, *parts = map(outputs, (rows, rows[:1], rows[1:]))
        joined = [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
        if all(
            a.shape == b.shape
            and not np.abs(a - b).max() > (0.05 if narrow else 1e-3) * np.abs(a).max()
            for a, b in zip(whole, joined, strict=True)
        ):
            return
    _undivided.add(model)
    warnings.warn(
        f"The outputs of '{model.name}' for a row depend on the other rows, or are not one for "
        "each row. So each replica takes the whole batch, and no speed is gained.",
        stacklevel=4,
    )


def predict(model: keras.Model, x: Any, training: bool) -> Any:
    """Returns the outputs for the whole batch, of which each replica computes its own part."""
    group = tensors.replica_group()
    if group is None or model in _undivided or not backend.batches.is_dense(x):
        return call_model(model, x, training)
    rows, part = rows_of(x), part_of(x, group)
    if part.is_real is not None and _adds_losses(model, part.batch, training):
        # Padding would count in them, so every replica takes the whole of this batch.
        return call_model(model, x, training)
    first = masks.first_row(rows) + part.start
    with (
        group.dividing_rows(),
        masks.rows_from(first, part.is_real),
        _keras_layers_across_replicas(model, part.start),
    ):
        outputs = call_model(model, part.batch, training)
    return keras.tree.map_structure(lambda output: group.gather_rows(output, rows), outputs)


def mean_loss(loss: Tensor) -> Tensor:
    """Averages the replicas' losses, which differ by `add_loss`. The gradient stays this one's."""
    group = tensors.replica_group()
    if group is None:
        return loss
    return group.mean([ops.stop_gradient(loss)])[0] + (loss - ops.stop_gradient(loss))


def mean_gradients(gradients: list[Tensor | None]) -> list[Tensor | None]:
    group = tensors.replica_group()
    return gradients if group is None else group.mean(gradients)


def _adds_losses(model: keras.Model, x: Any, training: bool) -> bool:
    with VariableScope() as scope:
        call_model(model, x, training)
    return bool(scope.losses)


@contextlib.contextmanager
def _keras_layers_across_replicas(model: keras.Model, start: Tensor) -> Iterator[None]:
    """Keras's batch norm gets the whole batch's moments, and its noise differs between parts."""

    def shifted(draw: Any, *args: Any, **kwargs: Any) -> Tensor:
        seed = draw(*args, **kwargs)
        return seed + ops.cast(ops.stack([start * 7919, start * 0]), seed.dtype)

    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.BatchNormalization):
                moments = functools.partial(batch_norm.mean_and_variance, layer.axis)
                stack.enter_context(with_moments(layer, moments))
            elif not isinstance(layer, Dropout):
                for generator in seed_generators(layer):
                    draw = functools.partial(shifted, generator.next)
                    stack.enter_context(overriding(generator, "next", draw))
        yield
