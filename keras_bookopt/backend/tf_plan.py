"""Chooses between XLA and a plain graph from a step's operations and the device.

The two differ in their last bits, so the choice never depends on a stopwatch.
"""

from typing import Any

import tensorflow as tf

from .types import Plan

# Inside a loop on CPU, XLA runs these up to 26 times slower than TensorFlow's own kernels.
_SLOW_ON_CPU = (
    *("Conv2D", "Conv3D", "DepthwiseConv2d", "MaxPool", "AvgPool", "ResizeBilinearGrad"),
    *("Bucketize", "LowerBound", "UpperBound"),
)

# The gradient by a recurrent layer's input. XLA refuses it, or takes time quadratic in the length.
_REFUSED = ("TensorListLength",)

# XLA takes seconds to compile a large factorisation, and then runs it slower. They get this name.
LARGE_FACTOR = "large_factor"

# XLA compiles these, but drops the checks and printing, and ignores the generators' seeds.
STATEFUL_RANDOM = ("Random", "TruncatedNormal", "Multinomial")
_CHANGED_BY_XLA = ("Assert", "CheckNumerics", "Print", *STATEFUL_RANDOM)


# On CPU, XLA draws about so many random numbers in the time that a graph spends on one node.
# TensorFlow's own kernel draws them ten times as fast.
_DRAWS_PER_NODE = 64
_SEEDED = ("StatelessRandom", "StatelessTruncatedNormal")

# Going back through a layer that returns sequences, XLA copies them whole at each time step.
_LONG_SEQUENCE = 1 << 18


def _nodes(graph: tf.Graph, with_shapes: bool = False) -> list[Any]:
    definition = graph.as_graph_def(add_shapes=with_shapes)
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


def _output_size(graph: tf.Graph, kinds: tuple[str, ...]) -> int:
    """How many numbers the operations of some kinds give together."""
    return sum(
        tf.TensorShape(shape).num_elements() or 0
        for node in _nodes(graph, with_shapes=True)
        if node.op.startswith(kinds)
        for shape in node.attr["_output_shapes"].list.shape
    )


def _slower_by_xla_on_cpu(graph: tf.Graph, nodes: list[Any]) -> bool:
    def has(*kinds: str) -> bool:
        return any(node.op.startswith(kinds) for node in nodes)

    return (
        has(*_SLOW_ON_CPU)
        or any(node.op == "Conv" or LARGE_FACTOR in node.name for node in nodes)
        or (has(*_SEEDED) and _output_size(graph, _SEEDED) > _DRAWS_PER_NODE * len(nodes))
        or (has("TensorListPopBack") and _output_size(graph, ("TensorListStack",)) > _LONG_SEQUENCE)
    )


def choose(graph: tf.Graph) -> Plan:
    nodes = _nodes(graph)
    if any(node.op.startswith(_CHANGED_BY_XLA + _REFUSED) for node in nodes):
        return "graph"
    return "graph" if on_cpu() and _slower_by_xla_on_cpu(graph, nodes) else "xla"
