"""What `backend.compiler()` offers on TensorFlow."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from . import tf_data as data
from . import tf_replicas
from . import tf_strategies as strategies
from . import tf_streams as streams
from .tf_loop import Loop
from .tf_replica_loop import ReplicaLoop
from .tf_replicas import read, write
from .tf_team import from_chief, is_chief, noticing_losses, workers
from .types import Logs, Repetition, cores

__all__ = [
    "data",
    "from_chief",
    "is_chief",
    "noticing_losses",
    "read",
    "strategies",
    "streams",
    "workers",
    "write",
]


def strategy_of(model: keras.Model) -> Any:
    """The one that holds the model's weights, or None."""
    held = (getattr(w.value, "distribute_strategy", None) for w in model.trainable_weights[:1])
    strategy = next(held, None) or model.distribute_strategy
    return strategy if isinstance(strategy, tf.distribute.Strategy) and _is_own(strategy) else None


def _is_own(strategy: Any) -> bool:
    return type(strategy).__name__ != "_DefaultDistributionStrategy"


def scope(strategy: Any) -> Any:
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def replicas(strategy: Any) -> int:
    return 1 if strategy is None else strategy.num_replicas_in_sync


def loop(model: keras.Model, job: Repetition) -> Loop | ReplicaLoop:
    strategy = strategy_of(model)
    return Loop(job) if strategy is None else ReplicaLoop(model, strategy, job)


def call_keras_step(
    model: keras.Model, method: Callable[..., Any], batch: Any, trains: bool
) -> Logs:
    """Calls a `train_step` or a `test_step` that is written for this backend."""
    return method(batch)


def as_keras_step(
    model: keras.Model, step: Callable[[Any], Logs], rows: int | None, batch: Any
) -> Any:
    """Does what a `train_step` must on this backend, by one of our steps."""
    return tf_replicas.in_stock_fit(model, step, batch, rows)


def use_64_bits() -> None:
    """TensorFlow always allows them."""


def on_cpu() -> Any:
    return tf.device("CPU:0")


def versions() -> dict[str, str]:
    return {"tensorflow": tf.__version__}


def accelerators() -> list[str]:
    devices = (d for d in tf.config.list_physical_devices() if d.device_type != "CPU")
    return [
        tf.config.experimental.get_device_details(d).get("device_name", d.name) for d in devices
    ]


def threads() -> int:
    """How many threads one operation uses."""
    return tf.config.threading.get_intra_op_parallelism_threads() or cores()


def use_threads(count: int) -> None:
    """Pins the threads of one operation. Raises RuntimeError once TensorFlow has started."""
    tf.config.threading.set_intra_op_parallelism_threads(count)


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as a graph that serves inputs of any length."""
    return tf.function(function, reduce_retracing=True, autograph=False)


def load_saved_model(path: str) -> Callable[..., Any]:
    loaded = tf.saved_model.load(path)
    return lambda inputs: loaded.serve(inputs)
