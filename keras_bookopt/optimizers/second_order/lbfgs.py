"""Limited-memory BFGS (section 8.6.3)."""

from typing import Any

import keras
from keras import ops

from ... import backend
from ...backend import Tensor, tensors
from ...support import checks
from .driver import StepContext, StepResult
from .line_search import LineSearchOptimizer, initial_inverse_hessian, steepest_descent
from .numerics import all_finite, dot, select


def _with_row(table: Tensor, index: Tensor, row: Tensor) -> Tensor:
    return ops.scatter_update(table, ops.reshape(index, (1, 1)), row[None])


@keras.saving.register_keras_serializable("keras_bookopt")
class LBFGS(LineSearchOptimizer):
    """BFGS from the last few steps alone, as in Nocedal and Wright's algorithm 7.4.

    The rows of `S` are the steps, and those of `Y` the changes in the gradient. The algorithm's
    two loops are triangular solves with `R[i, j] = s_i'y_j`, for steps `i` no newer than `j`.
    Keeping the inverse of `R` turns them into matrix products:

        a = inv(R) S g,   r = H0 (g - Y'a),   d = -(r + S' inv(R)' (diag(R) a - Y r))

    Args:
        history_size: How many steps to remember. By default 100 for up to 20,000 weights,
            falling to 10 from 200,000 on, so that it stays cheap.
        c1: The share of the decrease predicted by the slope that a step must deliver.
        c2: The share of the slope that may remain after a step. Smaller is a more exact search.
        gradient_tolerance: Stop once no entry of the gradient is larger than this.
        target_loss: Stop once the loss is this low.
        chunk_size: How many rows of a batch to evaluate at a time. By default it is automatic.
        name: The optimizer's name.
        **kwargs: Keras's other common arguments, such as `learning_rate`, which are refused.

    Example:
        >>> model.compile(bookopt.optimizers.LBFGS(history_size=20), "mse")
        >>> history = bookopt.fit(model, x, y, epochs=5, verbose=0)
    """

    settings = ("history_size", "c1", "c2")

    def __init__(
        self,
        *,
        history_size: int | None = None,
        c1: float = 1e-4,
        c2: float = 0.9,
        gradient_tolerance: float | None = None,
        target_loss: float | None = None,
        chunk_size: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            c1=c1,
            c2=c2,
            gradient_tolerance=gradient_tolerance,
            target_loss=target_loss,
            chunk_size=chunk_size,
            name=name,
            **kwargs,
        )
        self.history_size = (
            None if history_size is None else checks.integer("history_size", history_size)
        )

    def build_state(self) -> None:
        rows = self._rows = self.history_size or min(100, max(10, 2_000_000 // self.size))
        self._s = self.add_state_variable("steps", (rows, self.size))
        self._y = self.add_state_variable("gradient_changes", (rows, self.size))
        self._r_diagonal = self.add_state_variable("curvatures", (rows,))
        self._r_inverse = self.add_state_variable("inverse_of_products", (rows, rows))
        self._h0 = self.add_state_variable("initial_diagonal", (self.size,))
        self._updates = self.add_state_variable("updates", dtype="int32")

    def direction(self, context: StepContext) -> Tensor:
        matvec, g = backend.calculus.matvec, context.start.g
        s, y, r_inverse = self._s.value, self._y.value, self._r_inverse.value
        a = matvec(r_inverse, matvec(s, g))
        r = self._h0 * (g - matvec(y, a, transposed=True))
        c = matvec(r_inverse, self._r_diagonal * a - matvec(y, r), transposed=True)
        d = -r - matvec(s, c, transposed=True)
        return select(self._updates > 0, d, steepest_descent(context))

    def update_state(self, context: StepContext, result: StepResult) -> None:
        matvec = backend.calculus.matvec
        s, y = result.end.w - context.start.w, result.end.g - context.start.g
        ys = dot(y, s)
        h0 = select(self._updates > 0, tensors.read(self._h0), initial_inverse_hessian(context))
        rho, new_h0 = 1 / ys, h0 * (ys / dot(y, h0 * y))
        usable = (ys > 0) & all_finite(rho, new_h0)

        # The tables are ring buffers, in which the new pair replaces the oldest. An unusable pair
        # is stored as zeros, which is cheaper than a branch around the tables.
        index = self._updates % self._rows
        for table, row in ((self._s, s), (self._y, y), (self._r_diagonal, ys)):
            table.assign(_with_row(table.value, index, select(usable, row, 0.0)))

        # `inv(R)` loses the oldest pair's row and column, and gains a column for the new pair.
        is_new = ops.equal(ops.arange(self._rows, dtype="int32"), index)
        is_cleared = is_new[:, None] | is_new | ops.equal(self._updates, 0)
        kept = select(is_cleared, 0.0, self._r_inverse.value)
        column = select(is_new, rho, -rho * matvec(kept, matvec(self._s.value, y)))
        column = select(usable & all_finite(column), column, 0.0)
        self._r_inverse.assign(select(is_new, column[:, None], kept))

        self._h0.assign(select(usable, new_h0, tensors.read(self._h0)))
        has_history = usable | (self._updates > 0)
        self._updates.assign(select(result.failed | ~has_history, 0, self._updates + 1))
