"""A constant and a linear model, to show whether the network is worth having."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from ..data.dataset import Dataset

Baselines = dict[str, dict[str, float]]
Predictor = Callable[[np.ndarray], np.ndarray]

# The linear model learns from evenly spaced rows with at most about this many values in all.
_VALUES = 4_000_000


def measure(data: Dataset, before: Sequence[keras.Layer], splits: Sequence[str]) -> Baselines:
    """The accuracy or the RMSE of each. They see the inputs as the layers `before` leave them."""

    def features(x: np.ndarray) -> np.ndarray:
        for layer in before:
            x = layer(x)
        return np.asarray(x, np.float64)

    x, y = data.train
    width = features(x[:1]).shape[1]
    rows = max(_VALUES // max(width, len(data.classes or ())), 500)
    some = np.unique(np.linspace(0, len(x) - 1, min(rows, len(x))).astype(int))
    classify = data.classes is not None
    constant = _by_column(lambda c: np.bincount(c).argmax() if classify else c.mean(), y)
    linear = (_logistic if classify else _ridge)(features(x[some]), y[some].reshape(len(some), -1))
    predictors: dict[str, Predictor] = {
        "constant": lambda x: np.array(constant),
        "linear": lambda x: linear(features(x)),
    }
    return {
        name: {
            f"{split}_{'accuracy' if classify else 'rmse'}": _score(
                predictor, *data.splits[split], classify, rows
            )
            for split in splits
        }
        for name, predictor in predictors.items()
    }


def _by_column(function: Callable[[np.ndarray], Any], y: np.ndarray) -> list[Any]:
    return list(map(function, y.reshape(len(y), -1).T))


def _ridge(x: np.ndarray, y: np.ndarray) -> Predictor:
    from sklearn.linear_model import Ridge

    model = Ridge().fit(x, y)
    return lambda x: model.predict(x).reshape(len(x), -1)


def _logistic(x: np.ndarray, y: np.ndarray) -> Predictor:
    from sklearn.dummy import DummyClassifier
    from sklearn.linear_model import LogisticRegression

    def fitted(labels: np.ndarray) -> Any:
        return (LogisticRegression() if np.ptp(labels) else DummyClassifier()).fit(x, labels)

    with warnings.catch_warnings(action="ignore"):
        models = _by_column(fitted, y)
    return lambda x: np.stack([model.predict(x) for model in models], axis=1)


def _score(predict: Predictor, x: np.ndarray, y: np.ndarray, classify: bool, rows: int) -> float:
    total, y = 0.0, y.reshape(len(y), -1)
    for start in range(0, len(x), rows):
        gaps = predict(x[start : start + rows]) - y[start : start + rows]
        total += (gaps == 0).sum() if classify else np.square(gaps).sum()
    return float(total / y.size) ** (1 if classify else 0.5)


def comparison(metrics: dict[str, Any], baselines: Baselines) -> list[str]:
    """Lines for the training summary."""
    if not baselines:
        return []
    name = next(iter(baselines["linear"]))
    scores = {kind: values[name] for kind, values in baselines.items()}
    own, sign = metrics.get(name), 1 if name.endswith("accuracy") else -1
    if own is None:
        return []
    lines = [
        f"Compared on {name}: network {own:.4g}, linear {scores['linear']:.4g}, "
        f"constant {scores['constant']:.4g}."
    ]
    for kind, words in (("constant", "a constant"), ("linear", "a linear model")):
        if sign * (own - scores[kind]) <= 1e-6 * abs(own):
            return [*lines, f"The network does no better than {words} here."]
    return lines
