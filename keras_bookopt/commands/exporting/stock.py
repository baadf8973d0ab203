"""Copies a layer or a model, with Keras's own classes in place of ours."""

from typing import Any

import keras
import numpy as np

from ...compat.layers import all_layers
from ...layers import BatchNorm
from ...support.errors import InputError

_COMMON = ("name", "dtype", "trainable")


def _stock_config(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the stock class that does in inference what one of ours does."""
    name, config = entry["class_name"], entry["config"]
    common = {key: config[key] for key in _COMMON if key in config}
    if name == "Dropout":
        scale = 1.0 if config["inverted"] else config["keep_prob"]
        if "float64" in str(config.get("dtype")):
            # `Rescaling` would round a plain number to float32.
            scale = keras.saving.serialize_keras_object(np.array([scale]))
        name, config = "Rescaling", {"scale": scale, "offset": 0.0}
    elif name == "BatchNorm":
        name = "BatchNormalization"
        config = {key: config[key] for key in ("axis", "epsilon", "center", "scale")}
    else:
        # An initializer, which has done its work.
        return keras.saving.serialize_keras_object(keras.initializers.Zeros())
    stock = {"module": "keras.layers", "class_name": name, "registered_name": None}
    return entry | stock | {"config": common | config}


def _with_stock_classes(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(_with_stock_classes(item) for item in config)
    if not isinstance(config, dict):
        return config
    if "module" in config and "class_name" in config:
        package = str(config["module"]).partition(".")[0]
        if package == "keras_bookopt":
            return _stock_config(config)
        if package != "keras" or config["class_name"] == "Lambda":
            raise InputError(
                f"The model uses {config['class_name']}, which needs your code to load. Export a "
                "SavedModel instead: give -o a name that does not end in .keras."
            )
    return {
        key: None if key == "compile_config" else _with_stock_classes(value)
        for key, value in config.items()
    }


def copy(layer: keras.Layer, strict: bool) -> keras.Layer:
    """With `strict`, a class of the user's own is refused. Otherwise it is used as it is."""
    try:
        config = _with_stock_classes(keras.saving.serialize_keras_object(layer))
    except InputError:
        if strict:
            raise
        return layer
    stock = keras.saving.deserialize_keras_object(config)
    norms = (x for x in all_layers(layer) if isinstance(x, BatchNorm))
    extra = {id(norm.moving_weight) for norm in norms}
    stock.set_weights([w.numpy() for w in layer.weights if id(w) not in extra])
    return stock
