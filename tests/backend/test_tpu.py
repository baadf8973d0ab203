"""What can be checked of a TPU without one. No test makes a real cluster resolver."""

import re
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FIRST_ORDER, SECOND_ORDER, network, regression

import keras_bookopt as bookopt
from keras_bookopt.backend.tensorflow import batches, loop, plans, tensors
from keras_bookopt.backend.tensorflow.distribute import collectives, strategies
from keras_bookopt.backend.types import LoopSpec
from keras_bookopt.compat.models import all_variables, build_for_training
from keras_bookopt.training import model_steps


@pytest.fixture
def runtime(monkeypatch):
    calls = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", calls.resolver)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", calls.strategy)
    monkeypatch.setattr(strategies, "has_tpu_runtime", lambda: True)
    yield calls
    strategies.tpu.cache_clear()


def test_the_set_up_sequence(runtime):
    assert strategies.tpu("local") is runtime.strategy.return_value
    resolver = runtime.resolver.return_value
    then = [mock.call.connect, mock.call.initialize, mock.call.strategy]
    assert runtime.mock_calls == [mock.call.resolver(tpu="local"), *(c(resolver) for c in then)]


def test_a_missing_tpu_is_named(runtime, monkeypatch, tmp_path):
    runtime.initialize.side_effect = tf.errors.NotFoundError(None, None, "No TPU devices")
    with pytest.raises(bookopt.InputError, match="no TPU 'local' was found"):
        bookopt.train("digits_tpu", tmp_path)
    monkeypatch.setattr(strategies, "has_tpu_runtime", lambda: False)
    with pytest.raises(bookopt.InputError, match=r"\[tpu\]"):
        bookopt.train("digits_tpu", tmp_path)
    with pytest.raises(bookopt.InputError, match="float32 or mixed_bfloat16"):
        bookopt.check("digits_tpu", ["dtype=float64"])


def repetition(optimizer):
    layers = bookopt.layers.BatchNorm(), bookopt.layers.Dropout(keep_prob=0.8)
    model, data = network(optimizer, *layers), batches.to_device(regression(14))
    build_for_training(model, data)
    step = model_steps.train_step_of(model, lambda: data)
    state = all_variables(model), True, model.metrics_variables
    return data, LoopSpec(step, batches.spec_of(data), (2, 7), "xla", *state)


@pytest.mark.parametrize("optimizer", FIRST_ORDER + SECOND_ORDER)
def test_each_step_lowers_to_plain_static_hlo(optimizer, monkeypatch):
    monkeypatch.setattr(plans, "on_cpu", lambda: False)
    first_order = optimizer in FIRST_ORDER
    keras.config.set_dtype_policy("mixed_bfloat16" if first_order else "float32")
    data, job = repetition(optimizer(global_clipnorm=1.0) if first_order else optimizer())
    rows, bounds = tf.constant(np.arange(14).reshape(2, 7)), tf.constant([0, 2], tf.int64)
    hlo = (
        loop.DeviceLoop(job).function("xla").experimental_get_compiler_ir(data, rows, bounds)("hlo")
    )
    assert "while(" in hlo
    assert ("bf16[" in hlo) == first_order
    assert not re.findall(r"f64\[|\[<=|dimension-size|custom-call|infeed|outfeed| send\(", hlo)


@pytest.mark.internals
def test_a_padded_batch_has_static_shapes_and_the_tpus_sums(monkeypatch):
    _, job = repetition(bookopt.optimizers.Adam())
    strategy = mock.Mock(num_replicas_in_sync=4)
    strategy.extended.worker_devices = [f"/device:TPU:{i}" for i in range(4)]
    monkeypatch.setattr(collectives, "is_tpu", lambda _: True)
    with tensors.tracing_with(group=collectives.Collectives(strategy, tf.constant(3), True)):
        graph = loop.trace_step(job).graph
    sums = [op.outputs[0] for op in graph.get_operations() if op.type == "CrossReplicaSum"]
    assert sums
    assert all(total.dtype == tf.float32 for total in sums)
    floats = (t for op in graph.get_operations() for t in op.outputs if t.dtype == tf.float32)
    assert all(
        t.shape.is_fully_defined() for t in floats if t.op.type in ("MatMul", "CrossReplicaSum")
    )
    assert "CollectiveReduceV2" not in plans.operations(graph)
