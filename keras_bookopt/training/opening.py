"""Chooses the source for the data arguments of `Model.fit`."""

import warnings
from typing import Any

import keras

from ..backend.streams import BatchStream
from ..compat.data_adapters import are_arrays, arrays_of, data_adapter
from .sources import ArraySource, Source
from .stream_source import StreamSource


def open_source(
    x: Any,
    y: Any,
    sample_weight: Any,
    *,
    batch_size: int | None,
    steps: int | None = None,
    class_weight: Any = None,
    shuffle: bool | str = False,
    full_batch: bool = False,
) -> Source:
    """Opens arrays or a stream. The arguments are those of `Model.fit`, and one more.

    Args:
        full_batch: Arrays are one batch, unless `batch_size` or `steps` says otherwise.
    """
    steps = None if steps == -1 else steps
    is_arrays = are_arrays((x, y, sample_weight))
    if is_arrays and full_batch and not batch_size:
        steps = steps or 1
    most_steps = keras.config.max_steps_per_epoch()
    if most_steps and (not steps or most_steps < steps):
        warnings.warn(f"Limiting steps_per_epoch to {most_steps}", stacklevel=3)
        steps = most_steps
    if is_arrays:
        adapter = data_adapter(x, y, sample_weight, class_weight=class_weight)
        return ArraySource(arrays_of(adapter), batch_size, steps, shuffle)
    stream = BatchStream(x, y, sample_weight, class_weight, bool(shuffle))
    return StreamSource(stream, steps)
