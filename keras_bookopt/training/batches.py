"""Inputs in batches, for the passes that only run a model forward."""

from collections.abc import Iterator
from typing import Any

import keras

from .sources import Source, open_source


def open_inputs(x: Any, batch_size: int) -> Source:
    source = open_source(x, None, None, batch_size=batch_size, restarts=True)
    if source.steps is None and hasattr(x, "cardinality") and x.cardinality() == -1:
        raise ValueError("The dataset never ends. Pass `dataset.take(n)`.")
    return source


def input_batches(source: Source) -> Iterator[Any]:
    for block in source.epoch(0, joined=False):
        for step in range(block.start, block.stop):
            yield keras.utils.unpack_x_y_sample_weight(block.batch(step))[0]
