"""What goes on inside the layers: their gradients, their units and their statistics."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import activations, layers, ops

from .. import backend
from ..backend import Tensor
from ..compat.access import overriding
from ..compat.layers import all_layers, sublayers
from ..compat.models import call_model, compute_loss
from ..layers import BatchNorm
from ..objective import ModelObjective
from ..objective.surface import norm

NORMS = (BatchNorm, layers.BatchNormalization)
_OPAQUE = (layers.RNN, layers.TimeDistributed, layers.MultiHeadAttention)


class Flow(NamedTuple):
    """The norm of the gradient by a layer's weights, and by its input if that has one."""

    layer: keras.Layer
    weights: float
    signal: float | None
    by_time: np.ndarray | None
    """For a recurrent layer: `signal` at each step, in the order in which it reads them."""
    radius: float | None
    """The spectral radius of a plain recurrent layer's weights."""


class Units(NamedTuple):
    layer: keras.Layer
    state: str
    share: float


def leaves(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that are called outside any loop and are not made of such, each once."""
    inner = [] if isinstance(layer, _OPAQUE) else sublayers(layer)
    found = [leaf for child in inner for leaf in leaves(child)]
    own = len(layer.weights) > sum(len(child.weights) for child in inner)
    return list(dict.fromkeys(([layer] if own or not inner else []) + found))


@contextlib.contextmanager
def _intercepting(chosen: list[keras.Layer], handler: Callable[..., Any]) -> Iterator[None]:
    """Each call of those layers becomes `handler(layer, call, *args, **kwargs)`."""
    with contextlib.ExitStack() as stack:
        for layer in chosen:
            call = functools.wraps(layer.call)(functools.partial(handler, layer, layer.call))
            stack.enter_context(overriding(layer, "call", call))
        yield


def _is_float(value: Any) -> bool:
    return ops.is_tensor(value) and "float" in keras.backend.standardize_dtype(value.dtype)


def flows(model: keras.Model, batch: Any, g: np.ndarray) -> list[Flow]:
    """For each trainable layer but batch norm, in the order of the calls."""
    objective, calculus = ModelObjective(model, batch), backend.calculus
    chosen = [x for x in leaves(model) if x.trainable_weights and not isinstance(x, NORMS)]
    zeros: dict[keras.Layer, Tensor] = {}

    def note(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        usable = args and _is_float(args[0]) and layer is not model
        zeros.setdefault(layer, ops.zeros_like(args[0]) if usable else None)
        return call(*args, **kwargs)

    def loss(nudges: list[Tensor]) -> tuple[Tensor, None]:
        waiting = dict(zip(nudged, nudges, strict=True))

        def nudge(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
            first = [args[0] + waiting.pop(layer)] if layer in waiting else args[:1]
            return call(*first, *args[1:], **kwargs)

        with _intercepting(nudged, nudge):
            return objective.function_of_weights(objective.loss, batch)(pieces)

    pieces = objective.unflatten(objective.current())
    with _intercepting(chosen, note):
        objective.function_of_weights(objective.loss, batch)(pieces)
    nudged = [layer for layer, zero in zeros.items() if zero is not None]
    differentiate = backend.compiler.compile_function(lambda z: calculus.pull_back(loss, z)[2])
    found = differentiate([zeros[layer] for layer in nudged]) if nudged else []
    signals = dict(zip(nudged, found, strict=True))
    ends = np.cumsum([np.prod(weight.shape, dtype=int) for weight in objective.weights])
    norms = dict(zip(map(id, objective.weights), map(norm, np.split(g, ends[:-1])), strict=True))
    return [
        Flow(
            layer,
            norm([norms.get(id(w), 0) for w in _matrices(layer)]),
            None if (signal := signals.get(layer)) is None else norm(signal),
            None if signal is None else _by_time(layer, signal),
            _radius(layer),
        )
        for layer in zeros
    ]


def _matrices(layer: keras.Layer) -> list[keras.Variable]:
    return [w for w in layer.trainable_weights if len(w.shape) > 1] or layer.trainable_weights


def _by_time(layer: keras.Layer, signal: Tensor) -> np.ndarray | None:
    if not isinstance(layer, layers.RNN):
        return None
    norms = np.array([norm(step) for step in np.moveaxis(np.asarray(signal), 1, 0)])
    return norms[::-1] if layer.go_backwards else norms


def _radius(layer: keras.Layer) -> float | None:
    if not isinstance(getattr(layer, "cell", None), layers.SimpleRNNCell):
        return None
    return float(np.abs(np.linalg.eigvals(layer.cell.recurrent_kernel.numpy())).max())


def in_call_order(model: keras.Model, batch: Any) -> list[keras.Layer]:
    """The layers that a recipe would list: those of the model and of any models in it."""

    def outermost(layer: keras.Layer) -> list[keras.Layer]:
        if not isinstance(layer, keras.Model):
            return [layer]
        return [found for child in layer.layers for found in outermost(child)]

    def note(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        called.append(layer)
        return call(*args, **kwargs)

    called: list[keras.Layer] = []
    with keras.StatelessScope(), _intercepting(list(set(outermost(model))), note):
        call_model(model, keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)
    return list(dict.fromkeys(called))


def activation_of(layer: keras.Layer) -> Any:
    if type(layer) is layers.ReLU:
        return None if layer.negative_slope else activations.relu
    return None if isinstance(layer, _OPAQUE) else getattr(layer, "activation", None)


def idle_units(model: keras.Model, batch: Any) -> list[Units]:
    """The share of each hidden layer's units that never fire, or are nearly always saturated."""
    found: dict[keras.Layer, Units] = {}
    order: list[keras.Layer] = []

    def look(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        output, kind = call(*args, **kwargs), activation_of(layer)
        order.append(layer)
        if kind in (activations.relu, activations.tanh, activations.sigmoid):
            h = np.asarray(output, np.float32).reshape(-1, output.shape[-1])
            h = 2 * h - 1 if kind is activations.sigmoid else h
            dead = kind is activations.relu
            idle = (h == 0).all(axis=0) if dead else (np.abs(h) > 0.995).mean(axis=0) > 0.8
            found[layer] = Units(layer, "dead" if dead else "saturated", float(idle.mean()))
        return output

    objective = ModelObjective(model, batch)
    with _intercepting(leaves(model), look):
        objective.function_of_weights(objective.predict, batch)(
            objective.unflatten(objective.current())
        )
    last = max((i for i, layer in enumerate(order) if layer.trainable_weights), default=0)
    return [found[layer] for layer in dict.fromkeys(order[:last]) if layer in found]


class Score(NamedTuple):
    """The loss in inference, that of predicting the mean output, and any error rate."""

    loss: float
    constant: float
    error_rate: float | None


def score(model: keras.Model, batch: Any, batch_statistics: bool = False) -> Score:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    norms = [layer for layer in leaves(model) if isinstance(layer, NORMS) and batch_statistics]

    def in_training(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs | {"training": True})

    def averaged(output: Tensor) -> Tensor:
        return ops.broadcast_to(ops.mean(output, axis=0, keepdims=True), output.shape)

    state = [(variable, variable.value) for variable in model.variables]
    with keras.StatelessScope(state, collect_losses=True), _intercepting(norms, in_training):
        prediction = call_model(model, x, training=False)
        loss, constant = (
            np.asarray(compute_loss(model, x, y, p, sample_weight, False), float).item()
            for p in (prediction, keras.tree.map_structure(averaged, prediction))
        )
    return Score(loss, constant, _error_rate(model, y, prediction))


def _error_rate(model: keras.Model, y: Any, prediction: Any) -> float | None:
    name = str(getattr(model.loss, "name", None) or getattr(model.loss, "__name__", model.loss))
    if "crossentropy" not in name or keras.tree.is_nested(prediction):
        return None
    p, y = np.asarray(prediction), np.asarray(y)
    if "binary" in name:
        logits = getattr(model.loss, "from_logits", False)
        return float(np.mean((p > (0 if logits else 0.5)) != (y.reshape(p.shape) > 0.5)))
    labels = y.argmax(axis=-1) if y.shape == p.shape else y.reshape(p.shape[:-1])
    return float(np.mean(p.argmax(axis=-1) != labels))


def initial_weights(model: keras.Model) -> list[np.ndarray]:
    """Keras's initializers keep their seeds, so calling them again gives the first values."""
    drawn = {}
    for layer in all_layers(model):
        for weight in layer.trainable_weights:
            name = weight.name.replace("recurrent_kernel", "recurrent")
            initializer = getattr(layer, f"{name}_initializer", None)
            # An LSTM composes its bias itself.
            if callable(initializer) and not (
                name == "bias" and hasattr(layer, "unit_forget_bias")
            ):
                drawn[id(weight)] = initializer(tuple(weight.shape), weight.dtype)
    return [np.asarray(drawn.get(id(w), w.value)) for w in model.trainable_weights]
