"""The settings that decide speed and nothing else."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_bookopt.backend import batches
from keras_bookopt.training.opening import open_source
from keras_bookopt.training.step_runner import StepsPerCall


def calls_of(pace, left, per_call, per_step):
    while left:
        steps = pace.choose(left)
        assert 0 < steps <= left
        pace.record(steps, per_call + steps * per_step)
        left -= steps
        yield steps


@given(left=st.integers(1, 5000), limit=st.integers(0, 100), per_step=st.floats(1e-6, 2))
def test_calls_stay_short_and_within_the_limit(left, limit, per_step):
    for steps in calls_of(StepsPerCall([np.zeros(3)], limit), left, 1e-4, per_step):
        assert steps <= (limit or left)
        assert steps == 1 or steps * per_step < 0.3


def test_backing_up_a_large_model_does_not_leave_one_step_to_a_call():
    table = np.broadcast_to(0.0, (10**7, 16))
    assert len(list(calls_of(StepsPerCall([table], 0), 10_000, 0.5, 1e-3))) < 20


def test_one_large_batch_does_not_swell_the_small_ones_before_it():
    sizes = [1, 2, 3, *[4] * 63, 5000, 5, 6]
    stream = ((np.full((rows, 256), rows, "float32"),) for rows in sizes)
    blocks = list(open_source(stream, None, None, batch_size=None).epoch(0))
    assert max(batches.size_in_bytes(block.data) for block in blocks) <= 8 << 20
    seen = [block.batch(step)[0] for block in blocks for step in range(block.stop)]
    assert [(len(x), x[-1, -1]) for x in seen] == [(rows, rows) for rows in sizes]
