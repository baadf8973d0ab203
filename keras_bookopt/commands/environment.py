"""What, besides the recipe and the data, decides the bits of a result."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import backend

KEYS = {"versions": dict, "hardware": dict, "switches": dict, "threads": int}
"""What `describe` returns, with the type of each value."""

_SWITCHES = ("TF_ENABLE_ONEDNN_OPTS", "TF_XLA_FLAGS", "XLA_FLAGS")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = (
        re.search(rf"^{name}\s*: (.*)", text, re.M)
        for name in ("model name", "cpu family", "model")
    )
    return ", ".join(field[1] for field in fields if field) or platform.processor()


def describe() -> dict[str, Any]:
    """Returns the versions, the hardware, the relevant environment variables and the threads."""
    packages = {name: metadata.version(name) for name in ("keras_bookopt", "keras", "numpy")}
    return {
        "versions": {"python": platform.python_version(), **packages, **backend.devices.versions()},
        "hardware": {
            "machine": platform.machine(),
            "processor": _processor(),
            "accelerators": backend.devices.accelerators(),
        },
        "switches": {name: os.environ[name] for name in _SWITCHES if name in os.environ},
        "threads": backend.devices.threads(),
    }


def differences(recorded: dict[str, Any]) -> list[str]:
    """Returns a phrase for each way in which this process differs from a recorded one."""
    now = describe()
    return [
        f"{group}: {name} was {recorded[group].get(name)} and is now {now[group].get(name)}"
        for group in ("versions", "hardware", "switches")
        for name in recorded[group] | now[group]
        if recorded[group].get(name) != now[group].get(name)
    ]
