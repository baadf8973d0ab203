"""The base of the methods that search along a direction."""

from typing import Any, ClassVar

from keras import ops

from ...backend import Tensor
from ...support import checks
from .controls import WolfeSearch
from .driver import SecondOrderOptimizer, StepContext
from .numerics import choose, finite, norm


def first_guess(now: StepContext) -> Tensor:
    """A diagonal inverse Hessian for when nothing is known, which gives a step of length 1.

    Steepest descent is tried first. If that fails the weights may be badly scaled, so the next
    restart measures each weight's change against its own size.
    """
    w, g = now.here.w, now.here.g
    own = ops.abs(w) + choose(ops.equal(w, 0), 1e-6 * ops.mean(ops.abs(w)), 0.0)
    sizes = choose(ops.equal(now.failures, 1) & (norm(own * g) > 0), own, 1.0)
    length = ops.maximum(1e-8 * norm(w / sizes), 1)
    guess = sizes * sizes * length / norm(sizes * g)
    return choose(finite(guess), guess, 1.0)


def steepest_descent(now: StepContext) -> Tensor:
    return -first_guess(now) * now.here.g


class LineSearchOptimizer(SecondOrderOptimizer):
    """Pairs `direction` with a strong Wolfe search, whose first trial is the direction itself.

    Args:
        c1: The share of the slope's promise that a step must deliver.
        c2: How much of the slope may remain. Smaller is a more exact search.
    """

    settings: ClassVar[tuple[str, ...]] = ("c1", "c2")

    def __init__(self, *, c1: float = 1e-4, c2: float = 0.9, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.c1 = checks.number("c1", c1, above=0, below=1)
        self.c2 = checks.number(
            "c2", c2, above=self.c1, below=1, hint="The Wolfe conditions need 0 < c1 < c2 < 1."
        )

    def direction(self, now: StepContext) -> Tensor:
        raise NotImplementedError

    def control(self, now: StepContext) -> WolfeSearch:
        return WolfeSearch(now.here, self.direction(now), self.c1, self.c2)
