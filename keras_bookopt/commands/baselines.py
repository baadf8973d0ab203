"""A constant and a linear model, to show whether the network is worth having."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from ..data.dataset import Dataset
from ..data.sources import Rows

Baselines = dict[str, dict[str, float]]
Predictor = Callable[[np.ndarray], np.ndarray]

# The linear model learns from evenly spaced rows with at most about this many values in all.
_MOST_VALUES = 4_000_000
_MOST_ITERATIONS = 100


def measure(data: Dataset, input_layers: Sequence[keras.Layer], splits: Sequence[str]) -> Baselines:
    """Returns each baseline's accuracy or RMSE. They see the inputs after the `input_layers`."""

    def features(x: np.ndarray) -> np.ndarray:
        for layer in input_layers:
            x = layer(x)
        return np.asarray(x, np.float64)

    x, y = data.train.x, data.train.y.reshape(len(data.train.y), -1)
    width = features(x[:1]).shape[1]
    most_rows = max(_MOST_VALUES // max(width, len(data.classes or ())), 500)
    sample = np.unique(np.linspace(0, len(x) - 1, min(most_rows, len(x))).astype(int))
    if data.classes is None:
        metric, constant = "rmse", y.mean(axis=0)
        linear = _ridge_regression(features(x[sample]), y[sample])
    else:
        metric, constant = "accuracy", np.array([np.bincount(labels).argmax() for labels in y.T])
        linear = _logistic_regression(features(x[sample]), y[sample])
    predictors: dict[str, Predictor] = {
        "constant": lambda x: constant,
        "linear": lambda x: linear(features(x)),
    }
    return {
        name: {
            f"{split}_{metric}": _score(predictor, data.splits[split], metric, most_rows)
            for split in splits
        }
        for name, predictor in predictors.items()
    }


def _ridge_regression(x: np.ndarray, y: np.ndarray) -> Predictor:
    from sklearn.linear_model import Ridge

    model = Ridge().fit(x, y)
    return lambda x: model.predict(x).reshape(len(x), -1)


def _logistic_regression(x: np.ndarray, y: np.ndarray) -> Predictor:
    """Fits a classifier to each column of `y`."""
    classifiers = [_softmax_classifier(x, labels) for labels in y.T]
    return lambda x: np.stack([classify(x) for classify in classifiers], axis=1)


def _softmax_classifier(x: np.ndarray, labels: np.ndarray) -> Predictor:
    """Minimises what scikit-learn's `LogisticRegression` does, without its warning at the limit."""
    from scipy import optimize, special

    classes, positions = np.unique(labels, return_inverse=True)
    rows, shape = np.arange(len(x)), (x.shape[1] + 1, len(classes))
    # Two classes share one weight vector there, and each of our two is half of it.
    penalty = 2.0 if len(classes) == 2 else 1.0

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        kernel, bias = np.split(flat.reshape(shape), [-1])
        log_probabilities = special.log_softmax(x @ kernel + bias, axis=1)
        loss = penalty * np.square(kernel).sum() / 2 - log_probabilities[rows, positions].sum()
        errors = np.exp(log_probabilities)
        errors[rows, positions] -= 1
        gradient = np.vstack([x.T @ errors + penalty * kernel, errors.sum(axis=0)])
        return loss / len(x), gradient.ravel() / len(x)

    start, options = np.zeros(shape).ravel(), {"maxiter": _MOST_ITERATIONS}
    found = optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    )
    kernel, bias = np.split(found.x.reshape(shape), [-1])
    return lambda x: classes[np.argmax(x @ kernel + bias, axis=1)]


def _score(predict: Predictor, rows: Rows, metric: str, batch_size: int) -> float:
    total, y = 0.0, rows.y.reshape(len(rows.y), -1)
    for start in range(0, len(y), batch_size):
        errors = predict(rows.x[start : start + batch_size]) - y[start : start + batch_size]
        total += (errors == 0).sum() if metric == "accuracy" else np.square(errors).sum()
    mean = float(total / y.size)
    return mean if metric == "accuracy" else mean**0.5


def comparison(metrics: dict[str, Any], baselines: Baselines) -> list[str]:
    """Returns the lines of a run's summary that set the network beside the baselines."""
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
