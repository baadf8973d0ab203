"""The private names of TensorFlow's runtime: its function library, op callbacks and XLA cache."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .access import private, private_import

_CONTEXT = "tensorflow.python.eager.context"

# The C++ class that holds the code which XLA has compiled for one device, as the linker names it.
_XLA_CACHE_CLASS = "N10tensorflow14DeviceCompilerIN3xla15LocalExecutableENS1_11LocalClientEEE"


def _context() -> Any:
    return private_import(_CONTEXT, "context")()


def function_definition(name: str) -> Any:
    """Returns the `FunctionDef` of a function that has been traced."""
    return private(_context(), "get_function_def")(name)


def function_names() -> list[str]:
    """Returns the names of all the traced functions that are alive."""
    return list(private(_context(), "list_function_names")())


def retain_function(definition: Any) -> None:
    """Keeps a traced function in the runtime after its Python objects have gone."""
    private(_context(), "add_function_def")(definition)


def release_function(name: str) -> None:
    """Undoes one `retain_function`."""
    private(_context(), "remove_function")(name)


def call_function(name: str, inputs: Sequence[Any], output_count: int) -> list[Any]:
    """Runs a function of the runtime on its flat arguments, followed by its captured tensors."""
    return private(_context(), "call_function")(name.encode(), inputs, output_count)


@contextlib.contextmanager
def watching_operations(callback: Callable[..., None]) -> Iterator[None]:
    """Calls `callback` after each operation that this thread runs or adds to a graph."""
    context = _context()
    if callback in private(context, "op_callbacks"):
        yield
        return
    private(context, "add_op_callback")(callback)
    try:
        yield
    finally:
        private(context, "remove_op_callback")(callback)


def replace_input(operation: Any, position: int, tensor: Any) -> None:
    """Connects one input of an operation in a graph to another tensor."""
    private(operation, "_update_input")(position, tensor)


def record_gradient(output: Any, source: Any, gradient: Callable[[Any], list[Any]]) -> None:
    """Tells the open tapes how to differentiate an eager tensor, overruling what they hold."""
    record = private_import("tensorflow.python.eager.record", "record_operation")
    record("recorded_gradient", [output], [source], gradient)


@contextlib.contextmanager
def without_rewrites(*rewrites: str) -> Iterator[None]:
    """Turns off some of Grappler's passes for the function calls that this thread traces."""
    context = _context()
    earlier = private(context, "function_call_options")
    config = type(context.config).FromString(earlier.config_proto_serialized)
    options = config.graph_options.rewrite_options
    for name in rewrites:
        setattr(options, name, options.OFF)
    context.function_call_options = type(earlier)(earlier.executor_type, config)
    try:
        yield
    finally:
        context.function_call_options = earlier


def free_xla_cache(device: str) -> None:
    """Frees all the code that XLA has compiled for a CPU device. None of it may be running.

    TensorFlow keeps that code in a resource of the device, for ever, and offers no way to evict
    it. Like any resource it can be destroyed, and it is made again when next needed.
    """
    import tensorflow as tf

    tensor = private_import("tensorflow.core.framework.tensor_pb2", "TensorProto")
    with tf.device(device):
        full_name = tf.identity(0.0).device
    # A handle names its class by a 64-bit hash, which Python can get only modulo 2^63 - 1.
    modulus = 2**63 - 1
    remainder = int(
        tf.raw_ops.StringToHashBucket(string_tensor=_XLA_CACHE_CLASS, num_buckets=modulus)
    )
    for code in range(remainder, 2**64, modulus):
        handle = tensor(dtype=tf.resource.as_datatype_enum, tensor_shape={})
        handle.resource_handle_val.add(
            device=full_name, container="localhost", name="xla_device_compiler", hash_code=code
        )
        with tf.device(device):
            resource = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)
            tf.raw_ops.DestroyResourceOp(resource=resource, ignore_lookup_error=True)
