"""Writes a change to a model or its training as a piece of a recipe."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
import yaml
from keras import layers

from ..layers.standardize import Fitted
from . import layer_statistics

Spec = tuple[str, dict[str, Any]]
Edit = Callable[[keras.Layer, str, dict[str, Any]], list[Spec]]

_ALSO_OURS = (
    "dropout",
    "batch_normalization",
    "sgd",
    "adam",
    "adamax",
    "nadam",
    "adagrad",
    "rmsprop",
)


def text(advice: str, **keys: Any) -> str:
    """A comment, and keys that can be pasted into a recipe or into one that `extends` it."""
    lines = [f"# {advice}"]
    for key, value in keys.items():
        if isinstance(value, list):
            lines += [f"{key}:"] * bool(value) + [
                f"  - {_flow(item, outer=True)}" for item in value
            ]
        else:
            lines.append(f"{key}: {_flow(value)}")
    return "\n".join(lines)


def _flow(value: Any, outer: bool = False) -> str:
    written = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1 << 20)
    written = written.strip()[1:-1]
    return written[1:-1] if outer and isinstance(value, dict) and len(value) == 1 else written


def rounded(number: float) -> float:
    return float(f"{number:.1g}")


def name_of(item: Any) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(item).__name__).lower().replace("re_lu", "relu")
    stock = type(item).__module__.startswith("keras.")
    return f"keras.{name}" if stock and name in _ALSO_OURS else name


def _spec(item: Any) -> Spec:
    """The name, and the arguments that are not defaults."""
    config = item.get_config()
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(type(item).__init__).parameters.items():
        value = config.get(name, parameter.default)
        if isinstance(value, dict):
            wrapped = getattr(item, "forward_layer", None) if name == "layer" else None
            inner = wrapped or getattr(item, name, None)
            usable = hasattr(inner, "get_config") and name != "backward_layer"
            value = _written(_spec(inner)) if usable else None
        if name not in ("self", "name", "seed", "dtype") and value not in (parameter.default, None):
            plain = isinstance(value, str | int | float | dict | list | tuple)
            arguments |= {name: list(value) if isinstance(value, tuple) else value} if plain else {}
    return name_of(item), arguments


def _written(spec: Spec) -> Any:
    name, arguments = spec
    if name == "activation" and isinstance(arguments.get("activation"), str):
        return arguments["activation"]
    kept = {k: v for k, v in arguments.items() if (k, v) != ("activation", "linear")}
    return {name: kept} if kept else name


def optimizer(model: keras.Model, **arguments: Any) -> dict[str, Any]:
    """The `train` key, with the model's own optimizer."""
    own = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return {"optimizer": {name_of(own): arguments}}


def hidden_layers(called: list[keras.Layer], edit: Edit) -> list[Any]:
    """The `model` key. A recipe adds the scaling and the output layer by itself."""
    chain = [layer for layer in called if not isinstance(layer, Fitted)]
    last = max((i for i, layer in enumerate(chain) if layer.weights), default=0)
    return _with_repeats(
        [_written(s) for layer in chain[:last] for s in edit(layer, *_spec(layer))]
    )


def _with_repeats(items: list[Any]) -> list[Any]:
    folded: list[Any] = []
    while items:
        runs = [(1, 1)]
        for length in range(1, 7):
            times = 1
            while items[times * length : (times + 1) * length] == items[:length]:
                times += 1
            runs += [(times, length)] * (times > 2)
        times, length = max(runs, key=lambda run: (run[0] * run[1], run[0]))
        block = items[:length]
        folded += block if times == 1 else [{"repeat": {"times": times, "layers": block}}]
        items = items[times * length :]
    return folded


def usual_start(layer: keras.Layer, name: str, arguments: dict[str, Any]) -> list[Spec]:
    return [(name, {k: v for k, v in arguments.items() if not k.endswith("_initializer")})]


def normalised(layer: keras.Layer, name: str, arguments: dict[str, Any]) -> list[Spec]:
    """Batch norm between each linear map and its activation."""
    if isinstance(layer, layer_statistics.NORMS):
        return []
    ((name, arguments),) = usual_start(layer, name, arguments)
    if not hasattr(layer, "kernel"):
        return [(name, arguments)]
    activation = arguments.pop("activation", "linear")
    after: list[Spec] = (
        [] if activation == "linear" else [("activation", {"activation": activation})]
    )
    return [(name, arguments | {"use_bias": False}), ("batch_norm", {}), *after]


def gated(steps: int) -> Edit:
    def edit(layer: keras.Layer, name: str, arguments: dict[str, Any]) -> list[Spec]:
        if isinstance(layer, layers.Bidirectional):
            inner = edit(layer.forward_layer, *_spec(layer.forward_layer))
            return [(name, {"layer": _written(inner[0])})]
        if not isinstance(layer, layers.SimpleRNN | layers.GRU | layers.LSTM):
            return [(name, arguments)]
        kept = {
            k: v for k, v in arguments.items() if k in ("units", "return_sequences", "go_backwards")
        }
        memory = {"unit_forget_bias": False, "bias_initializer": {"chrono": {"steps": steps}}}
        return [("lstm", kept | memory)]

    return edit


def with_our_batch_norm(layer: keras.Layer, name: str, arguments: dict[str, Any]) -> list[Spec]:
    axis = {k: v for k, v in arguments.items() if k == "axis"}
    return [
        ("batch_norm", axis) if isinstance(layer, layer_statistics.NORMS) else (name, arguments)
    ]


def wider(layer: keras.Layer, name: str, arguments: dict[str, Any]) -> list[Spec]:
    ((name, arguments),) = usual_start(layer, name, arguments)
    return [
        (
            name,
            {k: max(4 * v, 16) if k in ("units", "filters") else v for k, v in arguments.items()},
        )
    ]


def thinned(layer: keras.Layer, name: str, arguments: dict[str, Any]) -> list[Spec]:
    if "dropout" in name:
        return []
    fires = layer_statistics.activation_of(layer) not in (None, keras.activations.linear)
    return [(name, arguments)] + [("dropout", {"keep_prob": 0.5})] * fires
