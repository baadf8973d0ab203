"""`attach`: second-order optimizers in stock `fit`."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from .. import backend, keras_internals
from ..backend.types import Step
from . import hooks, steps
from .history import History
from .sources import Arrays, open_source


def attach(model: keras.Model) -> keras.Model:
    """Lets the model's own `fit` and `train_on_batch` hand the optimizer its objective.

    With a second-order optimizer, `fit` then takes arrays as one batch unless told otherwise,
    stops when the optimizer does, and returns a `History` with `status` and `message`. With any
    other it is as it was. Saving or cloning a model does not keep the attachment.
    """
    steps.refuse_own_train_step(model)
    _use_step(model, steps.ModelStep(model))
    model.fit = functools.partial(_fit, model)
    model.train_on_batch = functools.partial(_train_on_batch, model)
    return model


class _StopWithOptimizer(hooks.Passive):
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.model.optimizer.outcome():
            self.model.stop_training = True


def _use_step(model: keras.Model, step: Step, rows: int | None = None) -> None:
    if model.train_step != (attached := steps.Attached(model, step, rows)):
        model.train_step, model.train_function = attached, None


def _arguments(method: str, model: keras.Model, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(getattr(keras.Model, method)).bind(model, *args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _prepare(model: keras.Model, given: dict[str, Any]) -> Any:
    if isinstance(given["x"], Iterator):
        # Looking at a generator would use up batches that Keras is about to ask for.
        if model.optimizer.chunk_size:
            raise ValueError("With a generator, `chunk_size` needs `keras_bookopt.fit`.")
        _use_step(model, steps.ModelStep(model))
        if model.optimizer.built:
            model.optimizer.carry_on()
        return None
    source = open_source(
        given["x"],
        given["y"],
        given["sample_weight"],
        batch_size=given.get("batch_size"),
        steps=given.get("steps_per_epoch"),
        class_weight=given["class_weight"],
        full_batch=True,
    )
    with backend.compiler().scope(backend.compiler().strategy_of(model)):
        keras_internals.build_for_training(model, source.spec)
    fixed = (
        isinstance(source, Arrays) and "batch_size" in given and not source.rows % source.batch_size
    )
    rows = source.batch_size if fixed else None  # type: ignore[union-attr]
    _use_step(model, steps.train_step_of(model, source.example), rows)
    model.optimizer.carry_on()
    return source


def _fit(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    optimizer = steps.second_order(model) if model.compiled else None
    if optimizer is None:
        return type(model).fit(model, *args, **kwargs)
    given = _arguments("fit", model, *args, **kwargs)
    source = _prepare(model, given)
    if isinstance(source, Arrays) and source.whole:
        # Rows in the same order are the same objective, whose last gradient can be reused.
        given |= {"batch_size": source.rows, "shuffle": False}
    built = keras_internals.already_built(model) if source else contextlib.nullcontext()
    del source
    history, callbacks = History(), keras.tree.flatten(given["callbacks"] or [])
    hooks.refuse_conflicts(callbacks, optimizer)
    with built:
        type(model).fit(model, **given | {"callbacks": [*callbacks, _StopWithOptimizer(), history]})
    history.conclude(optimizer.outcome(), model.stop_training, max(history.epoch, default=-1) + 1)
    return history


def _train_on_batch(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if model.compiled and steps.second_order(model) and model.train_function is None:
        _prepare(model, _arguments("train_on_batch", model, *args, **kwargs))
    return type(model).train_on_batch(model, *args, **kwargs)
