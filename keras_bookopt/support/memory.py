"""The size of the machine, to refuse early what would not fit in its memory."""

import contextlib
import os
from pathlib import Path

import numpy as np

_ASSUMED_BYTES = 16 << 30


def available() -> int:
    """Returns the bytes of the machine or its container, not those free, so that runs repeat."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=_ASSUMED_BYTES)


def require(numbers: int, dtype: str, subject: str, way_out: str) -> None:
    """Raises ValueError, naming `subject` and `way_out`, if so many numbers would not fit."""
    needed = numbers * np.dtype(dtype).itemsize
    if needed > 0.8 * available():
        raise ValueError(
            f"{subject} needs {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{available() / 1e9:,.1f} GB. {way_out}"
        )


def cores() -> int:
    """Returns how many processor cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
