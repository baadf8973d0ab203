"""Independent random streams from one seed."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np


def derive(seed: int, purpose: str, *indices: int) -> int:
    """A 31-bit seed that is a function of its arguments alone."""
    entropy = [zlib.crc32(purpose.encode()), len(indices), *indices, seed]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)


def fresh() -> int:
    """A seed for callers who gave none. `keras.utils.set_random_seed` fixes it."""
    return random.getrandbits(31)


@contextlib.contextmanager
def scope(seed: int) -> Iterator[None]:
    """Fixes the seeds that Keras gives to unseeded initializers and layers made inside."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
