"""Notices an index that is out of range, such as an id beyond an embedding's table.

TensorFlow's own kernels raise an error for one, but XLA quietly reads the nearest row. So a traced
step is given a test of every lookup in it, and a step that fails the test is replayed as a graph.
"""

from typing import Any

import tensorflow as tf

from ..types import Tensor

TRUSTED = "trusted_rows"
"""Names a lookup whose indices the library computes itself."""

_CHECKED = "indices_are_valid"
_LOOKUPS = ("GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd")
_INDEPENDENT_OF_VALUES = ("Const", "Shape", "ShapeN", "Size", "Rank", "VariableShape")


def indices_are_valid() -> Tensor:
    """Tests the lookups that have been added to the graph being traced, outside its loops."""
    if tf.executing_eagerly():
        return tf.constant(True)
    lookups = tf.compat.v1.get_default_graph().get_operations()
    tests = [_in_range(op) for op in lookups if op.type in _LOOKUPS and TRUSTED not in op.name]
    return tf.reduce_all(tests, name=_CHECKED) if tests else tf.constant(True)


def _in_range(lookup: tf.Operation) -> Tensor:
    table, indices = lookup.inputs[:2]
    if table.dtype == tf.resource:
        shape = tf.raw_ops.VariableShape(input=table, out_type=tf.int64)
    else:
        shape = tf.shape(table, tf.int64)
    if lookup.type.endswith("Nd"):
        limits = shape[: tf.shape(indices)[-1]]
    else:
        is_variable = lookup.type == "ResourceGather"
        limits = shape[lookup.get_attr("batch_dims") if is_variable else lookup.inputs[2]]
    indices = tf.cast(tf.stop_gradient(indices), tf.int64)
    return tf.reduce_all((indices >= 0) & (indices < limits))


def has_untested_lookups(function: Any) -> bool:
    """Whether the `FunctionDef` of a loop, branch or call looks up indices that come from data."""
    nodes = {node.name: node for node in function.node_def}
    if any(_CHECKED in name for name in nodes):
        return False
    pending = [n.input[1] for n in nodes.values() if n.op in _LOOKUPS and TRUSTED not in n.name]
    seen = set(pending)
    while pending:
        node = nodes.get(pending.pop().partition(":")[0])
        # What is no node is an argument of the function.
        if node is None:
            return True
        if node.op not in _INDEPENDENT_OF_VALUES:
            new = {name for name in node.input if not name.startswith("^")} - seen
            seen |= new
            pending += new
    return False
