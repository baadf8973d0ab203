"""The loss and metrics of a model, on any strategy and without a copy of the data."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from .. import backend
from ..compat.data_adapters import are_arrays, arrays_of, data_adapter
from ..compat.models import build_for_training
from .model_task import ModelTask
from .opening import open_source
from .sources import Block
from .step_runner import StepRunner


def evaluate(model: keras.Model, data: tuple[Any, ...], batch_size: int) -> dict[str, float]:
    """Evaluates a compiled model on `(x, y)`, `(x, y, sample_weight)` or `(dataset, None)`."""
    task, runner = ModelTask(model), None
    logs: dict[str, Any] = {}
    for block in _blocks(data, batch_size):
        if runner is None:
            with backend.devices.scope(task.strategy):
                build_for_training(model, backend.batches.spec_of(block.batch(0)))
            model.reset_metrics()
            runner = StepRunner(task, task.test_step(), "graph", check_finite=False)
        for result in runner.run(block):
            logs = result.logs
    return {name: float(np.asarray(value)) for name, value in logs.items()}


def _blocks(data: tuple[Any, ...], size: int) -> Iterator[Block]:
    """Arrays get one graph for batches of any size, since one pass would not repay compiling."""
    batches = backend.batches
    data = tuple(part for part in keras.utils.unpack_x_y_sample_weight(data) if part is not None)
    if not are_arrays(data):
        yield from open_source(data[0], None, None, batch_size=None).epoch(0)
        return
    for start in range(0, len(batches.leaves(data)[0]), size):
        some = batches.map_tensors(lambda array, i=start: array[i : i + size], data)
        adapter = data_adapter(*keras.utils.unpack_x_y_sample_weight(some))
        batch = batches.to_device(arrays_of(adapter))
        yield Block(batch, loose_spec=batches.loose_spec_of(batch))
