"""Chooses between XLA and a plain graph from a step's operations and the device.

The two differ in their last bits, so the choice never depends on a stopwatch.
"""

from typing import Any

import tensorflow as tf

from ..types import Plan
from . import index_checks

# Inside a loop on CPU, XLA runs these up to 26 times slower than TensorFlow's own kernels.
_SLOW_ON_CPU = (
    *("Conv2D", "Conv3D", "DepthwiseConv2d", "MaxPool", "AvgPool", "ResizeBilinearGrad"),
    *("Bucketize", "LowerBound", "UpperBound"),
)

# This marks the gradient by a recurrent layer's input. XLA refuses it, or takes quadratic time.
_REFUSED = ("TensorListLength",)

LARGE_FACTOR = "large_factor"
"""Names a large factorisation, which XLA takes seconds to compile and then runs slower."""

STATEFUL_RANDOM = ("Random", "TruncatedNormal", "Multinomial")

# XLA compiles these, but drops the checks and printing, and ignores the generators' seeds.
_CHANGED_BY_XLA = ("Assert", "CheckNumerics", "Print", *STATEFUL_RANDOM)

# On CPU, XLA draws about so many random numbers in the time that a graph spends on one node.
# TensorFlow's own kernel draws them ten times as fast.
_DRAWS_PER_NODE = 64
_SEEDED_RANDOM = ("StatelessRandom", "StatelessTruncatedNormal")

# Going back through a layer that returns sequences, XLA copies them whole at each time step.
_LONG_SEQUENCE = 1 << 18


def _nodes(definition: Any) -> list[Any]:
    """Returns the nodes of a `GraphDef`, with those of the functions that it calls."""
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


def operations(graph: tf.Graph) -> set[str]:
    """Returns the types of all the operations in a graph."""
    return {node.op for node in _nodes(graph.as_graph_def())}


def must_compile(node: Any) -> bool:
    """Returns whether a node calls a function with `jit_compile=True`."""
    mark = "_XlaMustCompile"
    return mark in node.attr and node.attr[mark].b


def uses_xla(graph: tf.Graph) -> bool:
    """Returns whether the graph calls any function that XLA compiles."""
    return any(map(must_compile, _nodes(graph.as_graph_def())))


def variables_of(function: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    """Returns them in the order of first use. `function.variables` varies between processes."""
    positions = {id(handle): i for i, handle in enumerate(function.captured_inputs)}
    return sorted(function.variables, key=lambda variable: positions.get(id(variable.handle), -1))


def on_cpu() -> bool:
    """Returns whether the machine has no accelerator."""
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def _output_size(graph: tf.Graph, kinds: tuple[str, ...]) -> int:
    """Returns how many numbers the operations of some kinds give together."""
    return sum(
        tf.TensorShape(shape).num_elements() or 0
        for node in _nodes(graph.as_graph_def(add_shapes=True))
        if node.op.startswith(kinds)
        for shape in node.attr["_output_shapes"].list.shape
    )


def _slower_by_xla_on_cpu(graph: tf.Graph, nodes: list[Any]) -> bool:
    def has(*kinds: str) -> bool:
        return any(node.op.startswith(kinds) for node in nodes)

    most_draws = _DRAWS_PER_NODE * len(nodes)
    return (
        has(*_SLOW_ON_CPU)
        or any(node.op == "Conv" or LARGE_FACTOR in node.name for node in nodes)
        or (has(*_SEEDED_RANDOM) and _output_size(graph, _SEEDED_RANDOM) > most_draws)
        or (has("TensorListPopBack") and _output_size(graph, ("TensorListStack",)) > _LONG_SEQUENCE)
    )


def choose(graph: tf.Graph) -> Plan:
    """Returns the faster of the plans that run a traced step faithfully."""
    definition = graph.as_graph_def()
    nodes = _nodes(definition)
    if any(node.op.startswith(_CHANGED_BY_XLA + _REFUSED) for node in nodes):
        return "graph"
    if any(map(index_checks.ignores_bad_indices, nodes)):
        return "graph"
    if any(map(index_checks.has_untested_lookups, definition.library.function)):
        return "graph"
    return "graph" if on_cpu() and _slower_by_xla_on_cpu(graph, nodes) else "xla"
