"""`attach`: second-order optimizers in Keras's own `fit`."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from .. import backend
from ..backend.types import Step
from ..callbacks import PassiveCallback
from ..callbacks.history import History
from ..compat.models import build_for_training, skipping_symbolic_build
from . import callback_needs, model_steps
from .opening import open_source
from .sources import ArraySource, Source
from .task import second_order_of


def attach(model: keras.Model) -> keras.Model:
    """Lets the model's own `fit` and `train_on_batch` work with a second-order optimizer.

    Keras gives an optimizer only gradients, and these need the loss itself. After this call,
    `model.fit` takes arrays as one batch unless told otherwise, stops when the optimizer does, and
    returns a `History` with `status` and `message`. With any other optimizer it is as it was.
    Saving or cloning a model does not keep the attachment.

    Args:
        model: A model without a `train_step` of its own. It need not be compiled yet.

    Returns:
        The same model.

    Example:
        >>> model.compile(bookopt.optimizers.LBFGS(), "mse")
        >>> history = bookopt.attach(model).fit(x, y, epochs=5, verbose=0)
    """
    model_steps.refuse_custom_train_step(model)
    _use_step(model, model_steps.SecondOrderStep(model))
    model.fit = functools.partial(_fit, model)
    model.train_on_batch = functools.partial(_train_on_batch, model)
    return model


class _StopWithOptimizer(PassiveCallback):
    def __init__(self, objective_may_change: bool) -> None:
        super().__init__()
        self._objective_may_change = objective_may_change

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        if optimizer.outcome() and not (self._objective_may_change and optimizer.at_standstill()):
            self.model.stop_training = True


def _use_step(model: keras.Model, step: Step, rows: int | None = None) -> None:
    attached = model_steps.AttachedStep(model, step, rows)
    if model.train_step != attached:
        model.train_step, model.train_function = attached, None


def _named_arguments(method: str, model: keras.Model, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns all the arguments of a call of one of Keras's methods, without `self`."""
    bound = inspect.signature(getattr(keras.Model, method)).bind(model, *args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _prepare(model: keras.Model, arguments: dict[str, Any]) -> Source | None:
    """Builds the model and chooses its step. Returns the data, unless they are a generator."""
    if isinstance(arguments["x"], Iterator):
        # Looking at a generator would use up batches that Keras is about to ask for.
        if model.optimizer.chunk_size:
            raise ValueError("With a generator, `chunk_size` needs `keras_bookopt.fit`.")
        _use_step(model, model_steps.SecondOrderStep(model))
        if model.optimizer.built:
            model.optimizer.carry_on()
        return None
    source = open_source(
        arguments["x"],
        arguments["y"],
        arguments["sample_weight"],
        batch_size=arguments.get("batch_size"),
        steps=arguments.get("steps_per_epoch"),
        class_weight=arguments["class_weight"],
        full_batch=True,
    )
    with backend.devices.scope(backend.devices.strategy_of(model)):
        build_for_training(model, source.spec)
    rows = None
    if isinstance(source, ArraySource) and "batch_size" in arguments:
        rows = None if source.rows % source.batch_size else source.batch_size
    _use_step(model, model_steps.train_step_of(model, source.example), rows)
    model.optimizer.carry_on()
    return source


def _fit(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if not (model.compiled and second_order_of(model.optimizer)):
        return type(model).fit(model, *args, **kwargs)
    arguments = _named_arguments("fit", model, *args, **kwargs)
    source = _prepare(model, arguments)
    if isinstance(source, ArraySource) and source.is_one_batch:
        # Rows in the same order are the same objective, whose last gradient can be reused.
        arguments |= {"batch_size": source.rows, "shuffle": False}
    building = skipping_symbolic_build(model) if source else contextlib.nullcontext()
    del source  # It holds a copy of the data.
    history, callbacks = History(), keras.tree.flatten(arguments["callbacks"] or [])
    callback_needs.refuse_conflicts(callbacks, model.optimizer)
    stopper = _StopWithOptimizer(callback_needs.may_change_objective(callbacks))
    with building:
        type(model).fit(model, **arguments | {"callbacks": [*callbacks, stopper, history]})
    epochs = max(history.epoch, default=-1) + 1
    history.conclude(model.optimizer.outcome(), model.stop_training, epochs)
    return history


def _train_on_batch(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if model.compiled and second_order_of(model.optimizer) and model.train_function is None:
        _prepare(model, _named_arguments("train_on_batch", model, *args, **kwargs))
    return type(model).train_on_batch(model, *args, **kwargs)
