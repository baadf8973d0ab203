"""Many steps in one compiled call, on TensorFlow."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from . import tf_data as data
from . import tf_ops, tf_plan
from . import tf_streams as streams
from .types import Outcome, Plan, Tensor

__all__ = [
    "Loop",
    "accelerators",
    "compile_function",
    "data",
    "load_saved_model",
    "replicas_of",
    "streams",
    "threads",
    "use_threads",
    "versions",
]

Logs = dict[str, Tensor]

_REFUSED_BY_XLA = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.NotFoundError,
    tf.errors.InternalError,
)


def replicas_of(model: keras.Model) -> int:
    return model.distribute_strategy.num_replicas_in_sync


def versions() -> dict[str, str]:
    return {"tensorflow": tf.__version__}


def accelerators() -> list[str]:
    devices = (d for d in tf.config.list_physical_devices() if d.device_type != "CPU")
    return [
        tf.config.experimental.get_device_details(d).get("device_name", d.name) for d in devices
    ]


def threads() -> int:
    """How many threads one operation uses."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return tf.config.threading.get_intra_op_parallelism_threads() or cores or 1


def use_threads(count: int) -> None:
    """Pins the threads of one operation. Raises RuntimeError once TensorFlow has started."""
    tf.config.threading.set_intra_op_parallelism_threads(count)


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as a graph that serves inputs of any length."""
    return tf.function(function, reduce_retracing=True, autograph=False)


def load_saved_model(path: str) -> Callable[..., Any]:
    loaded = tf.saved_model.load(path)
    return lambda inputs: loaded.serve(inputs)


def _trace(step: Callable[[Any], Logs], batch_spec: Any, may_fuse: bool) -> Any:
    token = tf_ops.may_fuse.set(may_fuse)
    try:
        return tf.function(step, autograph=False).get_concrete_function(batch_spec)
    finally:
        tf_ops.may_fuse.reset(token)


class Loop:
    """Calls `step(batch)` repeatedly on batches gathered from data on the device.

    Args:
        step: Changes variables and returns its logs.
        data_spec: The spec of the data that calls will pass.
        rows_shape: The (steps, batch size) of the table of rows that calls will pass, or None
            if each step takes all the data.
        plan: None lets the step's operations decide.
        guarded: The variables to back up before a call and check after it, or None for no
            guard. Tracing adds any others that the step turns out to use.
        unwatched: Variables that may become NaN without harm, such as those of metrics.
        record: If not 0, the logs are those of each step, and a call runs at most so many.
        halted: Ends a call early when it returns true.
    """

    def __init__(
        self,
        step: Callable[[Any], Logs],
        data_spec: Any,
        rows_shape: tuple[int, int] | None,
        *,
        plan: Plan | None,
        guarded: Sequence[keras.Variable] | None,
        unwatched: Sequence[keras.Variable] = (),
        record: int = 0,
        halted: Callable[[], Tensor] | None = None,
    ) -> None:
        self._record, self._halted = record, halted
        self._step, self._specs = step, [data_spec, None]
        self.variables = [variable.value for variable in guarded or ()]
        """The variables that the step uses, in an order that is the same in every process."""
        if rows_shape is not None:
            self._specs[1] = tf.TensorSpec(rows_shape, tf.int64)
            data_spec = data.map_tensors(
                lambda s: tf.TensorSpec([rows_shape[1], *s.shape[1:]], s.dtype), data_spec
            )
        if plan != "eager":
            self._step = traced = _trace(step, data_spec, may_fuse=plan is None)
            self._log_specs = data.map_tensors(tf.TensorSpec.from_tensor, traced.structured_outputs)
            self.variables = tf_plan.variables_of(traced)
            plan = plan or tf_plan.choose(traced.graph)
        self.plan: Plan = plan
        self._variables = [] if guarded is None else self.variables
        exempt = {id(variable.value) for variable in unwatched}
        # A variable that holds infinities on purpose, such as an additive mask, is not watched.
        self._watched = [
            v
            for v in self._variables
            if v.dtype.is_floating and id(v) not in exempt and np.isfinite(v.numpy()).all()
        ]
        self._functions: dict[Plan, Callable[..., Any]] = {"eager": self._run}

    def __call__(self, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        """Runs the steps from `start` up to `stop`. What XLA refuses runs as a graph."""
        if self.plan == "xla" and "xla" not in self._functions:
            try:
                return self.run_as("xla", arrays, rows, start, stop)
            except _REFUSED_BY_XLA:
                self.plan = "graph"
        return self.run_as(self.plan, arrays, rows, start, stop)

    def run_as(self, plan: Plan, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        if plan not in self._functions:
            function = tf.function(self._run, jit_compile=plan == "xla", autograph=False)
            bounds = tf.TensorSpec([2], tf.int64)
            self._functions[plan] = function.get_concrete_function(*self._specs, bounds)
        bounds = tf.constant(np.array([start, stop], np.int64))
        end, logs, finite, backup = self._functions[plan](arrays, rows, bounds)
        return Outcome(int(end.numpy()) - start, logs, bool(finite.numpy()), backup)

    def restore(self, backup: list[Tensor]) -> None:
        """Undoes the call that returned `backup`."""
        for variable, value in zip(self._variables, backup, strict=True):
            variable.assign(value)

    def _run(self, arrays: Any, rows: Tensor, bounds: Tensor) -> tuple[Any, ...]:
        start, stop = bounds[0], bounds[1]
        backup = [variable.read_value() for variable in self._variables]

        def unfinished(i: Tensor, logs: Logs) -> Tensor:
            return i < stop if self._halted is None else (i < stop) & ~self._halted()

        def advance(i: Tensor, logs: Logs) -> tuple[Tensor, Logs]:
            new = self._step(arrays if rows is None else data.take_rows(arrays, tf.gather(rows, i)))
            if self._record:
                new = data.map_tensors(
                    lambda table, row: tf.tensor_scatter_nd_update(table, [[i - start]], [row]),
                    logs,
                    new,
                )
            return i + 1, new

        if self.plan == "eager":
            end, logs = advance(start, {}) if start < stop else (start, {})
            while unfinished(end, logs):
                end, logs = advance(end, logs)
        else:
            leading = [self._record] if self._record else []
            shapes = data.map_tensors(lambda s: tf.TensorShape(leading) + s.shape, self._log_specs)
            logs = data.map_tensors(
                lambda shape, s: tf.zeros([n or 0 for n in shape], s.dtype), shapes, self._log_specs
            )
            end, logs = tf.while_loop(
                unfinished,
                advance,
                (start, logs),
                shape_invariants=(start.shape, shapes),
                parallel_iterations=1,
            )
        checked = self._watched + ([logs["loss"]] if self._variables and "loss" in logs else [])
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(value)) for value in checked])
        return end, logs, finite, backup
