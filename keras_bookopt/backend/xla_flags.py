"""The one setting of XLA that the package changes."""

import os

_OPTIONS = "--xla_backend_extra_options"
NO_UNROLLING = f"{_OPTIONS}=xla_cpu_disable_loop_unrolling=true"


def stop_unrolling() -> None:
    """Unrolled, the CPU's elementwise loops take longer both to compile and to run.

    TensorFlow has no such option for a single function, and reads the variable only once, at
    its first compilation. So this acts on import, unless the user has given options of their own.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    # Without a leading dash, the variable names a file of flags.
    if _OPTIONS not in flags and flags.lstrip()[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} {NO_UNROLLING}".strip()
