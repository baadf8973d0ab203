"""Runs many steps in one compiled call, on one device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ..types import Batch, Logs, LoopResult, LoopSpec, Plan, Spec, Tensor
from . import batches, index_checks, plans, tanh, tensors
from .distribute.replicas import read
from .programs import Program

REFUSED_BY_XLA = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.NotFoundError,
    tf.errors.InternalError,
)


def argument_specs(spec: LoopSpec) -> tuple[Spec, Spec, Spec]:
    """Returns the specs of a loop's data, its table of rows, and its first and last step."""
    rows = None if spec.rows_shape is None else tf.TensorSpec(spec.rows_shape, tf.int64)
    return spec.data_spec, rows, tf.TensorSpec([2], tf.int64)


def _checked_step(spec: LoopSpec, batch: Batch) -> tuple[Logs, Tensor]:
    with tanh.exact_derivatives():
        logs = spec.step(batch)
    return logs, index_checks.indices_are_valid(getattr(spec.optimizer, "name", ""))


def trace_step(spec: LoopSpec) -> Any:
    """Returns a graph from a batch to the step's logs, and whether its indices were valid."""
    step = tf.function(lambda batch: _checked_step(spec, batch), autograph=False)
    return step.get_concrete_function(spec.batch_spec(tf.TensorSpec))


class LoopBody:
    """The function that repeats a step, ready to be traced or to run eagerly.

    Args:
        step: The result of `trace_step`, or None to run the step eagerly.
        origin: Maps a replica's copy of a variable to the distributed variable.

    Attributes:
        variables: Those that the step uses, in an order that is the same in every process.
        backed_up: Those whose values a call returns as its backup.
    """

    def __init__(
        self, spec: LoopSpec, step: Any, origin: Callable[[Any], Any] = lambda v: v
    ) -> None:
        self._spec, self._traced = spec, step
        known = [variable.value for variable in spec.variables]
        used = known if step is None else plans.variables_of(step)
        # Code in a stateless scope of its own may read another replica's copy as well.
        self.variables = list({id(origin(variable)): variable for variable in used}.values())
        self.backed_up = self.variables if spec.check_finite else []
        exempt = {id(variable.value) for variable in spec.unchecked}
        # A variable that holds infinities on purpose, such as an additive mask, is not checked.
        with tf.init_scope():
            self._checked = [
                v
                for v in self.backed_up
                if v.dtype.is_floating
                and id(v) not in exempt
                and np.isfinite(read(origin(v))).all()
            ]

    def __call__(self, data: Batch, rows: Tensor, bounds: Tensor) -> tuple[Any, ...]:
        """Returns the fields of a `LoopResult`, as tensors."""
        spec, start, stop = self._spec, bounds[0], bounds[1]
        step = self._traced or functools.partial(_checked_step, spec)
        backup = [variable.read_value() for variable in self.backed_up]

        def unfinished(i: Tensor, logs: Logs, valid: Tensor) -> Tensor:
            return i < stop if spec.halted is None else (i < stop) & ~spec.halted()

        def advance(i: Tensor, logs: Logs, valid: Tensor) -> tuple[Tensor, Logs, Tensor]:
            batch = data if rows is None else batches.take_rows(data, batches.take_rows(rows, i))
            new, also_valid = step(batch)
            if spec.logged_steps:
                new = batches.map_tensors(
                    lambda table, row: tf.tensor_scatter_nd_update(table, [[i - start]], [row]),
                    logs,
                    new,
                )
            return i + 1, new, valid & also_valid

        if self._traced is None:
            state: tuple[Tensor, Logs, Tensor] = start, {}, tf.constant(True)
            state = advance(*state) if start < stop else state
            while unfinished(*state):
                state = advance(*state)
        else:
            shapes, empty_logs = self._empty_logs()
            state = tf.while_loop(
                unfinished,
                advance,
                (start, empty_logs, tf.constant(True)),
                shape_invariants=(start.shape, shapes, tf.TensorShape([])),
                parallel_iterations=1,
            )
        end, logs, valid = state
        losses = [logs["loss"]] if spec.check_finite and "loss" in logs else []
        return end - start, logs, _all_finite(self._checked + losses), backup, valid

    def _empty_logs(self) -> tuple[Any, Logs]:
        """Returns the shapes of the logs, and zeros to start the loop with."""
        logs = self._traced.structured_outputs[0]
        leading = tf.TensorShape([self._spec.logged_steps] if self._spec.logged_steps else [])
        shapes = batches.map_tensors(lambda log: leading + log.shape, logs)
        return shapes, batches.map_tensors(
            lambda shape, log: tf.zeros([size or 0 for size in shape], log.dtype), shapes, logs
        )


