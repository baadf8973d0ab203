"""How many steps go into one compiled call, which has no effect on the result."""

import math
from collections.abc import Sequence
from typing import Any

# Calls last about this long, so that progress shows and Ctrl-C is heard.
_SECONDS = 0.25
# Each call backs up and checks the variables, so those of a large model last longer.
_SECONDS_PER_NUMBER = 2e-8


class Pace:
    """Learnt from the calls of one loop, which takes at most `limit` steps if that is not 0."""

    def __init__(self, variables: Sequence[Any], limit: int) -> None:
        numbers = sum(math.prod(n or 1 for n in variable.shape or ()) for variable in variables)
        self._seconds = _SECONDS + _SECONDS_PER_NUMBER * numbers
        self._steps, self._limit = 1, limit or math.inf

    def next(self, left: int) -> int:
        """Equal calls, so that no short one is left at the end."""
        return math.ceil(left / math.ceil(left / self._steps))

    def note(self, steps: int, seconds: float) -> None:
        if steps:
            self._steps = int(max(1, min(steps * min(self._seconds / seconds, 64), self._limit)))
