"""Runs many steps in one compiled call, on JAX. A step that assigns variables is made pure."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...compat.variables import contents_of, replace_contents
from ..scopes import VariableScope
from ..types import Batch, Logs, LoopResult, LoopSpec, Plan, Tensor
from . import batches

Values = list[Tensor]
State = tuple[Tensor, Values, Logs]


class JaxLoop:
    """`protocol.Loop`. Under the plan "graph", each step is a compiled call of its own."""

    steps_per_call: int | None = None

    def __init__(self, spec: LoopSpec) -> None:
        self._spec = spec
        self.variables: list[Any] = list(spec.variables)
        batch_spec, known = spec.batch_spec(jax.ShapeDtypeStruct), -1
        # A trace may find more variables, which the next one then takes as arguments.
        while known < len(self.variables):
            known, self._step = len(self.variables), jax.jit(lambda *given: self._pure(*given))
            traced = self._step.trace(contents_of(self.variables), batch_spec)
        # Inside a loop on CPU, XLA runs convolutions many times slower.
        slow = jax.default_backend() == "cpu" and "conv_general_dilated" in str(traced.jaxpr)
        self.plan: Plan = spec.plan or ("graph" if slow else "xla")
        exempt = set(map(id, spec.unchecked))
        self._checked = [
            position
            for position, v in enumerate(self.variables if spec.check_finite else [])
            if "float" in v.dtype and id(v) not in exempt and np.isfinite(v.numpy()).all()
        ]
        self._many, self._one = jax.jit(self._steps), jax.jit(self._advance)
        self._finite = jax.jit(self._are_finite)

    def _pure(self, values: Values, batch: Batch) -> tuple[Values, Logs]:
        given = self.variables[: len(values)]
        with VariableScope(zip(given, values, strict=True)) as scope:
            logs = self._spec.step(batch)
        known = set(map(id, self.variables))
        self.variables += [variable for variable in scope.used if id(variable) not in known]
        return list(map(scope.get_current_value, given)), logs

    def _halted(self, values: Values) -> Tensor:
        if self._spec.halted is None:
            return jnp.array(False)
        with VariableScope(zip(self.variables, values, strict=True)):
            return self._spec.halted()

    def _batch(self, data: Batch, rows: Tensor, step: Tensor) -> Batch:
        return data if rows is None else batches.take_rows(data, rows[step])

    def _advance(self, state: State, data: Batch, rows: Tensor, start: Tensor) -> State:
        step, values, logs = state
        run = self._pure if self.plan == "eager" else self._step
        values, new = run(values, self._batch(data, rows, step))
        if self._spec.logged_steps:
            new = jax.tree.map(lambda table, row: table.at[step - start].set(row), logs, new)
        return step + 1, values, new

    def _empty_logs(self, values: Values, data: Batch, rows: Tensor, start: Tensor) -> Logs:
        shapes = jax.eval_shape(lambda: self._step(values, self._batch(data, rows, start))[1])
        leading = (self._spec.logged_steps,) if self._spec.logged_steps else ()
        return jax.tree.map(lambda s: jnp.zeros(leading + s.shape, s.dtype), shapes)

    def _steps(self, values: Values, data: Batch, rows: Tensor, start: Tensor, stop: Tensor) -> Any:
        end, values, logs = jax.lax.while_loop(
            lambda state: (state[0] < stop) & ~self._halted(state[1]),
            lambda state: self._advance(state, data, rows, start),
            (start, values, self._empty_logs(values, data, rows, start)),
        )
        return end, values, logs, self._are_finite(values, logs)

    def _are_finite(self, values: Values, logs: Logs) -> Tensor:
        checked = [values[position] for position in self._checked]
        checked += [logs["loss"]] if self._spec.check_finite and "loss" in logs else []
        return jnp.array([jnp.isfinite(value).all() for value in checked]).all()

    def run(
        self, data: Batch, rows: Tensor, start: int, stop: int, plan: Plan | None = None
    ) -> LoopResult:
        plan, backup, logged = (
            plan or self.plan,
            contents_of(self.variables),
            self._spec.logged_steps,
        )
        if plan == "xla":
            end, values, logs, finite = self._many(backup, data, rows, start, stop)
        else:
            logs = self._empty_logs(backup, data, rows, start) if logged else {}
            advance, end, values = self._one if plan == "graph" else self._advance, start, backup
            while end < stop and not (self._spec.halted and self._halted(values)):
                _, values, logs = advance((end, values, logs if logged else {}), data, rows, start)
                end += 1
            finite = self._finite(values, logs)
        self.restore(values)
        return LoopResult(int(end) - start, logs, bool(finite), backup)

    def compilation(self, data: Batch, rows: Tensor) -> None:
        """Nothing here can be left to another thread."""

    def restore(self, backup: Values) -> None:
        replace_contents(self.variables, backup)
