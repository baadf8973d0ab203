"""The private state that `Model.compile` and `Model.fit` keep."""

from contextlib import AbstractContextManager
from typing import Any

import keras

from .access import overriding, private, set_private


def all_variables(model: keras.Model) -> list[keras.Variable]:
    """Returns every variable of the model, its metrics and its optimizer, each once."""
    variables = [*model.variables, *model.trainable_weights, *model.metrics_variables]
    variables += model.optimizer.variables if model.optimizer else []
    return list({id(variable): variable for variable in variables}.values())


def uses_keras_method(model: keras.Model, method: str) -> bool:
    """Returns whether the model leaves Keras's own method of that name in place."""
    return getattr(getattr(model, method), "__func__", None) is getattr(keras.Model, method)


def build_for_training(model: keras.Model, batch: Any) -> None:
    """Creates the variables of the model, its metrics and its optimizer from a batch's shapes."""
    private(model, "_symbolic_build")(data_batch=batch)


def skipping_symbolic_build(model: keras.Model) -> AbstractContextManager[None]:
    """Returns a context in which `Model.fit` does not look at the first batch to build the model.

    That look fails under a strategy if the batch does not divide evenly among the replicas.
    """
    if keras.config.backend() == "tensorflow":
        return overriding(model, "_maybe_symbolic_build", lambda **given: None)
    return overriding(model, "_symbolic_build", lambda *given, **named: None)


def restored_epoch(model: keras.Model) -> int | None:
    """Returns the epoch at which `keras.callbacks.BackupAndRestore` wants training to start."""
    return private(model, "_initial_epoch")


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    """Calls the model as `Model.fit` does, whether or not its `call` takes `training`."""
    return model(x, training=training) if private(model, "_call_has_training_arg") else model(x)


def compute_loss(
    model: keras.Model, x: Any, y: Any, prediction: Any, sample_weight: Any, training: bool
) -> Any:
    """Calls `model.compute_loss`, whether or not the model's own version takes `training`."""
    return private(model, "_compute_loss")(x, y, prediction, sample_weight, training=training)


def loss_tracker(model: keras.Model) -> keras.Metric:
    """Returns the metric that averages the loss over an epoch."""
    return private(model, "_loss_tracker")


def compiled_losses(model: keras.Model) -> list[tuple[tuple[Any, ...], keras.Loss, float | None]]:
    """Returns each output's path, loss and weight, once the model has been built for training."""
    entries = private(private(model, "_compile_loss"), "_flat_losses")
    return [(tuple(entry.path), entry.loss, entry.loss_weights) for entry in entries]


def compiled_loss_weights(model: keras.Model) -> Any:
    """Returns the `loss_weights` that were given to `compile`."""
    return private(model, "_compile_config").config.get("loss_weights")


def loss_dtype(model: keras.Model) -> str | None:
    """Returns the dtype in which the compiled losses are summed, or None if there are none."""
    total = private(model, "_compile_loss")
    return None if total is None else total.dtype


def set_loss_dtype(model: keras.Model, dtype: str) -> None:
    """Makes a model that was just compiled sum and log its loss in `dtype` instead of `floatx`."""
    set_private(private(model, "_compile_loss"), "_dtype", dtype)
    # Assigning the attribute would add the new metric to those that Keras tracks.
    vars(model)["_loss_tracker"] = keras.metrics.Mean(loss_tracker(model).name, dtype)


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """Returns the model's metrics, with those inside the container that `compile` makes."""
    return [m for outer in model.metrics for m in (outer, *getattr(outer, "metrics", ()))]


def requested_metrics(model: keras.Model) -> list[Any]:
    """Returns the names, functions and objects given to `compile` as metrics, built or not."""
    container = private(model, "_compile_metrics")
    if container is None:
        return []
    given = [private(container, name) for name in ("_user_metrics", "_user_weighted_metrics")]
    return [metric for metric in keras.tree.flatten(given) if metric is not None]


def direction_of(metric: keras.Metric) -> str | None:
    """Returns "up" if higher is better, "down" if lower is, and None if Keras does not say."""
    return getattr(metric, "_direction", None)


def profiles_batches(tensorboard: keras.callbacks.TensorBoard) -> bool:
    """Returns whether the callback was given a `profile_batch`."""
    return private(tensorboard, "_should_trace")
