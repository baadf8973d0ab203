"""Lets each replica of a strategy run an ordinary one-device program, with sums in between.

`tf.distribute` sums by pausing every replica's trace, which it can't do inside a loop, a branch
or a nested function. Here a replica sees plain variables and no strategy, and a sum is one
collective operation that may stand anywhere.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .. import keras_internals
from . import tf_data, tf_ops
from .tf_team import Team, is_tpu


@contextlib.contextmanager
def _rounding_alike() -> Iterator[None]:
    """For calls traced inside. These rewrites reorder arithmetic, differently on each replica."""
    rewrites = ("constant_folding", "arithmetic_optimization")
    earlier = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options(dict.fromkeys(rewrites, False))
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({n: earlier.get(n, True) for n in rewrites})


def copies(strategy: Any, variable: tf.Variable) -> Sequence[tf.Variable]:
    """Those on this worker's devices."""
    return strategy.experimental_local_results(variable)


def is_distributed(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def _is_summed(variable: tf.Variable) -> bool:
    """As a metric's is. The first copy of such a variable holds all of it, and the others 0."""
    on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    return on_read and variable.aggregation == tf.VariableAggregation.SUM


def _strategy_of(variable: tf.Variable) -> Any:
    return getattr(variable, "distribute_strategy", None) or tf.distribute.get_strategy()


def read(variable: tf.Variable) -> np.ndarray:
    """Without any exchange between workers."""
    return np.asarray(copies(_strategy_of(variable), variable)[0].numpy())


def write(variable: tf.Variable, value: Any) -> None:
    value = tf.cast(value, variable.dtype)
    for position, copy in enumerate(copies(_strategy_of(variable), variable)):
        copy.assign(tf.zeros_like(value) if position and _is_summed(variable) else value)


class Replica:
    """The calling replica of `strategy.run`."""

    def __init__(self, model: keras.Model, variables: Sequence[keras.Variable]) -> None:
        context = tf.distribute.get_replica_context()
        self._strategy = strategy = context.strategy
        self._model, self._variables = model, variables
        self._id = context.replica_id_in_sync_group
        known = tf.get_static_value(self._id)
        self._place = 0 if known is None else int(known) % len(strategy.extended.worker_devices)
        self._shared = [variable.value for variable in variables]
        for variable, shared in zip(variables, self._shared, strict=True):
            if len(copies(strategy, shared)) < len(strategy.extended.worker_devices):
                raise ValueError(
                    f"'{variable.path}' was made outside the strategy. Build and compile the "
                    "model, with its optimizer and metrics, inside `strategy.scope()`."
                )
        self._own = list(map(self.own_copy, self._shared))
        self._origins = {id(a): b for a, b in zip(self._own, self._shared, strict=True)}
        self.team: Team | None = None

    def own_copy(self, variable: tf.Variable) -> tf.Variable:
        if is_tpu(self._strategy):
            return keras_internals.replica_view(variable)
        return copies(self._strategy, variable)[self._place]

    def origin(self, variable: tf.Variable) -> tf.Variable:
        """The distributed variable that one of this replica's is a copy of."""
        found = self._origins.get(id(variable))
        return self._strategy.extended.value_container(variable) if found is None else found

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, Keras's variables are this replica's copies, and there is no strategy."""
        if self.team is None and self._strategy.num_replicas_in_sync > 1:
            self.team = Team(self._strategy, self._id, leads=not self._place)
        with contextlib.ExitStack() as stack:
            stack.enter_context(keras_internals.without_strategy())
            stack.enter_context(keras_internals.holding(self._variables, self._own))
            stack.enter_context(
                keras_internals.under_strategy(self._model.optimizer, tf.distribute.get_strategy())
            )
            if self.team:
                stack.enter_context(_rounding_alike())
            stack.callback(tf_ops.current_team.reset, tf_ops.current_team.set(self.team))
            yield

    def call(self, function: Callable[..., Any], *arguments: Any, xla: bool = False) -> Any:
        """Call this inside `alone`."""

        def body(*arguments: Any) -> Any:
            result = function(*arguments)
            first = tf.equal(self._id % len(self._strategy.extended.worker_devices), 0)
            for own, shared in zip(self._own, self._shared, strict=True):
                if _is_summed(shared):
                    own.assign(tf.where(first, own, tf.zeros_like(own)))
            return result

        if is_tpu(self._strategy):
            return body(*arguments)

        def placed(*arguments: Any) -> Any:
            """Otherwise operations would follow their inputs to the first device."""
            with tf.device(self._strategy.extended.worker_devices[self._place]):
                return body(*tf_data.map_tensors(tf.identity, arguments))

        # Sums find each other by the names of the loops around them, which inlining would change.
        attributes = {"_noinline": True}
        return tf.function(
            placed, autograph=False, jit_compile=xla, experimental_attributes=attributes
        )(*arguments)


def in_stock_fit(
    model: keras.Model, step: Callable[[Any], Any], batch: Any, rows: int | None
) -> Any:
    """Runs a step that needs the whole batch, from the part that `model.fit` gave this replica."""
    if not tf.distribute.has_strategy():
        return step(batch)
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync > 1:
        batch = tf_data.map_tensors(
            lambda t: tf.ensure_shape(context.all_gather(t, axis=0), [rows, *t.shape[1:]]), batch
        )
    replica = Replica(model, keras_internals.state_of(model))
    with replica.alone():
        return replica.call(step, batch)
