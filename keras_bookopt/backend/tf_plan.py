"""Chooses between XLA and a plain graph from a step's operations and the device.

The two differ in their last bits, so the choice never depends on a stopwatch.
"""

import tensorflow as tf

from .types import Plan

# Inside a loop on CPU, XLA runs these up to 26 times slower than TensorFlow's own kernels.
_SLOW_ON_CPU = ("Conv2D", "Conv3D", "DepthwiseConv2d", "MaxPool", "AvgPool")

# XLA compiles these, but drops the checks and printing, and ignores the generators' seeds.
_CHANGED_BY_XLA = ("CheckNumerics", "Print", "Random", "TruncatedNormal", "Multinomial")


def choose(graph: tf.Graph) -> Plan:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    on_cpu = all(device.device_type == "CPU" for device in tf.config.list_logical_devices())
    avoided = _CHANGED_BY_XLA + (_SLOW_ON_CPU if on_cpu else ())
    if any(node.op.startswith(avoided) or node.op == "Conv" for node in nodes):
        return "graph"
    return "xla"
