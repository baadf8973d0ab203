"""`protocol.Calculus` on JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from ..scopes import VariableScope
from ..types import Tensor, TracedFunction
from . import batches


def pull_back(
    function: Callable[..., tuple[Tensor, Any]], inputs: list[Tensor], cotangent: Tensor = None
) -> tuple[Tensor, Any, list[Tensor | None]]:
    value, transposed, extra = jax.vjp(function, inputs, has_aux=True)
    return value, extra, transposed(jnp.ones_like(value) if cotangent is None else cotangent)[0]


def variable_gradients(
    function: Callable[[], tuple[Tensor, Any]],
    variables: list[Any],
    scaled: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Any, list[Tensor | None]]:
    assigned: list[Any] = []

    def target(values: list[Tensor]) -> tuple[Tensor, Any]:
        with VariableScope(zip(variables, values, strict=True)) as scope:
            value, extra = function()
            assigned.extend(scope.assigned)
            return scaled(value), (value, extra, [variable.value for variable in assigned])

    _, (value, extra, state), gradients = pull_back(target, [v.value for v in variables])
    for variable, new in zip(assigned, state, strict=True):
        variable.assign(new)
    return value, extra, gradients


def jacobian(function: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]) -> list[Tensor]:
    return jax.jacrev(function)(inputs)


def trace(function: Callable[..., Any], *example: Any) -> TracedFunction:
    jitted = jax.jit(lambda *given: function(*given))
    with VariableScope() as scope:
        jitted.trace(*example)
    return TracedFunction(jitted, scope.used)


def nan_if_bad_index(value: Tensor) -> Tensor:
    """JAX's lookups give NaN by themselves."""
    return value


def bytes_per_row(function: Callable[[Any], Any], batch: Any) -> int:
    rows = 10007
    spec = batches.map_tensors(lambda t: jax.ShapeDtypeStruct((rows, *t.shape[1:]), t.dtype), batch)
    outputs = (v.aval for equation in jax.make_jaxpr(function)(spec).eqns for v in equation.outvars)
    sizes = (math.prod(output.shape) * output.dtype.itemsize for output in outputs)
    return sum(size // rows for size in sizes if size % rows == 0)


def stacked(row: Callable[[Tensor], Tensor], count: int, width: int, dtype: str) -> Tensor:
    return jax.lax.map(row, jnp.arange(count, dtype="int32"))


def shifted(matrix: Tensor, diagonal: Tensor) -> Tensor:
    return matrix.at[jnp.diag_indices(len(matrix))].add(diagonal)


def cholesky(matrix: Tensor) -> Tensor:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def cholesky_solve(factor: Tensor, vector: Tensor) -> Tensor:
    return jax.scipy.linalg.cho_solve((factor, True), vector)


def gram(matrix: Tensor, of_rows: bool) -> Tensor:
    return jnp.einsum("ik,jk->ij" if of_rows else "ki,kj->ij", matrix, matrix, precision="highest")


def matvec(matrix: Tensor, vector: Tensor, transposed: bool = False) -> Tensor:
    return jnp.einsum("ji,j->i" if transposed else "ij,j->i", matrix, vector, precision="highest")


def solve(matrix: Tensor, vector: Tensor) -> Tensor:
    return jnp.linalg.solve(matrix, vector)
