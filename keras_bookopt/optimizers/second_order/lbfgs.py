"""Limited-memory BFGS (section 8.6.3)."""

from typing import Any

import keras
from keras import ops

from ... import backend, checks
from ...backend import Tensor
from ...objective import Point
from .driver import Situation
from .line_search import LineSearchOptimizer, first_guess, steepest_descent
from .numerics import choose, dot, finite


def _with_row(table: Tensor, index: Tensor, row: Tensor) -> Tensor:
    return ops.scatter_update(table, ops.reshape(index, (1, 1)), row[None])


@keras.saving.register_keras_serializable("keras_bookopt")
class LBFGS(LineSearchOptimizer):
    """BFGS from the last few steps alone, by the two-loop recursion (Nocedal and Wright, 7.4).

    Args:
        history_size: How many steps to remember. By default 100 for up to 20,000 weights,
            falling to 10 from 200,000 on, so that the recursion stays cheap.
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
        self._rho = self.new("inverse_curvatures", self._length)
        self._scale = self.new("initial_diagonal", self.size)
        self._updates = self.new("updates", dtype="int32")

    def direction(self, now: Situation) -> Tensor:
        s, y, rho = (ops.cast(table, self.dtype) for table in (self._s, self._y, self._rho))
        row, updates = backend.calculus().row, self._updates * 1
        kept = ops.minimum(updates, self._length)

        def backwards(age: Tensor, carried: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            q, alphas = carried
            i = (updates - 1 - age) % self._length
            alpha = row(rho, i) * dot(row(s, i), q)
            return q - alpha * row(y, i), _with_row(alphas, i, alpha)

        def forwards(k: Tensor, r: Tensor) -> Tensor:
            i = (updates - kept + k) % self._length
            return r + (row(alphas, i) - row(rho, i) * dot(row(y, i), r)) * row(s, i)

        q, alphas = ops.fori_loop(0, kept, backwards, (now.here.g, ops.zeros_like(rho)))
        product = ops.fori_loop(0, kept, forwards, self._scale * q)
        return choose(updates > 0, -product, steepest_descent(now))

    def learn(self, now: Situation, control: Any, state: Any, there: Point, failed: Tensor) -> None:
        s, y = there.w - now.here.w, there.g - now.here.g
        ys = dot(y, s)
        diagonal = choose(self._updates > 0, self._scale * 1, first_guess(now))
        rho, scale = 1 / ys, diagonal * (ys / dot(y, diagonal * y))
        usable = (ys > 0) & finite(rho, scale)
        # An unusable pair is kept with no weight, which is cheaper than a branch around the tables.
        i = self._updates % self._length
        for table, row in ((self._s, s), (self._y, y), (self._rho, rho)):
            table.assign(_with_row(table.value, i, choose(usable, row, 0.0)))
        self._scale.assign(choose(usable, scale, self._scale * 1))
        counts = usable | (self._updates > 0)
        self._updates.assign(choose(failed | ~counts, 0, self._updates + 1))
