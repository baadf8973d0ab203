"""The settings that decide speed and nothing else."""

import os

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_bookopt.backend import tf_data, tf_tanh
from keras_bookopt.backend.xla_flags import NO_UNROLLING, stop_unrolling
from keras_bookopt.training.pace import Pace
from keras_bookopt.training.sources import open_source


@pytest.mark.parametrize(
    ("given_flags", "expected"),
    [
        ("", NO_UNROLLING),
        ("--xla_dump_to=x", f"--xla_dump_to=x {NO_UNROLLING}"),
        ("--xla_backend_extra_options=", "--xla_backend_extra_options="),
        ("flags.txt", "flags.txt"),
    ],
)
def test_the_users_xla_flags_are_kept(monkeypatch, given_flags, expected):
    monkeypatch.setenv("XLA_FLAGS", given_flags)
    for _ in range(2):
        stop_unrolling()
        assert os.environ["XLA_FLAGS"] == expected


def calls_of(pace, left, per_call, per_step):
    while left:
        steps = pace.next(left)
        assert 0 < steps <= left
        pace.note(steps, per_call + steps * per_step)
        left -= steps
        yield steps


@given(left=st.integers(1, 5000), limit=st.integers(0, 100), per_step=st.floats(1e-6, 2))
def test_calls_stay_short_and_within_the_limit(left, limit, per_step):
    for steps in calls_of(Pace([np.zeros(3)], limit), left, 1e-4, per_step):
        assert steps <= (limit or left)
        assert steps == 1 or steps * per_step < 0.3


def test_backing_up_a_large_model_does_not_leave_one_step_to_a_call():
    table = np.broadcast_to(0.0, (10**7, 16))
    assert len(list(calls_of(Pace([table], 0), 10_000, 0.5, 1e-3))) < 20


def test_tanh_is_put_back_when_uses_overlap_as_in_threads():
    stock, first, second = tf.math.tanh, tf_tanh.plain(), tf_tanh.plain()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert tf.math.tanh is not stock
    assert tf.math.tanh is stock


def test_one_large_batch_does_not_swell_the_small_ones_before_it():
    sizes = [1, 2, 3, *[4] * 63, 5000, 5, 6]
    batches = ((np.full((rows, 256), rows, "float32"),) for rows in sizes)
    blocks = list(open_source(batches, None, None, batch_size=None).epoch(0))
    assert max(tf_data.size_in_bytes(block.data) for block in blocks) <= 8 << 20
    seen = [block.batch(step)[0] for block in blocks for step in range(block.stop)]
    assert [(len(x), x[-1, -1]) for x in seen] == [(rows, rows) for rows in sizes]
