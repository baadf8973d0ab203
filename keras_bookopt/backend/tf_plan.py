"""Chooses between XLA and a plain graph from a step's operations and the device.

The two differ in their last bits, so the choice never depends on a stopwatch.
"""

import tensorflow as tf

from .types import Plan

# Inside a loop on CPU, XLA runs these up to 26 times slower than TensorFlow's own kernels.
_SLOW_ON_CPU = ("Conv2D", "Conv3D", "DepthwiseConv2d", "MaxPool", "AvgPool")

# XLA compiles these, but drops the checks and printing, and ignores the generators' seeds.
STATEFUL_RANDOM = ("Random", "TruncatedNormal", "Multinomial")
_CHANGED_BY_XLA = ("Assert", "CheckNumerics", "Print", *STATEFUL_RANDOM)


def operations(graph: tf.Graph) -> set[str]:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    return {node.op for node in nodes}


def variables_of(function: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    """In the order of first use. `function.variables` has another order in each process."""
    places = {id(handle): i for i, handle in enumerate(function.captured_inputs)}
    return sorted(function.variables, key=lambda variable: places.get(id(variable.handle), -1))


def choose(graph: tf.Graph) -> Plan:
    on_cpu = all(device.device_type == "CPU" for device in tf.config.list_logical_devices())
    avoided = _CHANGED_BY_XLA + (_SLOW_ON_CPU if on_cpu else ())
    if any(op.startswith(avoided) or op == "Conv" for op in operations(graph)):
        return "graph"
    return "xla"
