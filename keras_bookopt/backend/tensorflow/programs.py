"""Makes sure that the code which XLA compiles is either used again or freed.

TensorFlow finds compiled code by the name of the traced function, so it compiles every new trace,
and it frees none of the results. Each holds up to 20 MB and 260 memory maps, and Linux ends a
process at 65,530 maps. Here, traces that compute the same thing run under one name,
and the cache is emptied when it has grown large. What is still in use is then compiled again.
"""

import contextlib
import copy
import hashlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ...compat import tf_runtime
from . import plans

MOST_PROGRAMS = 48

_SECONDS_TO_WAIT = 10

# The modules of `tf.function`, and of Keras's `fit`, `evaluate` and `predict`.
_FUNCTION_CALLERS = (".polymorphic_function", ".concrete_function", ".tensorflow.trainer")

# tf.data names what it traces like `Dataset_map_scale` or `ParallelMapDataset_scale`.
_DATASET_FUNCTION = "Dataset"

# These attributes hold names, which differ between two traces of one computation.
_INCIDENTAL_ATTRIBUTES = ("_class", "_gradient_op_type", "_user_specified_name")


class Program:
    """A traced function, which is called with the arguments that it was traced for.

    Args:
        function: A concrete function.
        shared: Whether an equal function's compiled code may run in its place. A graph's errors
            name its nodes, so only a function that XLA compiles whole should be shared.
    """

    def __init__(self, function: Any, shared: bool) -> None:
        self.function, self._shared = function, shared
        self._name = tf.compat.as_str(function.name)
        # One function may serve networks of many widths, and XLA compiles it anew for each.
        shapes = [item.shape for item in (*function.inputs, *plans.variables_of(function))]
        self._key = (_digest(self._name, {}), repr(shapes)) if shared else self._name

    def __call__(self, *arguments: Any) -> Any:
        with _cache.running(self._key, self._name, self._shared) as name:
            if not self._shared:
                return self.function(*arguments)
            inputs = [tensor for tensor in tf.nest.flatten(arguments) if tensor is not None]
            outputs = tf_runtime.call_function(
                name, inputs + self.function.captured_inputs, len(self.function.outputs)
            )
        return tf.nest.pack_sequence_as(self.function.structured_outputs, outputs)


def _called_functions(value: Any) -> list[Any]:
    return [value.func] if value.HasField("func") else list(value.list.func)


def _digest(name: str, known: dict[str, bytes]) -> bytes:
    """Hashes a function's operations, constants and wiring, but not the names of its nodes."""
    if name in known:
        return known[name]
    function = tf_runtime.function_definition(name)
    signature, state = function.signature, hashlib.sha256()
    names = [item.name for item in (*signature.input_arg, *function.node_def)]
    numbers = {name: number for number, name in enumerate(names)}

    def source(reference: str) -> tuple[bool, int, str]:
        node, _, output = reference.lstrip("^").partition(":")
        return reference.startswith("^"), numbers[node], output

    def add_attributes(attributes: Any) -> None:
        for key in sorted(key for key in attributes if key not in _INCIDENTAL_ATTRIBUTES):
            value = attributes[key]
            called = b"".join(_digest(f.name, known) for f in _called_functions(value))
            state.update(key.encode() + (called or value.SerializeToString(deterministic=True)))

    for node in function.node_def:
        sources = list(map(source, node.input))
        data, control = [s for s in sources if not s[0]], sorted(s for s in sources if s[0])
        state.update(repr((node.op, node.device, data, control)).encode())
        add_attributes(node.attr)
    add_attributes(function.attr)
    inputs = [argument.type for argument in signature.input_arg]
    outputs = [source(function.ret[argument.name]) for argument in signature.output_arg]
    effects = sorted(numbers[node] for node in function.control_ret.values())
    state.update(repr((inputs, outputs, effects)).encode())
    known[name] = state.digest()
    return known[name]


def _retain_copy(name: str, retained: list[str]) -> str:
    """Adds a copy of a function, and of those that it calls, to the runtime and to `retained`.

    A copy holds neither the captured variables nor the Python stack of each operation. XLA would
    keep megabytes of those stacks for ever.
    """
    copy_name = f"{name}_copy"
    if copy_name not in retained:
        retained.append(copy_name)
        function = copy.deepcopy(tf_runtime.function_definition(name))
        function.signature.name = copy_name
        for node in function.node_def:
            for value in node.attr.values():
                for called in _called_functions(value):
                    called.name = _retain_copy(called.name, retained)
        tf_runtime.retain_function(function)
    return copy_name


def _others_may_be_running_xla() -> bool:
    """Whether another thread is using TensorFlow in a way that `_Cache.running` does not see."""
    for thread, top in sys._current_frames().items():
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top)]
        in_kernel = modules[0] == "tensorflow.python.eager.execute"
        is_ours = any(module.startswith("keras_bookopt.") for module in modules)
        is_ours &= not any(module.endswith(".callback_list") for module in modules)
        # Such a thread may be about to enter a kernel. One of ours would wait to be admitted.
        calls_functions = any(module.endswith(_FUNCTION_CALLERS) for module in modules)
        if thread != threading.get_ident() and (in_kernel or (calls_functions and not is_ours)):
            return True
    return False


def _calls_xla(name: str) -> bool:
    for node in tf_runtime.function_definition(name).node_def:
        called = (f.name for value in node.attr.values() for f in _called_functions(value))
        if plans.must_compile(node) or any(map(_calls_xla, called)):
            return True
    return False


def _a_dataset_uses_xla() -> bool:
    """A dataset runs its functions at any time, on threads that Python does not see."""
    for name in tf_runtime.function_names():
        # A function may be garbage collected before it is looked at.
        with contextlib.suppress(tf.errors.NotFoundError):
            if _DATASET_FUNCTION in name and _calls_xla(name):
                return True
    return False


class _Cache:
    """Mirrors TensorFlow's cache of compiled code, which the whole process shares."""

    def __init__(self) -> None:
        self._retained: dict[Any, list[str]] = {}
        self._running = 0
        self._admission, self._idle = threading.Lock(), threading.Condition()

    @contextlib.contextmanager
    def running(self, key: Any, name: str, shared: bool) -> Iterator[str]:
        """Yields the name under which to run a program. Nothing is freed in the meantime."""
        with self._admission, self._idle:
            if key not in self._retained:
                if len(self._retained) >= MOST_PROGRAMS:
                    self._free_if_safe()
                copies: list[str] = []
                if shared:
                    _retain_copy(name, copies)
                self._retained[key] = copies
            name = self._retained[key][0] if shared else name
            self._running += 1
        try:
            yield name
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()

    def _free_if_safe(self) -> None:
        """If it is not safe now, the next new program tries again."""
        idle = self._idle.wait_for(lambda: not self._running, _SECONDS_TO_WAIT)
        if not idle or _a_dataset_uses_xla() or _others_may_be_running_xla():
            return
        for device in tf.config.list_logical_devices("CPU"):
            tf_runtime.free_xla_cache(device.name)
        for names in self._retained.values():
            for name in names:
                tf_runtime.release_function(name)
        self._retained.clear()


_cache = _Cache()
