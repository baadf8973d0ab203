"""The loss and metrics of a model, on any strategy and without a copy of the data."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from .. import backend, keras_internals
from . import steps
from .runner import Runner
from .sources import Block, open_source


def evaluate(model: keras.Model, data: tuple[Any, ...], batch_size: int) -> dict[str, float]:
    """`data` is `(x, y)`, `(x, y, sample_weight)` or `(dataset, None)`."""
    compiler = backend.compiler()
    runner = Runner(model, steps.KerasStep(model, trains=False), plan="graph", guarded=False)
    logs: Any = {}
    for position, block in enumerate(_blocks(data, batch_size)):
        if not position:
            with compiler.scope(compiler.strategy_of(model)):
                keras_internals.build_for_training(model, compiler.data.spec_of(block.data))
            model.reset_metrics()
        for outcome in runner.run(block):
            logs = outcome.logs
    return {name: float(np.asarray(value)) for name, value in logs.items()}


def _blocks(data: tuple[Any, ...], size: int) -> Iterator[Block]:
    """One pass would not repay compiling for each shape."""
    ops = backend.compiler().data
    data = tuple(part for part in keras.utils.unpack_x_y_sample_weight(data) if part is not None)
    if not keras_internals.are_arrays(data):
        yield from open_source(data[0], None, None, batch_size=None).epoch(0)
        return
    for start in range(0, len(ops.leaves(data)[0]), size):
        some = ops.map_tensors(lambda array, i=start: array[i : i + size], data)
        adapter = keras_internals.data_adapter(*keras.utils.unpack_x_y_sample_weight(some))
        batch = ops.to_device(keras_internals.arrays_of(adapter))
        yield Block(batch, loose_spec=ops.loose_spec_of(batch))
