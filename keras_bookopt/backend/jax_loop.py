"""Many steps in one compiled call, on JAX. A step that assigns variables is made a pure one."""

from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from .. import keras_internals
from . import jax_data as data
from .types import Logs, Outcome, Plan, Repetition, Tensor

Values = list[Tensor]


class Loop:
    """Runs a repetition. Under the plan "graph", each step is a compiled call of its own."""

    steps_per_call = None

    def __init__(self, job: Repetition) -> None:
        self._job, self.variables = job, list(job.variables)
        spec = job.data_spec
        if job.rows_shape is not None:
            size = job.rows_shape[1]
            spec = data.map_tensors(lambda s: s.update(shape=(size, *s.shape[1:])), spec)
        known = -1
        while known < len(self.variables):
            known, self._step = len(self.variables), jax.jit(lambda *given: self._pure(*given))
            traced = self._step.trace(keras_internals.contents_of(self.variables), spec)
        # Inside a loop on CPU, XLA runs convolutions many times slower.
        slow = jax.default_backend() == "cpu" and "conv_general_dilated" in str(traced.jaxpr)
        self.plan: Plan = job.plan or ("graph" if slow else "xla")
        exempt = set(map(id, job.unwatched))
        self._watched = [
            place
            for place, v in enumerate(self.variables)
            if job.guarded
            and "float" in v.dtype
            and id(v) not in exempt
            and np.isfinite(v.numpy()).all()
        ]
        self._many, self._one = jax.jit(self._steps), jax.jit(self._advance)
        self._finite = jax.jit(self._are_finite)

    def _pure(self, values: Values, batch: Any) -> tuple[Values, Logs]:
        held = self.variables[: len(values)]
        with keras_internals.holding(held, values), keras_internals.noting_variables() as used:
            logs = self._job.step(batch)
            values = keras_internals.contents_of(held)
        known = set(map(id, self.variables))
        self.variables += [variable for variable in used if id(variable) not in known]
        return values, logs

    def _halted(self, values: Values) -> Tensor:
        with keras_internals.holding(self.variables, values):
            return self._job.halted() if self._job.halted else jnp.array(False)

    def _batch(self, arrays: Any, rows: Tensor, step: Tensor) -> Any:
        return arrays if rows is None else data.take_rows(arrays, rows[step])

    def _advance(self, state: Any, arrays: Any, rows: Tensor, start: Tensor) -> Any:
        step, values, logs = state
        run = self._pure if self.plan == "eager" else self._step
        values, new = run(values, self._batch(arrays, rows, step))
        if self._job.record:
            new = jax.tree.map(lambda table, row: table.at[step - start].set(row), logs, new)
        return step + 1, values, new

    def _start(self, values: Values, arrays: Any, rows: Tensor, start: Tensor) -> Any:
        shapes = jax.eval_shape(lambda: self._step(values, self._batch(arrays, rows, start))[1])
        leading = (self._job.record,) if self._job.record else ()
        return start, values, jax.tree.map(lambda s: jnp.zeros(leading + s.shape, s.dtype), shapes)

    def _steps(self, values: Values, arrays: Any, rows: Tensor, start: Tensor, stop: Tensor) -> Any:
        end, values, logs = jax.lax.while_loop(
            lambda state: (state[0] < stop) & ~self._halted(state[1]),
            lambda state: self._advance(state, arrays, rows, start),
            self._start(values, arrays, rows, start),
        )
        return end, values, logs, self._are_finite(values, logs)

    def _are_finite(self, values: Values, logs: Logs) -> Tensor:
        checked = [values[place] for place in self._watched]
        checked += [logs["loss"]] if self._job.guarded and "loss" in logs else []
        return jnp.array([jnp.isfinite(value).all() for value in checked]).all()

    def __call__(self, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        return self.run_as(self.plan, arrays, rows, start, stop)

    def compilation(self, arrays: Any, rows: Tensor) -> None:
        """Nothing here can be left to another thread."""

    def run_as(self, plan: Plan, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        backup = keras_internals.contents_of(self.variables)
        if plan == "xla":
            end, values, logs, finite = self._many(backup, arrays, rows, start, stop)
        else:
            logs = self._start(backup, arrays, rows, start)[2] if self._job.record else {}
            advance, end, values = self._one if plan == "graph" else self._advance, start, backup
            while end < stop and not (self._job.halted and self._halted(values)):
                _, values, logs = advance(
                    (end, values, logs if self._job.record else {}), arrays, rows, start
                )
                end += 1
            finite = self._finite(values, logs)
        self.restore(values)
        return Outcome(int(end) - start, logs, bool(finite), backup)

    def restore(self, backup: Values) -> None:
        keras_internals.replace_contents(self.variables, backup)


def _groups(model: keras.Model, trains: bool) -> list[list[keras.Variable]]:
    """The variables in the state that Keras's steps take."""
    optimizer = [model.optimizer.variables] if trains else []
    return [
        model.trainable_variables,
        model.non_trainable_variables,
        *optimizer,
        model.metrics_variables,
    ]


def call_keras_step(model: keras.Model, method: Any, batch: Any, trains: bool) -> Logs:
    groups = _groups(model, trains)
    logs, state = method(tuple(map(keras_internals.contents_of, groups)), batch)
    for group, values in zip(groups, state, strict=True):
        keras_internals.replace_contents(group, values)
    return logs


def as_keras_step(model: keras.Model, step: Any, rows: int | None, state: Any, batch: Any) -> Any:
    groups = _groups(model, trains=True)
    variables = [variable for group in groups for variable in group]
    with keras_internals.holding(variables, [value for values in state for value in values]):
        return step(batch), tuple(map(keras_internals.contents_of, groups))
