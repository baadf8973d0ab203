"""Describes a run's settings as JSON, and finds where two such descriptions differ."""

import contextlib
import inspect
import math
from typing import Any

import keras
import numpy as np

from ...compat.optimizers import rate_setting, updating_optimizers

# Names and drawn seeds differ between processes, and so may the bytes of a lambda.
_INCIDENTAL = ("name", "seed", "trainable", "build_config", "shared_object_id", "function")

_FLOAT32_ROUNDING = 1e-7

_SCHEDULE_STEPS = (0, 1, 10, 100, 1000, 10_000, 100_000)


def essential(config: Any) -> Any:
    """Returns a Keras config as JSON, without the parts that differ between processes."""
    if isinstance(config, dict):
        return {str(k): essential(v) for k, v in config.items() if k not in _INCIDENTAL}
    if isinstance(config, list | tuple):
        return list(map(essential, config))
    return config if isinstance(config, int | float | str | None) else type(config).__name__


def settings_of(item: Any) -> dict[str, Any]:
    """Returns the class and the config of a layer, a loss, an optimizer or a schedule."""
    config: dict[str, Any] = {}
    with contextlib.suppress(NotImplementedError, AttributeError):
        config = {} if isinstance(item, keras.Model) else item.get_config()
    name = item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
    return {"class": name} | essential(config)


def optimizer_settings(optimizer: Any) -> dict[str, Any]:
    """Leaves out the learning rates, which callbacks change."""
    parts = [
        {name: value for name, value in settings_of(inner).items() if name != "learning_rate"}
        for inner in updating_optimizers(optimizer)
    ]
    return parts[0] if len(parts) == 1 else {"parts": parts}


def learning_rate_settings(optimizer: Any) -> Any:
    """Returns the present rate, or a schedule's config and some of its values."""

    def described(rate: Any) -> Any:
        if isinstance(rate, keras.Variable):
            return float(rate.numpy())
        if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            return settings_of(rate)
        steps = (keras.ops.convert_to_tensor(step) for step in _SCHEDULE_STEPS)
        values = [float(f"{np.asarray(rate(step)).item():.4g}") for step in steps]
        return settings_of(rate) | {"values at some steps": values}

    rates = [described(rate_setting(inner)) for inner in updating_optimizers(optimizer)]
    return rates[0] if len(rates) == 1 else rates


def callback_summary(callback: keras.callbacks.Callback) -> list[str]:
    """Returns a callback's class and the settings that its saved state depends on."""
    names = ("monitor", "patience", "factor", "then")
    return [type(callback).__name__, *(str(getattr(callback, name, None)) for name in names)]


def callback_arguments(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Returns the numbers and the `mode` that a callback keeps under its arguments' names."""
    names = inspect.signature(type(callback)).parameters.keys() - {"verbose"}
    values: dict[str, Any] = {name: getattr(callback, name, None) for name in names}
    kept = {k: v for k, v in values.items() if isinstance(v, int | float) or k == "mode"}
    if "min_delta" in kept:  # Keras flips its sign when a callback first acts.
        kept["min_delta"] = abs(kept["min_delta"])
    return kept


def numbers_in(function: Any) -> list[float]:
    """Returns the numbers written in a function that can't be tried out, as it changes things."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    constants = keras.tree.flatten(code.co_consts if code else ())
    return sorted({float(value) for value in constants if isinstance(value, int | float)})


def differ(saved: Any, now: Any) -> bool:
    """Returns whether two descriptions differ. A key that only one has is no difference.

    A later version of Keras may add keys to a config, and a later one of ours to a description.
    """
    if isinstance(saved, dict) and isinstance(now, dict):
        return any(differ(saved[key], now[key]) for key in saved.keys() & now.keys())
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) != len(now) or any(map(differ, saved, now))
    if isinstance(saved, float) and isinstance(now, float):
        both_nan = math.isnan(saved) and math.isnan(now)
        return not (both_nan or math.isclose(saved, now, rel_tol=_FLOAT32_ROUNDING))
    return bool(saved != now)
