"""The `task` key: the output layer, the form of the targets, the loss and the metrics."""

import functools
import re
from typing import Any

import keras
import numpy as np

from ..data.dataset import Dataset
from ..losses import InStandardUnits
from ..support import precision
from ..support.errors import InputError
from . import components
from .components import Component
from .loading import Recipe

_DEFAULT_LOSSES = {
    "binary": "binary_crossentropy",
    "sparse": "sparse_categorical_crossentropy",
    "one_hot": "categorical_crossentropy",
}
_FOR_CLASSES = (
    "Crossentropy|Hinge|KLD|Poisson|Accuracy|AUC|Precision|Recall|IoU|F1|FBeta|Dice|Tversky"
)


def output_layer(units: int, activation: str | None = None) -> keras.Layer:
    """Returns the last dense layer, in full precision under a mixed policy, as the loss needs."""
    # `network.build` seeds the initializer from the recipe. Without a seed, Keras would draw one.
    initializer = keras.initializers.GlorotUniform(seed=0)
    return keras.layers.Dense(
        units, activation, kernel_initializer=initializer, dtype=precision.floatx(), name="output"
    )


class PredictionTask:
    """The output layer, the loss and the metrics that suit the data's targets.

    Attributes:
        form: How the targets are encoded: "values", "binary", "sparse" or "one_hot".
        units: The width of the output layer.
    """

    def __init__(self, recipe: Recipe, data: Dataset) -> None:
        self._classes = len(data.classes or ())
        self._metrics = [m for m in recipe.metrics if m.entry.cls is not keras.metrics.Accuracy]
        self._scaling = None
        if data.classes is None:
            self.form, self.units = "values", data.train.y.shape[1]
            self._scaling = data.target_scaling
            for component in filter(None, [recipe.loss, *self._metrics]):
                if re.search(_FOR_CLASSES, component.entry.cls.__name__):
                    raise InputError(
                        f"{component.entry.name} needs probabilities or positive outputs, and a "
                        "regression's output is linear. Try mse, mae or huber.",
                        component.key,
                    )
        elif data.train.y.ndim == 2:
            self.form, self.units = "binary", data.train.y.shape[1]
            for component in filter(None, [recipe.loss, *self._metrics]):
                if "binary" not in _label_forms(component, 2):
                    raise InputError(
                        f"{component.entry.name} is for one target. Use the binary_ kinds.",
                        component.key,
                    )
        else:
            self.form = _common_label_form(
                [*filter(None, [recipe.loss]), *self._metrics], self._classes
            )
            self.units = 1 if self.form == "binary" else self._classes
        default = _DEFAULT_LOSSES.get(self.form, "mse")
        self.loss_component = recipe.loss or components.parse("loss", default, ("task",))

    def output_layer(self) -> keras.Layer:
        return output_layer(
            self.units, {"values": None, "binary": "sigmoid"}.get(self.form, "softmax")
        )

    def back_to_units(self) -> list[keras.Layer]:
        return [self._scaling.layer("units", inverse=True)] if self._scaling else []

    def targets(self, y: np.ndarray) -> np.ndarray:
        if self.form == "one_hot":
            return keras.utils.to_categorical(y, self._classes).astype(precision.floatx())
        return y.reshape(len(y), -1).astype(precision.floatx()) if self.form == "binary" else y

    def output_layer_targets(self, y: np.ndarray) -> np.ndarray:
        """What the dense output layer should give, before any return to the original units."""
        return self._scaling.apply(y) if self._scaling else self.targets(y)

    def loss(self) -> keras.Loss:
        loss = self.loss_component.with_default(dtype=precision.floatx()).build()
        return InStandardUnits(loss, self._scaling.spread.tolist()) if self._scaling else loss

    def metrics(self) -> list[Any]:
        kinds = {
            "values": keras.metrics.RootMeanSquaredError,
            "binary": keras.metrics.BinaryAccuracy,
            "sparse": keras.metrics.SparseCategoricalAccuracy,
            "one_hot": keras.metrics.CategoricalAccuracy,
        }
        own = kinds[self.form]("rmse" if self.form == "values" else "accuracy", precision.floatx())
        named = {own.name: own}
        for component in self._metrics:
            # Keras would number the name by how many such metrics the process has made.
            name = component.arguments.get("name") or component.entry.name.removeprefix("keras.")
            if name in named and name != own.name:
                raise InputError(
                    f"two metrics are called '{name}'. Give one a `name`.", component.key
                )
            if "sparse_y_pred" in component.entry.parameters:
                component = component.with_default(sparse_y_pred=False)
            named[name] = _build_metric(component.with_default(name=name, dtype=precision.floatx()))
        return list(named.values())


def _build_metric(component: Component) -> keras.Metric:
    """Builds a metric whose variables all have the recipe's precision.

    Some of Keras's metrics, such as `AUC` and `R2Score`, ignore their `dtype` and make their
    variables in `floatx`. Many do so in `__init__`, so this object gets its default beforehand.
    """
    if precision.floatx() == keras.config.floatx():
        return component.build()
    cls: Any = component.entry.cls
    metric = cls.__new__(cls)
    metric.add_variable = functools.partial(cls.add_variable, metric, dtype=precision.floatx())
    metric.add_weight = functools.partial(cls.add_weight, metric, dtype=precision.floatx())
    with components.blaming(component.key, component.entry.name):
        metric.__init__(**component.arguments)
    return metric


def _label_forms(component: Component, classes: int) -> set[str]:
    """Returns the forms of class labels that a loss or a metric reads correctly."""
    name = component.entry.cls.__name__
    if component.arguments.get("from_logits"):
        raise InputError(
            "the output layer gives probabilities. Remove `from_logits`.", component.key
        )
    if "Sparse" in name or name in ("IoU", "MeanIoU"):
        return {"sparse"}
    if name.startswith("Binary"):
        if classes > 2:
            raise InputError(
                f"{component.entry.name} is for two classes, but the data have {classes}.",
                component.key,
            )
        return {"binary"}
    if (
        any(word in name for word in ("Categorical", "OneHot", "KLD", "Cosine", "F1", "FBeta"))
        or classes > 2
    ):
        return {"one_hot"}
    return {"binary", "one_hot"}


def _common_label_form(readers: list[Component], classes: int) -> str:
    """Returns the simplest form of labels that the loss and all the metrics can read."""
    forms = ["binary", "sparse", "one_hot"] if classes == 2 else ["sparse", "one_hot"]
    for position, component in enumerate(readers):
        forms = [form for form in forms if form in _label_forms(component, classes)]
        if not forms:
            others = ", ".join(c.entry.name for c in readers[:position])
            raise InputError(
                f"{component.entry.name} reads labels in another form than {others}. "
                "Use only the sparse_ kinds, only the binary_ kinds, or neither.",
                component.key,
            )
    return forms[0]
