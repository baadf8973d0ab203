"""The `train` key: what each phase compiles and trains with."""

from dataclasses import dataclass
from typing import Any

import keras

from ..errors import InputError, KeyPath, suggestion
from ..training import hooks
from . import catalogue, components, schema
from .components import Component


@dataclass(frozen=True)
class Phase:
    settings: schema.Phase
    optimizer: Component
    callbacks: dict[str, Component]
    key: KeyPath

    @classmethod
    def parse(cls, settings: schema.Phase, key: KeyPath) -> "Phase":
        callbacks = {}
        for name, callback in catalogue.CALLBACKS.items():
            given = getattr(settings, name)
            if given is not None and given is not False:
                entry, given = catalogue.Entry(name, callback), None if given is True else given
                callbacks[name] = components.with_arguments(entry, given, (*key, name))
        optimizer = components.parse("optimizer", settings.optimizer, (*key, "optimizer"))
        return cls(settings, optimizer, callbacks, key)

    def written(self) -> dict[str, Any]:
        callbacks = {name: c.written_arguments() for name, c in self.callbacks.items()}
        plain = self.settings.model_dump(exclude=set(catalogue.CALLBACKS))
        return plain | {"optimizer": self.optimizer.written()} | callbacks

    def check(self, model: keras.Model, logs: list[str]) -> None:
        """Finds now what would otherwise fail when the phase begins."""
        names = [layer.name for layer in model.layers if layer.weights]
        for position, name in enumerate(self.settings.freeze):
            if name not in names:
                raise InputError(
                    f"no layer with weights is named '{name}'. {suggestion(name, names)}",
                    (*self.key, "freeze", position),
                )
        if all(x.name in self.settings.freeze or not x.trainable_weights for x in model.layers):
            raise InputError("every layer is frozen, so nothing can learn.", (*self.key, "freeze"))
        optimizer = self.optimizer.build()
        for name, component in self.callbacks.items():
            callback = component.build()
            with components.blaming(component.key, name):
                hooks.refuse_conflicts([callback], optimizer)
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
