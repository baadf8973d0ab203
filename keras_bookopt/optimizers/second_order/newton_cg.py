"""Newton's method without the matrix."""

from typing import Any, NamedTuple

import keras
from keras import ops

from ...backend import Tensor
from ...support import checks
from .driver import StepContext
from .line_search import LineSearchOptimizer, steepest_descent
from .numerics import arbitrary, choose, dot, norm


class _Iterate(NamedTuple):
    solution: Tensor
    residual: Tensor
    direction: Tensor
    steps: Tensor
    curves_up: Tensor


@keras.saving.register_keras_serializable("keras_bookopt")
class NewtonCG(LineSearchOptimizer):
    """Solves `(H + damping * I) d = -g` roughly, by conjugate gradients on Hessian products.

    The solve gets more exact as the gradient falls, and ends at negative curvature (Nocedal and
    Wright, algorithm 7.1). At a saddle or a maximum it looks for such curvature and follows it.

    Args:
        damping: Added to the Hessian's diagonal.
        max_cg_steps: The most Hessian products in one step.
    """

    settings = ("damping", "max_cg_steps", "c1", "c2")

    def __init__(self, *, damping: float = 0.0, max_cg_steps: int = 100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.damping = checks.number("damping", damping, at_least=0)
        self.max_cg_steps = checks.integer("max_cg_steps", max_cg_steps)

    def direction(self, now: StepContext) -> Tensor:
        w, g = now.here.w, now.here.g
        size = norm(g)
        # With no gradient to start from, any right-hand side will show up negative curvature.
        exploring = (now.failures > 0) | ops.equal(size, 0)
        target = choose(exploring, arbitrary(g), -g / size)
        tolerance = choose(exploring, 1e-6, ops.minimum(ops.sqrt(size), 0.5) * 0.1)

        def unfinished(it: _Iterate) -> Tensor:
            return it.curves_up & (norm(it.residual) > tolerance) & (it.steps < self.max_cg_steps)

        def advance(it: _Iterate) -> tuple[_Iterate]:
            p, r = it.direction, it.residual
            product = (now.objective.hessian_product(w, p) + self.damping * p) / now.unit
            curvature = dot(p, product)
            up = curvature > 0
            length = choose(up, dot(r, r) / curvature, 0.0)
            new_r = r - length * product
            new_p = choose(up, new_r + dot(new_r, new_r) / dot(r, r) * p, p)
            return (_Iterate(it.solution + length * p, new_r, new_p, it.steps + 1, up),)

        start = _Iterate(g * 0, target, target, ops.zeros((), "int32"), ops.convert_to_tensor(True))
        (end,) = ops.while_loop(unfinished, advance, (start,))
        away = choose(dot(g, end.direction) > 0, -end.direction, end.direction) / norm(
            end.direction
        )
        unsolved = exploring | (~end.curves_up & ops.equal(end.steps, 1))
        return choose(
            unsolved, choose(end.curves_up, steepest_descent(now), away), size * end.solution
        )
