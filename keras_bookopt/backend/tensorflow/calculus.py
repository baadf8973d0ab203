"""`protocol.Calculus` on TensorFlow."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..types import Tensor, TracedFunction
from . import batches, index_checks, plans, tanh, tensors

# Matrices with more rows than this are filled and factorised in a graph on CPU, not by XLA.
_LARGE = 128


def pull_back(
    function: Callable[..., tuple[Tensor, Any]], inputs: list[Tensor], cotangent: Tensor = None
) -> tuple[Tensor, Any, list[Tensor | None]]:
    # Forward-mode products are taken with two tapes too: `ForwardAccumulator` fails on LSTM.
    with tanh.exact_derivatives():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            value, extra = function(inputs)
        gradients = tape.gradient(value, inputs, cotangent)
    return value, extra, [None if g is None else tensors.to_dense(g) for g in gradients]


def variable_gradients(
    function: Callable[[], tuple[Tensor, Any]],
    variables: list[Any],
    scaled: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Any, list[Tensor | None]]:
    with tf.GradientTape() as tape:
        tape.watch([variable.value for variable in variables])
        value, extra = function()
        target = scaled(value)
    return value, extra, tape.gradient(target, variables)


def jacobian(function: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]) -> list[Tensor]:
    zero = tf.UnconnectedGradients.ZERO
    with tanh.exact_derivatives():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            value = function(inputs)
        if value.shape[0] == 1:
            return [tensors.to_dense(g)[None] for g in tape.gradient(value, inputs, None, zero)]
        return tape.jacobian(value, inputs, zero)


def nan_if_bad_index(value: Tensor) -> Tensor:
    return tf.where(index_checks.indices_are_valid(), value, tf.constant(math.nan, value.dtype))


def trace(function: Callable[..., Any], *example: Any) -> TracedFunction:
    if tf.executing_eagerly():
        return TracedFunction(function, None)
    traced = tf.function(function, autograph=False).get_concrete_function(*example)
    random = any(op.startswith(plans.STATEFUL_RANDOM) for op in plans.operations(traced.graph))
    return TracedFunction(traced, plans.variables_of(traced), random)


def bytes_per_row(function: Callable[[Any], Any], batch: Any) -> int:
    rows = 10007  # A prime, so that the tensors that grow with the rows can be told apart.
    spec = batches.map_tensors(lambda t: tf.TensorSpec([rows, *t.shape[1:]], t.dtype), batch)
    graph = tf.function(function, autograph=False).get_concrete_function(spec).graph
    outputs = (
        tensor
        for op in graph.get_operations()
        for tensor in op.outputs
        if op.type not in ("Identity", "Reshape") and tensor.shape.is_fully_defined()
    )
    sizes = (math.prod(tensor.shape) * tensor.dtype.size for tensor in outputs)
    return sum(size // rows for size in sizes if size % rows == 0)


def stacked(row: Callable[[Tensor], Tensor], count: int, width: int, dtype: str) -> Tensor:
    # A large one runs as a graph, whose scatter would copy it for each row. XLA's does not.
    in_place = min(count, width) > _LARGE and plans.on_cpu()

    def fill(i: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        if in_place:
            return i + 1, tf.raw_ops.InplaceUpdate(x=matrix, i=[i], v=row(i)[None])
        return i + 1, tf.tensor_scatter_nd_update(matrix, [[i]], row(i)[None])

    start = (tf.raw_ops.Empty if in_place else tf.zeros)(shape=[count, width], dtype=dtype)
    return tf.while_loop(lambda i, _: i < count, fill, (0, start), parallel_iterations=1)[1]


def shifted(matrix: Tensor, diagonal: Tensor) -> Tensor:
    places = tf.range(matrix.shape[0])
    values = tf.broadcast_to(diagonal, places.shape)
    return tf.tensor_scatter_nd_add(matrix, tf.stack([places, places], axis=1), values)


def _factor_name(matrix: Tensor) -> str:
    return plans.LARGE_FACTOR if matrix.shape[0] > _LARGE else "factor"


def cholesky(matrix: Tensor) -> Tensor:
    return tf.linalg.cholesky(matrix, name=_factor_name(matrix))


def cholesky_solve(factor: Tensor, vector: Tensor) -> Tensor:
    return tf.linalg.cholesky_solve(factor, vector[:, None])[:, 0]


def gram(matrix: Tensor, of_rows: bool) -> Tensor:
    return tf.matmul(matrix, matrix, transpose_a=not of_rows, transpose_b=of_rows)


def matvec(matrix: Tensor, vector: Tensor, transposed: bool = False) -> Tensor:
    return tf.linalg.matvec(matrix, vector, transpose_a=transposed)


def solve(matrix: Tensor, vector: Tensor) -> Tensor:
    # `tf.linalg.solve` would raise an error for a singular matrix.
    if matrix.shape[0] > _LARGE and plans.on_cpu():
        # This holds one more matrix where QR holds four, but XLA can't compile it.
        return tf.linalg.lstsq(matrix, vector[:, None], fast=False, name=_factor_name(matrix))[:, 0]
    q, r = tf.linalg.qr(matrix, name=_factor_name(matrix))
    return tf.linalg.triangular_solve(r, tf.matmul(q, vector[:, None], True), lower=False)[:, 0]
