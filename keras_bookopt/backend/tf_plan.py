"""Chooses between XLA and a plain graph from a step's operations and the device.

The two differ in their last bits, so the choice never depends on a stopwatch.
"""

from typing import Any

import tensorflow as tf

from .types import Plan

# Inside a loop on CPU, XLA runs these up to 26 times slower than TensorFlow's own kernels.
_SLOW_ON_CPU = ("Conv2D", "Conv3D", "DepthwiseConv2d", "MaxPool", "AvgPool")

# XLA takes seconds to compile a large factorisation, and then runs it slower. They get this name.
LARGE_FACTOR = "large_factor"

# XLA compiles these, but drops the checks and printing, and ignores the generators' seeds.
STATEFUL_RANDOM = ("Random", "TruncatedNormal", "Multinomial")
_CHANGED_BY_XLA = ("Assert", "CheckNumerics", "Print", *STATEFUL_RANDOM)


def _nodes(graph: tf.Graph) -> list[Any]:
    definition = graph.as_graph_def()
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


def operations(graph: tf.Graph) -> set[str]:
    return {node.op for node in _nodes(graph)}


def uses_xla(graph: tf.Graph) -> bool:
    mark = "_XlaMustCompile"
    return any(mark in node.attr and node.attr[mark].b for node in _nodes(graph))


def variables_of(function: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    """In the order of first use. `function.variables` has another order in each process."""
    places = {id(handle): i for i, handle in enumerate(function.captured_inputs)}
    return sorted(function.variables, key=lambda variable: places.get(id(variable.handle), -1))


def on_cpu() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def choose(graph: tf.Graph) -> Plan:
    cpu = on_cpu()
    avoided = _CHANGED_BY_XLA + (_SLOW_ON_CPU if cpu else ())
    for node in _nodes(graph):
        if node.op.startswith(avoided) or (
            cpu and (node.op == "Conv" or LARGE_FACTOR in node.name)
        ):
            return "graph"
    return "xla"
