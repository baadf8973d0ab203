"""The compiled loop under a `tf.distribute` strategy. Every replica runs all of it."""

import functools
from typing import Any

import tensorflow as tf

from ....support import hashes
from ...types import Batch, LoopResult, LoopSpec, Plan, Tensor
from .. import batches, loop, plans, tensors
from ..programs import Program
from . import collectives, replicas, workers

# A call hands the replicas the rows of at most so many steps and bytes.
_MOST_STEPS = 128
_MOST_BYTES = 16 << 20


class ReplicaLoop:
    """`protocol.Loop` under a strategy.

    Only on a TPU can XLA compile an all-reduce. Elsewhere, of a step that has any, it compiles just
    the weight update.
    """

    def __init__(self, spec: LoopSpec) -> None:
        if spec.plan == "eager":
            raise ValueError("Under a strategy, `run_eagerly` needs `model.fit`.")
        self._spec, self._strategy = spec, spec.strategy
        # Not chosen by a stopwatch, on which workers would disagree.
        self._most_steps = min(spec.logged_steps or _MOST_STEPS, _MOST_STEPS)
        if spec.rows_shape is not None:
            fitting = _MOST_BYTES // max(batches.size_in_bytes(spec.batch_spec(tf.TensorSpec)), 1)
            self._most_steps = max(1, min(spec.rows_shape[0], fitting, _MOST_STEPS))
        self.steps_per_call: int | None = self._most_steps
        self._bodies: list[tuple[replicas.Replica, loop.LoopBody]] = []
        self._on_tpu = collectives.is_tpu(self._strategy)
        self._has_run = self._compiles_whole = False
        self.plan: Plan = "xla" if self._on_tpu else spec.plan or "xla"
        program = self._trace(self.plan)
        self._programs: dict[Plan, Program] = {self.plan: program}
        if self.plan == "xla" and not self._on_tpu:
            if not plans.uses_xla(program.function.graph):
                self.plan, self._programs = "graph", {"graph": program}
            elif self._compiles_whole and spec.plan is None:
                self.plan = plans.choose(program.function.graph)
        replica, body = self._bodies[0]
        self.variables = list(map(replica.origin, body.variables))
        self._backed_up = list(map(replica.origin, body.backed_up))

    def _trace(self, plan: Plan) -> Program:
        function = tf.function(functools.partial(self._on_all_replicas, plan), autograph=False)
        traced = function.get_concrete_function(*loop.argument_specs(self._spec))
        return Program(traced, shared=False)

    def _on_all_replicas(self, plan: Plan, data: Batch, rows: Tensor, bounds: Tensor) -> Any:
        """Returns the first replica's results, and a checksum of the data that the steps took."""
        if rows is not None:
            count = self._most_steps if plan == "xla" else bounds[1] - bounds[0]
            steps = tf.range(count, dtype=tf.int64) + bounds[0]
            rows = batches.take_rows(rows, tf.minimum(steps, rows.shape[0] - 1))
            data, bounds = batches.take_rows(data, tf.reshape(rows, [-1])), bounds - bounds[0]
        leaves, checksum = batches.leaves(data), 0
        if workers.workers(self._strategy) > 1:
            numeric = [bounds, *filter(batches.is_numeric, leaves)]
            checksum = hashes.fingerprint(list(map(tensors.words_of, numeric)))
        # A TPU takes and gives only tensors, and by default it makes their shapes dynamic.
        options = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)

        def on_replica(leaves: list[Tensor], bounds: Tensor) -> Any:
            each = iter(leaves)
            return self._on_replica(plan, batches.map_tensors(lambda _: next(each), data), bounds)

        results = self._strategy.run(on_replica, (leaves, bounds), options=options)
        return self._strategy.experimental_local_results(results)[0], checksum

    def _on_replica(self, plan: Plan, data: Batch, bounds: Tensor) -> Any:
        spec = self._spec
        replica = replicas.Replica(spec.variables, spec.optimizer)
        with replica.as_single_device():
            only_update = plan == "xla" and replica.group is not None and not self._on_tpu
            with tensors.tracing_with(may_compile_update=only_update):
                step = loop.trace_step(spec)
            all_reduces = "CollectiveReduceV2" in plans.operations(step.graph)
            self._compiles_whole = not (self._on_tpu or all_reduces)
            body = loop.LoopBody(spec, step, replica.origin)
            # A graph holds its variables only weakly.
            self._bodies.append((replica, body))

            def run(data: Batch, bounds: Tensor) -> Any:
                if spec.rows_shape is None:
                    return body(data, None, bounds)
                rows = tf.range(self._most_steps * spec.rows_shape[1])
                return body(data, tf.reshape(rows, (self._most_steps, -1)), bounds)

            return replica.call(run, data, bounds, xla=plan == "xla" and self._compiles_whole)

    def run(
        self, data: Batch, rows: Tensor, start: int, stop: int, plan: Plan | None = None
    ) -> LoopResult:
        if plan is None and self.plan == "xla" and self._compiles_whole and not self._has_run:
            # A trial of no steps, since XLA may take one replica's program and refuse another's.
            self._has_run = True
            try:
                self.run(data, rows, start, start, "xla")
            except loop.REFUSED_BY_XLA:
                self.plan = "graph"
        plan = plan or self.plan
        if plan not in self._programs:
            self._programs[plan] = self._trace(plan)
        with workers.translate_worker_errors(self._strategy):
            outputs, checksum = self._programs[plan](data, rows, loop.bounds_of(start, stop))
        if not workers.all_agree(self._strategy, int(checksum)):
            raise ValueError(
                "The workers' batches are not the same. Give every worker all the data, in one "
                "order: seed any `shuffle`, and do not shard. Each takes its own part of a batch."
            )
        return loop.result_of(outputs)

    def compilation(self, data: Batch, rows: Tensor) -> None:
        """Nothing here can be left to another thread."""

    def restore(self, backup: list[Tensor]) -> None:
        for variable, value in zip(self._backed_up, backup, strict=True):
            replicas.write(variable, value)
