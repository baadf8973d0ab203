"""The private names of `tf.distribute`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .access import private, private_import

_DISTRIBUTE = "tensorflow.python.distribute.distribute_lib"


def is_default_strategy(strategy: Any) -> bool:
    """Returns whether this is the placeholder that TensorFlow uses outside any strategy."""
    return strategy is private_import(_DISTRIBUTE, "_get_default_strategy")()


@contextlib.contextmanager
def without_strategy() -> Iterator[None]:
    """Hides the current strategy from this thread."""
    push, pop, default_mode = (
        private_import(_DISTRIBUTE, name)
        for name in ("_push_per_thread_mode", "_pop_per_thread_mode", "_get_default_replica_mode")
    )
    push(default_mode())
    try:
        yield
    finally:
        pop()


def collective_timeout(strategy: Any) -> float:
    """Returns the seconds given to a multi-worker strategy in `CommunicationOptions`, or 0."""
    return private(strategy.extended, "_communication_options").timeout_seconds or 0


def replica_view(variable: Any) -> Any:
    """Returns a plain variable that stands for each replica's own copy of a TPU variable.

    A TPU traces one program for all replicas, in which `handle` means each one's own copy.
    """
    return private_import("tensorflow.python.ops.resource_variable_ops", "BaseResourceVariable")(
        trainable=variable.trainable,
        shape=variable.shape,
        dtype=variable.dtype,
        handle=variable.handle,
        unique_id=private(variable, "_unique_id"),
        handle_name=variable.name.partition(":")[0],
        in_graph_mode=False,
    )
