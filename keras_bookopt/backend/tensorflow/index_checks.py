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
_SCATTERS = ("ScatterNd", "TensorScatterAdd", "TensorScatterSub", "TensorScatterUpdate")
_SEGMENTS = tuple(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Min", "Max"))
_INDEPENDENT_OF_VALUES = ("Const", "Shape", "ShapeN", "Size", "Rank", "VariableShape")


def indices_are_valid(optimizer_name: str = "") -> Tensor:
    """Tests the lookups that have been added to the graph being traced, outside its loops.

    An optimizer only scatters to rows that were looked up, so its scatters need no test.
    """
    if tf.executing_eagerly():
        return tf.constant(True)
    tests = [
        _in_range(operation)
        for operation in tf.compat.v1.get_default_graph().get_operations()
        if operation.type in _LOOKUPS + _SCATTERS + _SEGMENTS
        and TRUSTED not in operation.name
        and (operation.type in _LOOKUPS or not operation.name.startswith(f"{optimizer_name}/"))
        and not ignores_bad_indices(operation.node_def)
    ]
    return tf.reduce_all(tests, name=_CHECKED) if tests else tf.constant(True)


def ignores_bad_indices(node: Any) -> bool:
    """Whether a `NodeDef` asks for zeros in place of an error, which XLA does not give."""
    return "bad_indices_policy" in node.attr and node.attr["bad_indices_policy"].s == b"IGNORE"


def _in_range(operation: tf.Operation) -> Tensor:
    kind, inputs = operation.type, operation.inputs
    indices = tf.cast(tf.stop_gradient(inputs[0 if kind == "ScatterNd" else 1]), tf.int64)
    if kind in _SEGMENTS:  # A negative id drops its row on purpose.
        return tf.reduce_all(indices < tf.cast(inputs[2], tf.int64))
    if kind == "ScatterNd":
        shape = tf.cast(inputs[2], tf.int64)
    elif inputs[0].dtype == tf.resource:
        shape = tf.raw_ops.VariableShape(input=inputs[0], out_type=tf.int64)
    else:
        shape = tf.shape(inputs[0], tf.int64)
    if kind == "GatherV2":
        limits = shape[inputs[2]]
    elif kind == "ResourceGather":
        limits = shape[operation.get_attr("batch_dims")]
    else:
        limits = shape[: tf.shape(indices)[-1]]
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
