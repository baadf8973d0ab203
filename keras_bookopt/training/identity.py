"""What must be the same for a checkpoint to belong to a call of `fit`."""

import contextlib
import json
from typing import Any

import keras
import numpy as np

from .. import backend, keras_internals
from ..hashing import digest
from .sources import Arrays, Source

_INCIDENTAL = ("name", "seed", "trainable", "build_config", "shared_object_id", "function")


def _essential(config: Any) -> Any:
    """Names and drawn seeds differ between processes, and so may the bytes of a lambda."""
    if isinstance(config, dict):
        return {str(k): _essential(v) for k, v in config.items() if k not in _INCIDENTAL}
    if isinstance(config, list | tuple):
        return list(map(_essential, config))
    return config if isinstance(config, int | float | str | None) else type(config).__name__


def _settings(item: Any) -> dict[str, Any]:
    config: dict[str, Any] = {}
    with contextlib.suppress(NotImplementedError, AttributeError):
        config = {} if isinstance(item, keras.Model) else item.get_config()
    name = item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
    return {"class": name} | _essential(config)


def _data(source: Source | None) -> Any:
    if not isinstance(source, Arrays):
        return source and str(source.spec)
    numeric = filter(
        backend.compiler().data.is_numeric, backend.compiler().data.leaves(source.data)
    )
    return digest(map(np.asarray, numeric))


def of(model: keras.Model, training: Source, validation: Source | None, **arguments: Any) -> Any:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    settings = _settings(optimizer)
    settings.pop("learning_rate", None)
    parts = {
        "the training data": _data(training),
        "the validation data": _data(validation),
        "the batch size": [training.batch_size, training.steps]
        if isinstance(training, Arrays)
        else None,
        "the model": [_settings(layer) for layer in keras_internals.all_layers(model)],
        "the trainable weights": [list(weight.shape) for weight in model.trainable_weights],
        "the loss": [_settings(loss) for loss in keras.tree.flatten(model.loss)],
        "the loss weights": _essential(keras_internals.loss_weights(model)),
        "the optimizer": settings,
    } | {f"`{name}`": value for name, value in arguments.items()}
    # A callback may change the rate, so it identifies a run only until the first step.
    if optimizer is not None and not int(keras.ops.convert_to_numpy(optimizer.iterations)):
        rate = keras_internals.rate_setting(optimizer)
        parts["the learning rate"] = (
            float(rate.numpy()) if isinstance(rate, keras.Variable) else _settings(rate)
        )
    return json.loads(json.dumps(parts, default=str))
