"""The Gauss-Newton form of a compiled loss: `sum(curvature * d(mean) d(mean)')`."""

from typing import Any

import keras
from keras import losses, ops

from .. import backend
from ..backend import Tensor
from ..compat.models import compiled_losses
from ..losses import InStandardUnits

_KINDS = {
    losses.MeanSquaredError: "squares",
    losses.mean_squared_error: "squares",
    losses.CategoricalCrossentropy: "softmax",
    losses.categorical_crossentropy: "softmax",
    losses.SparseCategoricalCrossentropy: "softmax",
    losses.sparse_categorical_crossentropy: "softmax",
    losses.BinaryCrossentropy: "sigmoid",
    losses.binary_crossentropy: "sigmoid",
}


class _Reduction(keras.Loss):
    """Weights, masks and reduces its first argument as another loss would its values."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_true


def _setting(loss: keras.Loss, name: str, default: Any) -> Any:
    return loss.get_config().get(name, default)


def _kind(loss: keras.Loss) -> str:
    loss = loss.loss if isinstance(loss, InStandardUnits) else loss
    kind = _KINDS.get(type(loss)) or _KINDS.get(getattr(loss, "fn", None))
    if kind is None or (kind == "softmax" and _setting(loss, "axis", -1) != -1):
        raise ValueError(
            "LevenbergMarquardt works with mean squared error and cross-entropy, not with "
            f"'{loss.name}'. Use SSBroyden or LBFGS, or give `least_squares` your residuals."
        )
    return kind


def _part(nest: Any, path: tuple[Any, ...]) -> Tensor:
    if keras.tree.is_nested(nest) and len(keras.tree.flatten(nest)) == 1:
        return keras.tree.flatten(nest)[0]
    for key in path:
        nest = nest[key] if keras.tree.is_nested(nest) else nest
    return nest


def _outputs(model: keras.Model, prediction: Any) -> list[tuple[keras.Loss, float, Tensor, Any]]:
    """Each loss with its weight, its output, and the path to its sample weights."""
    if type(model).compute_loss is not keras.Model.compute_loss or model.loss is None:
        raise ValueError(
            "LevenbergMarquardt needs the loss given to `compile`, not the model's own "
            "`compute_loss`. Use SSBroyden or LBFGS, or give `least_squares` your residuals."
        )
    names = getattr(model, "output_names", None) or []
    flat = keras.tree.flatten(prediction)
    found = []
    for path, loss, weight in compiled_losses(model):
        by_name = not isinstance(prediction, dict) and len(path) == 1 and path[0] in names
        output = flat[names.index(path[0])] if by_name else _part(prediction, path)
        found.append((loss, 1.0 if weight is None else weight, output, path))
    return found


def _mean(loss: keras.Loss, output: Tensor) -> Tensor:
    if not _setting(loss, "from_logits", False):
        return output
    return ops.softmax(output) if _kind(loss) == "softmax" else ops.sigmoid(output)


def _as_rows(parts: list[Tensor]) -> Tensor:
    return ops.concatenate([ops.reshape(p, (ops.shape(p)[0], -1)) for p in parts], axis=1)


def means(model: keras.Model, prediction: Any) -> Tensor:
    """The predicted values or probabilities, a row for each example."""
    return _as_rows([_mean(loss, output) for loss, _, output, _ in _outputs(model, prediction)])


def curvatures(model: keras.Model, prediction: Any, sample_weight: Any) -> Tensor:
    """The loss's expected second derivative by each entry of `means`."""
    parts = []
    for loss, weight, output, path in _outputs(model, prediction):
        reduction = _Reduction(name="shares", reduction=loss.reduction, dtype=loss.dtype)
        own_weight = _part(sample_weight, path) if sample_weight is not None else None
        values = ops.ones_like(output[..., 0] if len(output.shape) > 1 else output)
        _, _, (share,) = backend.calculus.pull_back(
            lambda v, r=reduction, o=output, s=own_weight: (r(v[0], o, s), None), [values]
        )
        assert share is not None
        share = weight * (share[..., None] if len(output.shape) > 1 else share)
        kind, p = _kind(loss), _mean(loss, output)
        width = output.shape[-1] if len(output.shape) > 1 else 1
        if kind == "squares":
            spread = ops.convert_to_tensor(getattr(loss, "divisor", 1.0), output.dtype)
            parts.append(2 * share / width * ops.ones_like(p) / spread**2)
        else:
            variance = p if kind == "softmax" else width * p * (1 - p)
            parts.append(share / (variance + 1e-30))
    return _as_rows(parts)
