"""The `train` key: what each phase compiles and trains with."""

import math
from dataclasses import dataclass
from typing import Any

import keras

from ..compat.layers import all_layers
from ..compat.optimizers import set_rate_dtype
from ..layers import BatchNorm
from ..optimizers.second_order.driver import SecondOrderOptimizer
from ..support import checks, precision
from ..support.errors import InputError, KeyPath, suggestion
from ..training import callback_needs
from ..training.sources import DEFAULT_BATCH_SIZE
from . import catalogue, components, schema
from .components import Component


class OptimizerComponent(Component):
    """Builds an optimizer whose learning rate has the recipe's precision, not Keras's `floatx`."""

    def build(self) -> keras.Optimizer:
        optimizer = super().build()
        set_rate_dtype(optimizer, precision.floatx(), self.written_arguments().get("learning_rate"))
        if precision.floatx() != keras.config.floatx() and getattr(optimizer, "rms_rate", None):
            # Keras's Muon takes this square root in `floatx`, which fails for other weights.
            rms_rate = optimizer.rms_rate
            optimizer.lr_adjust = lambda update: (
                update * math.sqrt(max(update.shape[:2])) * rms_rate
            )
        return optimizer


@dataclass(frozen=True)
class Phase:
    """Some epochs with one optimizer, with its components looked up and checked."""

    settings: schema.PhaseSettings
    optimizer: Component
    callbacks: dict[str, Component]
    key: KeyPath

    @classmethod
    def parse(cls, settings: schema.PhaseSettings, key: KeyPath) -> "Phase":
        callbacks = {}
        for name, callback in catalogue.CALLBACKS.items():
            given = getattr(settings, name)
            if given is not None and given is not False:
                entry, given = catalogue.Entry(name, callback), None if given is True else given
                callbacks[name] = components.with_arguments(entry, given, (*key, name))
        parsed = components.parse("optimizer", settings.optimizer, (*key, "optimizer"))
        optimizer = OptimizerComponent(parsed.entry, parsed.arguments, parsed.key)
        phase = cls(settings, optimizer, callbacks, key)
        settings.batch_size = settings.batch_size or (
            "full" if phase.second_order else DEFAULT_BATCH_SIZE
        )
        return phase

    @property
    def second_order(self) -> bool:
        return issubclass(self.optimizer.entry.cls, SecondOrderOptimizer)

    @property
    def uses_all_data(self) -> bool:
        stopping = self.callbacks.get("early_stopping")
        return stopping is not None and stopping.arguments.get("then") is not None

    def written(self) -> dict[str, Any]:
        callbacks = {name: c.written_arguments() for name, c in self.callbacks.items()}
        plain = self.settings.model_dump(exclude=set(catalogue.CALLBACKS))
        return plain | {"optimizer": self.optimizer.written()} | callbacks

    def check(self, model: keras.Model, logs: list[str]) -> None:
        """Finds now what would otherwise fail when the phase begins."""
        layers = all_layers(model)[1:]
        names = [layer.name for layer in layers if layer.trainable_weights]
        for position, name in enumerate(self.settings.freeze):
            if name not in names:
                raise InputError(
                    f"no layer with weights is named '{name}'. {suggestion(name, names)}",
                    (*self.key, "freeze", position),
                )
        frozen = {id(w) for x in layers if x.name in self.settings.freeze for w in x.weights}
        learning = [weight for weight in model.trainable_weights if id(weight) not in frozen]
        if not learning:
            raise InputError("every layer is frozen, so nothing can learn.", (*self.key, "freeze"))
        if self.settings.batch_size == 1:
            for layer in layers:
                if isinstance(layer, BatchNorm) and len(layer.input.shape) == 2:
                    raise InputError(
                        "batch norm needs more than one row in a batch.", (*self.key, "batch_size")
                    )
        optimizer = self.optimizer.build()
        with components.blaming(self.optimizer.key, self.optimizer.entry.name):
            checks.number("learning_rate", float(optimizer.learning_rate), at_least=0)
            if hasattr(optimizer, "check_weights"):
                optimizer.check_weights(learning)
        for name, component in self.callbacks.items():
            callback = component.build()
            with components.blaming(component.key, name):
                callback_needs.refuse_conflicts([callback], optimizer)
            monitor = callback.monitor or "val_loss"
            if monitor not in logs:
                way_out = (
                    f"Set `data.validation` above 0, or `monitor` to one of: {', '.join(logs)}."
                    if "val_loss" not in logs
                    else f"The logs are: {', '.join(logs)}."
                )
                raise InputError(
                    f"{name} watches '{monitor}', which is not logged. {way_out}",
                    (*component.key, "monitor"),
                )
