"""What the worker processes of a `MultiWorkerMirroredStrategy` exchange outside a step."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from ....compat.tf_distribute import collective_timeout
from ....support.errors import WorkerError
from ...types import Strategy, Tensor

SHORTEST_TIMEOUT = 600
"""Seconds that an all-reduce waits for a worker, which may still be compiling or reading data."""

FIRST_KEY = 1 << 24
"""Where our numbering of collective operations starts. TensorFlow's own starts at 1."""

_WORKER_GROUP = 1 << 23
_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)

_unused_keys = itertools.count(FIRST_KEY + 1)


def workers(strategy: Strategy) -> int:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def is_chief(strategy: Strategy) -> bool:
    return workers(strategy) == 1 or strategy.extended.should_checkpoint


@contextlib.contextmanager
def translate_worker_errors(strategy: Strategy) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        lost = isinstance(error, _CONNECTION_ERRORS) or "abort" in error.message
        if workers(strategy) == 1 or not lost:
            raise
        raise WorkerError(
            "Another worker has stopped or can't be reached. Start all the workers again to resume "
            "from the last checkpoint."
        ) from error


def collective_sum(strategy: Strategy, value: Tensor, size: int, group: int, key: int) -> Tensor:
    """Sums a value over the `size` members of a group, who must all give the same key."""
    timeout = max(collective_timeout(strategy), SHORTEST_TIMEOUT) if workers(strategy) > 1 else 0
    return tf.raw_ops.CollectiveReduceV2(
        input=value,
        group_size=size,
        group_key=group,
        instance_key=key,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
        timeout_seconds=timeout,
    )


def _sum_over_workers(strategy: Strategy, words: np.ndarray) -> np.ndarray:
    # A key stands for one shape, and single numbers come often enough to keep theirs.
    key = next(_unused_keys) if words.size > 1 else FIRST_KEY
    with tf.device("CPU:0"), translate_worker_errors(strategy):
        value = tf.constant(words, tf.int64)
        return collective_sum(strategy, value, workers(strategy), _WORKER_GROUP, key).numpy()


def all_agree(strategy: Strategy, number: int) -> bool:
    """Returns whether every worker gave the same number. All of them must call it together."""
    count = workers(strategy)
    return count == 1 or _sum_over_workers(strategy, np.array([number]))[0] == count * number


def from_chief(strategy: Strategy, content: bytes) -> bytes:
    if workers(strategy) == 1:
        return content
    content = content if is_chief(strategy) else b""
    (length,) = _sum_over_workers(strategy, np.array([len(content)]))
    padded = np.frombuffer(content.ljust(length // 8 * 8 + 8, b"\0"), np.int64)
    return _sum_over_workers(strategy, padded).tobytes()[:length]