def _all_finite(values: list[Tensor]) -> Tensor:
    """Small values are joined first, because each separate test takes a while to compile."""
    groups: dict[Any, list[Tensor]] = {}
    for position, value in enumerate(map(tf.convert_to_tensor, values)):
        small = (value.shape.num_elements() or 0) < 1 << 15
        groups.setdefault(value.dtype if small else position, []).append(tf.reshape(value, [-1]))
    # Zero times NaN or infinity is NaN. Such sums compile and run faster than boolean reductions.
    sums = [tf.cast(tf.reduce_sum(tf.concat(g, 0) * 0), tf.float32) for g in groups.values()]
    return tf.equal(sum(sums), 0)


def bounds_of(start: int, stop: int) -> Tensor:
    return tf.constant(np.array([start, stop], np.int64))


def result_of(outputs: tuple[Any, ...]) -> LoopResult:
    """Reads what a `LoopBody` has returned."""
    steps, logs, finite, backup, valid = outputs
    return LoopResult(int(steps.numpy()), logs, bool(finite.numpy()), backup, bool(valid.numpy()))


class DeviceLoop:
    """`protocol.Loop` on the default device."""

    steps_per_call: int | None = None

    def __init__(self, spec: LoopSpec) -> None:
        self._spec, self._has_run = spec, False
        self.plan: Plan = "eager"
        step, self._has_xla_parts = None, False
        if spec.plan != "eager":
            with tensors.tracing_with(may_fuse=spec.plan is None):
                step = trace_step(spec)
            self.plan = spec.plan or plans.choose(step.graph)
            self._has_xla_parts = self.plan == "graph" and plans.uses_xla(step.graph)
        self._body = LoopBody(spec, step)
        self.variables = self._body.variables
        self._functions: dict[Plan, Callable[..., Any]] = {"eager": self._body}

    def run(
        self, data: Batch, rows: Tensor, start: int, stop: int, plan: Plan | None = None
    ) -> LoopResult:
        if plan is None and self.plan == "xla" and not self._has_run:
            self._has_run = True
            try:
                return self.run(data, rows, start, stop, "xla")
            except REFUSED_BY_XLA:
                self.plan = "graph"
        return result_of(self._compiled(plan or self.plan)(data, rows, bounds_of(start, stop)))

    def compilation(self, data: Batch, rows: Tensor) -> Callable[[], object] | None:
        if self.plan in self._functions:
            return None
        self._compiled(self.plan)
        return functools.partial(self.run, data, rows, 0, 0, self.plan)

    def function(self, plan: Plan) -> Any:
        """Returns the loop as a `tf.function`."""
        return tf.function(self._body.__call__, jit_compile=plan == "xla", autograph=False)

    def _compiled(self, plan: Plan) -> Callable[..., Any]:
        if plan not in self._functions:
            function = self.function(plan).get_concrete_function(*argument_specs(self._spec))
            uses_xla = plan == "xla" or self._has_xla_parts
            if uses_xla:
                function = Program(function, shared=plan == "xla")
            self._functions[plan] = function
        return self._functions[plan]

    def restore(self, backup: list[Tensor]) -> None:
        for variable, value in zip(self._body.backed_up, backup, strict=True):
            variable.assign(value)
