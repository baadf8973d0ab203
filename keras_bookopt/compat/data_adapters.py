"""Keras's readers for the kinds of data that `Model.fit` accepts."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from ..support import precision
from .access import private, private_import, set_private

_ADAPTERS = "keras.src.trainers.data_adapters"
_SLICING = f"{_ADAPTERS}.array_slicing"


def are_arrays(data: Any) -> bool:
    """Returns whether `Model.fit` would slice this nest by rows, and not iterate over it."""
    return private_import(f"{_ADAPTERS}.array_data_adapter", "can_convert_arrays")(data)


def split_off_validation(data: Any, fraction: float) -> tuple[Any, Any]:
    """Returns the first rows and the last, as `Model.fit(validation_split=...)` divides them."""
    return private_import(_SLICING, "train_validation_split")(data, validation_split=fraction)


def data_adapter(x: Any, y: Any, sample_weight: Any, **options: Any) -> Any:
    """Returns Keras's reader for the arguments of `Model.fit`, which also checks them."""
    return private_import(_ADAPTERS, "get_data_adapter")(x, y, sample_weight, **options)


def wraps_generator(data: Any) -> bool:
    """Whether this is a `tf.data.Dataset` that was made with `from_generator`, at any depth."""
    if not hasattr(data, "as_numpy_iterator"):
        return False
    graphs = (traced.function.graph for traced in private(data, "_functions")())
    if any(op.type == "GeneratorDataset" for graph in graphs for op in graph.get_operations()):
        return True
    return any(map(wraps_generator, private(data, "_inputs")()))


def transform_batches(adapter: Any, function: Callable[[Any], Any]) -> None:
    """Makes the adapter of a `PyDataset` pass each batch through a function as it is read."""
    standardize = private(adapter, "_standardize_batch")
    set_private(adapter, "_standardize_batch", lambda batch: function(standardize(batch)))


def batches_in_index_order(adapter: Any) -> Iterator[Any]:
    """Reads a `PyDataset` directly, so that none of its workers is started."""
    standardize = private(adapter, "_standardize_batch")
    for index in itertools.islice(itertools.count(), adapter.num_batches):
        yield standardize(adapter.py_dataset[index])


def arrays_of(adapter: Any) -> Any:
    """Returns an array adapter's `(x, y, sample_weight)`, cast and weighted as in `Model.fit`."""
    to_sliceable = private_import(_SLICING, "convert_to_sliceable")
    pandas, tf_sparse = (
        private_import(_SLICING, name) for name in ("PandasSliceable", "TensorflowSparseSliceable")
    )

    def converted(array: Any) -> Any:
        if array is None:
            return None
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            # Keras would cast to its own `floatx`, which a recipe's precision leaves alone.
            return array.astype(precision.floatx(), copy=False)
        sliceable = to_sliceable(array)
        if isinstance(sliceable, pandas):
            return sliceable.convert_to_numpy(sliceable.array)
        return sliceable.array.sparse if isinstance(sliceable, tf_sparse) else sliceable.array

    return keras.tree.map_structure(converted, private(adapter, "_inputs"))
