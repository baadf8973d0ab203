"""`protocol.Devices` on TensorFlow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from ...compat.tf_distribute import is_default_strategy
from ...support import memory
from ..types import Strategy
from .distribute import replicas as _replicas
from .distribute import strategies
from .distribute import workers as _workers

read, write = _replicas.read, _replicas.write
workers, is_chief, from_chief = _workers.workers, _workers.is_chief, _workers.from_chief
translate_worker_errors = _workers.translate_worker_errors

_STRATEGIES: dict[str, Callable[..., Strategy]] = {
    "mirrored": strategies.mirrored,
    "multi_worker": strategies.multi_worker,
    "tpu": strategies.tpu,
}


def create_strategy(kind: str, **arguments: Any) -> Strategy:
    return _STRATEGIES[kind](**arguments)


def strategy_holding(variables: Sequence[keras.Variable]) -> Strategy:
    return getattr(variables[0].value, "distribute_strategy", None) if variables else None


def strategy_of(model: keras.Model) -> Strategy:
    strategy = strategy_holding(model.trainable_weights) or model.distribute_strategy
    return None if is_default_strategy(strategy) else strategy


def scope(strategy: Strategy) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def replicas(strategy: Strategy) -> int:
    return 1 if strategy is None else strategy.num_replicas_in_sync


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError)


def on_cpu() -> contextlib.AbstractContextManager[Any]:
    return tf.device("CPU:0")


def accelerators() -> list[str]:
    devices = (d for d in tf.config.list_physical_devices() if d.device_type != "CPU")
    return [
        tf.config.experimental.get_device_details(d).get("device_name", d.name) for d in devices
    ]


def versions() -> dict[str, str]:
    return {"tensorflow": tf.__version__}


def threads() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or memory.cores()


def set_threads(count: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(count)


def enable_float64() -> None:
    """TensorFlow always allows it."""
