"""Lets each replica of a strategy run an ordinary one-device program, with all-reduces in it.

`tf.distribute` all-reduces by pausing every replica's trace, which it can't do inside a loop, a
branch or a nested function. Here a replica sees plain variables and no strategy, and an all-reduce
is one collective operation that may stand anywhere.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ....compat import tf_distribute, tf_runtime
from ....compat.models import all_variables
from ....compat.optimizers import with_strategy
from ...types import Batch, Step, Strategy, Tensor
from .. import batches, tensors
from .collectives import Collectives, is_tpu


def _local_copies(strategy: Strategy, variable: tf.Variable) -> Sequence[tf.Variable]:
    return strategy.experimental_local_results(variable)


def _is_summed(variable: tf.Variable) -> bool:
    """Whether it is read as the sum of its copies, as a metric is. Ours are 0 but the first."""
    on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    return on_read and variable.aggregation == tf.VariableAggregation.SUM


def _strategy_of(variable: tf.Variable) -> Strategy:
    return getattr(variable, "distribute_strategy", None) or tf.distribute.get_strategy()


def read(handle: tf.Variable) -> np.ndarray:
    return np.asarray(_local_copies(_strategy_of(handle), handle)[0].numpy())


def write(handle: tf.Variable, value: Any) -> None:
    value = tf.cast(value, handle.dtype)
    for position, copy in enumerate(_local_copies(_strategy_of(handle), handle)):
        copy.assign(tf.zeros_like(value) if position and _is_summed(handle) else value)


class _OwnCopies(keras.StatelessScope):
    """Sends each read and assignment of a distributed variable to one replica's copy.

    Attributes:
        pairs: Each distributed variable that has been used, with that copy, by the copy's id.
    """

    def __init__(self, own_copy: Callable[[tf.Variable], tf.Variable]) -> None:
        super().__init__(collect_losses=True)
        self._own_copy = own_copy
        self._copies: dict[int, tf.Variable] = {}
        self.pairs: dict[int, tuple[tf.Variable, tf.Variable]] = {}

    def get_current_value(self, variable: keras.Variable) -> tf.Variable:
        if id(variable) not in self._copies:
            with keras.StatelessScope():
                shared = own = variable.value
            if isinstance(shared, tf.distribute.DistributedValues):
                own = self._own_copy(shared)
                self.pairs[id(own)] = shared, own
            self._copies[id(variable)] = own
        return self._copies[id(variable)]

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        own = self.get_current_value(update[0])
        own.assign(tf.cast(update[1], own.dtype))


class Replica:
    """The calling replica of `strategy.run`.

    Args:
        variables: Those that the step is known to use, which must all be distributed.
    """

    def __init__(self, variables: Sequence[keras.Variable], optimizer: keras.Optimizer) -> None:
        context = tf.distribute.get_replica_context()
        self._strategy = strategy = context.strategy
        self._optimizer, self._id = optimizer, context.replica_id_in_sync_group
        self._devices = strategy.extended.worker_devices
        static_id = tf.get_static_value(self._id)
        self._position = 0 if static_id is None else int(static_id) % len(self._devices)
        self._scope = _OwnCopies(self._own_copy)
        for variable in variables:
            if len(_local_copies(strategy, variable.value)) < len(self._devices):
                raise ValueError(
                    f"'{variable.path}' was made outside the strategy. Build and compile the "
                    "model, with its optimizer and metrics, inside `strategy.scope()`."
                )
            self._scope.get_current_value(variable)
        self.group: Collectives | None = None
        if strategy.num_replicas_in_sync > 1:
            self.group = Collectives(strategy, self._id, is_first=not self._position)

    def _own_copy(self, variable: tf.Variable) -> tf.Variable:
        if is_tpu(self._strategy):
            return tf_distribute.replica_view(variable)
        return _local_copies(self._strategy, variable)[self._position]

    def origin(self, variable: tf.Variable) -> tf.Variable:
        """Returns the distributed variable that one of this replica's is a copy of."""
        if id(variable) in self._scope.pairs:
            return self._scope.pairs[id(variable)][0]
        return self._strategy.extended.value_container(variable)

    @contextlib.contextmanager
    def as_single_device(self) -> Iterator[None]:
        """Inside, Keras's variables are this replica's copies, and there is no strategy."""
        # These passes reorder arithmetic differently on each replica, whose weights would drift.
        rewrites = ("constant_folding", "arithmetic_optimization") if self.group else ()
        with (
            tf_distribute.without_strategy(),
            self._scope,
            with_strategy(self._optimizer, tf.distribute.get_strategy()),
            tf_runtime.without_rewrites(*rewrites),
            tensors.tracing_with(group=self.group),
        ):
            yield

    def call(self, function: Callable[..., Any], *arguments: Any, xla: bool = False) -> Any:
        """Calls a function on this replica's device. Use it inside `as_single_device`."""

        def body(*arguments: Any) -> Any:
            result = function(*arguments)
            # Every replica has computed the whole of each metric, so only one may keep it.
            is_first = tf.equal(self._id % len(self._devices), 0)
            for shared, own in self._scope.pairs.values():
                if _is_summed(shared):
                    own.assign(tf.where(is_first, own, tf.zeros_like(own)))
            return result

        if is_tpu(self._strategy):
            return body(*arguments)

        def placed(*arguments: Any) -> Any:
            # Otherwise operations would follow their inputs to the first device.
            with tf.device(self._devices[self._position]):
                return body(*batches.map_tensors(tf.identity, arguments))

        # Collectives find each other by the names of the loops around them, which inlining changes.
        attributes = {"_noinline": True}
        return tf.function(
            placed, autograph=False, jit_compile=xla, experimental_attributes=attributes
        )(*arguments)


def run_in_keras_fit(model: keras.Model, step: Step, batch: Batch, rows: int | None) -> Any:
    """Runs a step that needs the whole batch, from the part that `Model.fit` gave this replica."""
    if not tf.distribute.has_strategy():
        return step(batch)
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync > 1:
        batch = batches.map_tensors(
            lambda t: tf.ensure_shape(context.all_gather(t, axis=0), [rows, *t.shape[1:]]), batch
        )
    replica = Replica(all_variables(model), model.optimizer)
    with replica.as_single_device():
        return replica.call(step, batch)
