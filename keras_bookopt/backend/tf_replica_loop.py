"""The compiled loop under a `tf.distribute` strategy. Every replica runs all of it."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .. import hashing, keras_internals
from . import tf_data as data
from . import tf_loop, tf_ops, tf_plan, tf_replicas, tf_team
from .types import Outcome, Plan, Repetition, Tensor

# A call hands the replicas the rows of at most so many steps and bytes.
_MOST_STEPS = 128
_MOST_BYTES = 16 << 20


class ReplicaLoop:
    """As `tf_loop.Loop`. Of a step with sums XLA compiles only the update, except on a TPU."""

    def __init__(self, model: keras.Model, strategy: Any, job: Repetition) -> None:
        if job.plan == "eager":
            raise ValueError("Under a strategy, `run_eagerly` needs `model.fit`.")
        self._model, self._job, self._strategy = model, job, strategy
        # Not chosen by a stopwatch, on which workers would disagree.
        self.steps_per_call = min(job.record or _MOST_STEPS, _MOST_STEPS)
        if job.rows_shape is not None:
            fitting = _MOST_BYTES // max(data.size_in_bytes(tf_loop.batch_spec_of(job)), 1)
            self.steps_per_call = max(1, min(job.rows_shape[0], fitting, _MOST_STEPS))
        self._programs: list[tuple[tf_replicas.Replica, tf_loop.Program]] = []
        self._on_tpu = tf_team.is_tpu(self._strategy)
        self.plan: Plan = "xla" if self._on_tpu else job.plan or "xla"
        self._functions: dict[Plan, Any] = {}
        self._probed = False
        while not self._functions:
            self._programs.clear()
            with keras_internals.noting_variables() as used:
                function = self._traced(self.plan)
            # Each replica must get its own copy of those that only tracing has found, too.
            known = set(map(id, self._job.variables))
            found = [v for v in used if id(v) not in known and tf_replicas.is_distributed(v.value)]
            self._job = self._job._replace(variables=[*self._job.variables, *found])
            self._functions = {} if found else {self.plan: function}
        if self.plan == "xla" and not self._on_tpu:
            graph = self._functions["xla"].graph
            if not tf_plan.uses_xla(graph):
                self.plan, self._functions = "graph", {"graph": self._functions["xla"]}
            elif self._whole and job.plan is None:
                self.plan = tf_plan.choose(graph)
        replica, program = self._programs[0]
        self.variables = list(map(replica.origin, program.variables))
        self._guarded = list(map(replica.origin, program.guarded))

    def _traced(self, plan: Plan) -> Any:
        function = tf.function(functools.partial(self._run, plan), autograph=False)
        return function.get_concrete_function(*tf_loop.specs_of(self._job))

    def _run(self, plan: Plan, arrays: Any, rows: Tensor, bounds: Tensor) -> Any:
        if rows is not None:
            count = self.steps_per_call if plan == "xla" else bounds[1] - bounds[0]
            steps = tf.range(count, dtype=tf.int64) + bounds[0]
            rows = tf.gather(rows, tf.minimum(steps, rows.shape[0] - 1))
            arrays, bounds = data.take_rows(arrays, tf.reshape(rows, [-1])), bounds - bounds[0]
        checksum = 0
        if tf_team.workers(self._strategy) > 1:
            checksum = hashing.fingerprint([bounds, *filter(data.is_numeric, data.leaves(arrays))])
        # A TPU takes and gives only tensors, and by default it makes their shapes dynamic.
        given = data.leaves(arrays)
        options = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)

        def on_replica(leaves: list[Tensor], bounds: Tensor) -> Any:
            each = iter(leaves)
            return self._on_replica(plan, data.map_tensors(lambda _: next(each), arrays), bounds)

        results = self._strategy.run(on_replica, (given, bounds), options=options)
        return self._strategy.experimental_local_results(results)[0], checksum

    def _on_replica(self, plan: Plan, arrays: Any, bounds: Tensor) -> Any:
        job, replica = self._job, tf_replicas.Replica(self._model, self._job.variables)
        with replica.alone():
            pieces = plan == "xla" and replica.team is not None and not self._on_tpu
            step = tf_loop.traced(job, tf_ops.between_sums, pieces)
            self._whole = not (
                self._on_tpu or "CollectiveReduceV2" in tf_plan.operations(step.graph)
            )
            program = tf_loop.Program(job, step, lambda v: tf_replicas.read(replica.origin(v)))
            # A graph holds its variables weakly.
            self._programs.append((replica, program))

            def run(arrays: Any, bounds: Tensor) -> Any:
                if job.rows_shape is None:
                    return program(arrays, None, bounds)
                rows = tf.range(self.steps_per_call * job.rows_shape[1])
                return program(arrays, tf.reshape(rows, (self.steps_per_call, -1)), bounds)

            return replica.call(run, arrays, bounds, xla=plan == "xla" and self._whole)

    def __call__(self, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        if self.plan == "xla" and self._whole and not self._probed:
            # With no steps, since XLA may take one replica's program and refuse another's.
            self._probed = True
            try:
                self.run_as("xla", arrays, rows, start, start)
            except tf_loop.REFUSED_BY_XLA:
                self.plan = "graph"
        return self.run_as(self.plan, arrays, rows, start, stop)

    def compilation(self, arrays: Any, rows: Tensor) -> None:
        """Nothing here can be left to another thread."""

    def run_as(self, plan: Plan, arrays: Any, rows: Tensor, start: int, stop: int) -> Outcome:
        if plan not in self._functions:
            self._functions[plan] = self._traced(plan)
        bounds = tf.constant(np.array([start, stop], np.int64))
        with tf_team.noticing_losses(self._strategy):
            (steps, logs, finite, backup), checksum = self._functions[plan](arrays, rows, bounds)
        if not tf_team.all_have(self._strategy, int(checksum)):
            raise ValueError(
                "The workers' batches are not the same. Give every worker all the data, in one "
                "order: seed any `shuffle`, and do not shard. Each takes its own part of a batch."
            )
        return Outcome(int(steps.numpy()), logs, bool(finite.numpy()), backup)

    def restore(self, backup: list[Tensor]) -> None:
        for variable, value in zip(self._guarded, backup, strict=True):
            tf_replicas.write(variable, value)
