"""Differentiates `tanh` as `1 - y * y` in float64 too, as JAX and PyTorch do.

In float64, TensorFlow 2.22 multiplies by `4 e / (1 + e)^2`, with `e = exp(-2 |x|)`. That adds half
to the cost of a small network's step. And since it takes the slope of `|x|` at 0 to be 0, the third
derivative of `tanh` comes out as 0 there, where it is -2.

TensorFlow's function is left as it is. The operations that it emits are corrected as they appear.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ...compat import tf_runtime
from ..types import Tensor


class _EagerInputs(threading.local):
    """The ids of the eager tensors that this thread has taken the `tanh` of."""

    def __init__(self) -> None:
        self.ids: set[int] = set()


_eager_inputs = _EagerInputs()


@contextlib.contextmanager
def exact_derivatives() -> Iterator[None]:
    """Corrects the derivatives of `tanh` that this thread takes inside, on any tape."""
    outermost = not _eager_inputs.ids
    try:
        with tf_runtime.watching_operations(_correct):
            yield
    finally:
        if outermost:
            _eager_inputs.ids.clear()


def _correct(
    kind: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> None:
    if kind not in ("Mul", "Tanh", "Abs") or outputs[0].dtype != tf.float64:
        return
    if graph is None:
        _correct_eagerly(kind, inputs[0], outputs[0])
    elif kind == "Mul" and (x := _argument_of_derivative(inputs[1])) is not None:
        # The formula that this replaces is left unused, and XLA merges the `tanh` with the first.
        y = tf.raw_ops.Tanh(x=x)
        tf_runtime.replace_input(outputs[0].op, 1, 1 - y * y)


def _correct_eagerly(kind: str, x: Tensor, result: Tensor) -> None:
    """An eager operation has run already. The formula is right if `|x|` has the slope 1 at 0."""
    if kind == "Tanh":
        _eager_inputs.ids.add(id(x))
    elif kind == "Abs" and id(x) in _eager_inputs.ids:
        tf_runtime.record_gradient(result, x, lambda grad: [tf.where(x < 0, -grad, grad)])


def _argument_of_derivative(tensor: Tensor) -> Tensor | None:
    """Returns `x` if the tensor is `4 * e / square(1 + e)`, with `e = exp(-(abs(x) * 2))`."""
    try:
        numerator, denominator = _inputs(tensor, "RealDiv")
        four, e = _inputs(numerator, "Mul")
        one, same_e = _inputs(_inputs(denominator, "Square")[0], "AddV2")
        magnitude, two = _inputs(_inputs(_inputs(e, "Exp")[0], "Neg")[0], "Mul")
        (x,) = _inputs(magnitude, "Abs")
    except LookupError:
        return None
    constants = [tf.get_static_value(c) if c.shape.rank == 0 else None for c in (four, one, two)]
    return x if e is same_e and constants == [4, 1, 2] else None


def _inputs(tensor: Tensor, kind: str) -> tuple[Any, ...]:
    if not tf.is_symbolic_tensor(tensor) or tensor.op.type != kind:
        raise LookupError(kind)
    return tuple(tensor.op.inputs)
