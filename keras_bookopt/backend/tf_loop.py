"""Many steps in one compiled call, on TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from . import tf_data as data
from . import tf_ops, tf_plan, tf_tanh
from .types import Logs, Outcome, Plan, Repetition, Tensor

REFUSED_BY_XLA = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.NotFoundError,
    tf.errors.InternalError,
)


def batch_spec_of(job: Repetition) -> Any:
    if job.rows_shape is None:
        return job.data_spec
    size = job.rows_shape[1]
    return data.map_tensors(lambda s: tf.TensorSpec([size, *s.shape[1:]], s.dtype), job.data_spec)


def traced(job: Repetition, setting: Any, value: Any) -> Any:
    """The step as a graph, traced while a context variable has a value."""
    token = setting.set(value)
    try:
        step = tf.function(lambda batch: job.step(batch), autograph=False)
        with tf_tanh.plain():
            return step.get_concrete_function(batch_spec_of(job))
    finally:
        setting.reset(token)


class Program:
    """The loop on one device.

    Args:
        step: The job's step, traced unless it is to run eagerly.
        readable: From a variable of the step to one whose value can be read now.
    """

    def __init__(
        self, job: Repetition, step: Any, readable: Callable[[Any], Any] = lambda v: v
    ) -> None:
        self._job, self._step = job, step
        self._eager = step is job.step
        known = [variable.value for variable in job.variables]
        self.variables = known if self._eager else tf_plan.variables_of(step)
        """The variables that the step uses, in an order that is the same in every process."""
        self.guarded = self.variables if job.guarded else []
        exempt = {id(variable.value) for variable in job.unwatched}
        # A variable that holds infinities on purpose, such as an additive mask, is not watched.
        with tf.init_scope():
            self._watched = [
                v
                for v in self.guarded
                if v.dtype.is_floating and id(v) not in exempt and np.isfinite(readable(v)).all()
            ]

    def __call__(self, arrays: Any, rows: Tensor, bounds: Tensor) -> tuple[Any, ...]:
        start, stop, record, halted = bounds[0], bounds[1], self._job.record, self._job.halted
        backup = [variable.read_value() for variable in self.guarded]

        def unfinished(i: Tensor, logs: Logs) -> Tensor:
            return i < stop if halted is None else (i < stop) & ~halted()

        def advance(i: Tensor, logs: Logs) -> tuple[Tensor, Logs]:
            new = self._step(arrays if rows is None else data.take_rows(arrays, tf.gather(rows, i)))
            if record:
                new = data.map_tensors(
                    lambda table, row: tf.tensor_scatter_nd_update(table, [[i - start]], [row]),
                    logs,
                    new,
                )
            return i + 1, new

        if self._eager:
            end, logs = advance(start, {}) if start < stop else (start, {})
            while unfinished(end, logs):
                end, logs = advance(end, logs)
        else:
            outputs, leading = self._step.structured_outputs, [record] if record else []
            shapes = data.map_tensors(lambda t: tf.TensorShape(leading) + t.shape, outputs)
            logs = data.map_tensors(
                lambda shape, t: tf.zeros([n or 0 for n in shape], t.dtype), shapes, outputs
            )
            end, logs = tf.while_loop(
                unfinished,
                advance,
                (start, logs),
                shape_invariants=(start.shape, shapes),
                parallel_iterations=1,
            )
        checked = self._watched + ([logs["loss"]] if self.guarded and "loss" in logs else [])
        return end - start, logs, _all_finite(checked), backup


def _all_finite(values: list[Tensor]) -> Tensor:
    """The small ones are joined, because each separate test takes a while to compile."""
    groups: dict[Any, list[Tensor]] = {}
    for place, value in enumerate(map(tf.convert_to_tensor, values)):
        small = (value.shape.num_elements() or 0) < 1 << 15
        groups.setdefault(value.dtype if small else place, []).append(tf.reshape(value, [-1]))
    # Sums compile and run several times as fast as reductions of booleans.
    sums = [tf.cast(tf.reduce_sum(tf.concat(g, 0) * 0), tf.float32) for g in groups.values()]
    return tf.equal(sum(sums), 0)


class Loop:
    """Runs a repetition on the default device."""

    steps_per_call: int | None = None
    """None lets the caller choose."""

    def __init__(self, job: Repetition) -> None:
        self._job, self._called = job, False
        step = job.step
        if job.plan != "eager":
            step = traced(job, tf_ops.may_fuse, job.plan is None)
        self.plan: Plan = job.plan or tf_plan.choose(step.graph)  # type: ignore[attr-defined]
        self._program = Program(job, step)
        self.variables = self._program.variables
        self._functions: dict[Plan, Callable[..., Any]] = {"eager": self._program}

    def __call__(self, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        """Runs the steps from `start` up to `stop`. What XLA refuses runs as a graph."""
        first, self._called = not self._called, True
        if self.plan == "xla" and first:
            try:
                return self.run_as("xla", arrays, rows, start, stop)
            except REFUSED_BY_XLA:
                self.plan = "graph"
        return self.run_as(self.plan, arrays, rows, start, stop)

    def compilation(self, arrays: Any, rows: Tensor) -> Callable[[], object] | None:
        """What is left to do before the first step, for another thread: a call of no steps."""
        if self.plan in self._functions:
            return None
        self._concrete(self.plan)
        return functools.partial(self.run_as, self.plan, arrays, rows, 0, 0)

    def function(self, plan: Plan) -> Any:
        return tf.function(self._program.__call__, jit_compile=plan == "xla", autograph=False)

    def _concrete(self, plan: Plan) -> Callable[..., Any]:
        if plan not in self._functions:
            self._functions[plan] = self.function(plan).get_concrete_function(*specs_of(self._job))
        return self._functions[plan]

    def run_as(self, plan: Plan, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        bounds = tf.constant(np.array([start, stop], np.int64))
        steps, logs, finite, backup = self._concrete(plan)(arrays, rows, bounds)
        return Outcome(int(steps.numpy()), logs, bool(finite.numpy()), backup)

    def restore(self, backup: list[Tensor]) -> None:
        """Undoes the call that returned `backup`."""
        for variable, value in zip(self._program.guarded, backup, strict=True):
            variable.assign(value)


def specs_of(job: Repetition) -> tuple[Any, ...]:
    rows = None if job.rows_shape is None else tf.TensorSpec(job.rows_shape, tf.int64)
    return job.data_spec, rows, tf.TensorSpec([2], tf.int64)
