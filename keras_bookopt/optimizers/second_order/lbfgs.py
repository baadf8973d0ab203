"""Limited-memory BFGS (section 8.6.3)."""

from typing import Any

import keras
from keras import ops

from ... import backend
from ...backend import Tensor
from ...objective import Point
from ...support import checks
from .driver import StepContext
from .line_search import LineSearchOptimizer, first_guess, steepest_descent
from .numerics import choose, dot, finite


def _with_row(table: Tensor, index: Tensor, row: Tensor) -> Tensor:
    return ops.scatter_update(table, ops.reshape(index, (1, 1)), row[None])


@keras.saving.register_keras_serializable("keras_bookopt")
class LBFGS(LineSearchOptimizer):
    """BFGS from the last few steps alone, as in Nocedal and Wright's algorithm 7.4.

    Its two loops are triangular solves with `R[i, j] = s_i'y_j`, for steps `i` no newer than `j`.
    Keeping the inverse of `R` turns them into matrix products:

        a = inv(R) S g,   r = H0 (g - Y'a),   d = -(r + S' inv(R)' (diag(R) a - Y r))

    Args:
        history_size: How many steps to remember. By default 100 for up to 20,000 weights,
            falling to 10 from 200,000 on, so that it stays cheap.
    """

    settings = ("history_size", "c1", "c2")

    def __init__(self, *, history_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.history_size = (
            None if history_size is None else checks.integer("history_size", history_size)
        )

    def add_state(self) -> None:
        self._length = self.history_size or min(100, max(10, 2_000_000 // self.size))
        self._s = self.new("steps", self._length, self.size)
        self._y = self.new("gradient_changes", self._length, self.size)
        self._curvatures = self.new("curvatures", self._length)
        self._inverse = self.new("inverse_of_products", self._length, self._length)
        self._scale = self.new("initial_diagonal", self.size)
        self._updates = self.new("updates", dtype="int32")

    def direction(self, now: StepContext) -> Tensor:
        times, g = backend.calculus.matvec, now.here.g
        s, y, inverse = (table.value for table in (self._s, self._y, self._inverse))
        a = times(inverse, times(s, g))
        r = self._scale * (g - times(y, a, transposed=True))
        c = times(inverse, self._curvatures * a - times(y, r), transposed=True)
        return choose(self._updates > 0, -r - times(s, c, transposed=True), steepest_descent(now))

    def learn(
        self, now: StepContext, control: Any, state: Any, there: Point, failed: Tensor
    ) -> None:
        s, y = there.w - now.here.w, there.g - now.here.g
        ys = dot(y, s)
        diagonal = choose(self._updates > 0, self._scale * 1, first_guess(now))
        rho, scale = 1 / ys, diagonal * (ys / dot(y, diagonal * y))
        usable = (ys > 0) & finite(rho, scale)
        # An unusable pair is kept with no weight, which is cheaper than a branch around the tables.
        i = self._updates % self._length
        for table, row in ((self._s, s), (self._y, y), (self._curvatures, ys)):
            table.assign(_with_row(table.value, i, choose(usable, row, 0.0)))
        # The oldest pair's row and column go, and the new pair's column comes.
        times, new = (
            backend.calculus.matvec,
            ops.equal(ops.arange(self._length, dtype="int32"), i),
        )
        kept = choose(new[:, None] | new | ops.equal(self._updates, 0), 0.0, self._inverse.value)
        column = choose(new, rho, -rho * times(kept, times(self._s.value, y)))
        self._inverse.assign(
            choose(new, choose(usable & finite(column), column, 0.0)[:, None], kept)
        )
        self._scale.assign(choose(usable, scale, self._scale * 1))
        counts = usable | (self._updates > 0)
        self._updates.assign(choose(failed | ~counts, 0, self._updates + 1))
