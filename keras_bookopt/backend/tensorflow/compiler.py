"""`protocol.Compiler` on TensorFlow."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ...compat.models import uses_keras_method
from ..protocol import Loop
from ..types import Batch, Logs, LoopSpec, Step, Tensor
from .distribute import replicas
from .distribute.replica_loop import ReplicaLoop
from .loop import DeviceLoop


def loop(spec: LoopSpec) -> Loop:
    return DeviceLoop(spec) if spec.strategy is None else ReplicaLoop(spec)


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, reduce_retracing=True, autograph=False)


def overrides_step(model: keras.Model, name: str) -> bool:
    return not uses_keras_method(model, name)


def call_keras_step(
    model: keras.Model, method: Callable[..., Any], batch: Batch, trains: bool
) -> Logs:
    return method(batch)


def as_keras_step(model: keras.Model, step: Step, rows: int | None, *arguments: Any) -> Any:
    return replicas.run_in_keras_fit(model, step, arguments[0], rows)


def apply_gradients(
    optimizer: keras.Optimizer, gradients: list[Tensor | None], weights: list[Any]
) -> None:
    optimizer.apply_gradients(zip(gradients, weights, strict=True))


def load_saved_model(path: str) -> Callable[..., Any]:
    loaded = tf.saved_model.load(path)
    # The closure keeps `loaded` alive, which owns the variables.
    return lambda inputs: loaded.serve(inputs)
