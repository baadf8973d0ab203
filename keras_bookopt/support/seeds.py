"""Independent random streams from one seed."""

import zlib

import numpy as np


def derive(seed: int, purpose: str, *indices: int) -> int:
    """Returns a 31-bit seed that is a function of its arguments alone."""
    entropy = [zlib.crc32(purpose.encode()), len(indices), *indices, seed]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
