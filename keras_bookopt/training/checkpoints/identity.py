"""Decides whether a checkpoint belongs to a call: only if the call computes the same thing."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from ... import backend
from ...compat.optimizers import decayed_weights, updating_optimizers
from ...support.hashes import digest
from .. import callback_needs
from ..epoch_loop import EpochLoop
from ..sources import ArraySource, Source
from ..stream_source import StreamSource
from ..task import Task
from . import settings, starting_point, stream_summary
from .behaviour import Behaviour

# A new version of Keras may write these configs another way, so then behaviour alone decides.
_WRITTEN_BY_KERAS = ("the model", "the loss")


def _stored_value(handle: Any) -> np.ndarray:
    """NumPy's format has no bfloat16, which float32 holds exactly."""
    value = backend.devices.read(handle)
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _checksum(value: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)


def _data_settings(name: str, source: Source | None) -> dict[str, Any]:
    if not isinstance(source, ArraySource):
        stream = source.stream if isinstance(source, StreamSource) else None
        lengths = source and [source.steps, stream and stream.length]
        return {name: stream and "a stream", f"the length of {name}": lengths}
    batches = backend.batches
    leaves = batches.leaves(source.data)
    others = (a for leaf in leaves if not batches.is_numeric(leaf) for a in batches.to_numpy(leaf))
    return {
        name: digest(np.asarray(leaf) for leaf in leaves if batches.is_numeric(leaf)),
        f"the text, sparse or ragged part of {name}": digest(others),
    }


def _batching(source: Source | None) -> list[int | None] | None:
    return [source.batch_size, source.steps] if isinstance(source, ArraySource) else None


class Identity:
    """Describes a call for its checkpoints, and compares a checkpoint's description with it.

    Args:
        arguments: The arguments of `fit` that change the result, by name.
    """

    def __init__(
        self,
        task: Task,
        loop: EpochLoop,
        training: Source,
        validation: Source | None,
        callbacks: list[keras.callbacks.Callback],
        arguments: dict[str, Any],
    ) -> None:
        self._task, self._variables = task, loop.variables
        self._schedulers = [
            c for c in callbacks if isinstance(c, keras.callbacks.LearningRateScheduler)
        ]
        acting = [c for c in callbacks if not callback_needs.is_passive(c)]
        resamplers = [c for c in callbacks if isinstance(c, callback_needs.Resampler)]
        self._settings_at_start = {
            **_data_settings("the training data", training),
            **_data_settings("the validation data", validation),
            "the batch size": _batching(training),
            "`validation_steps` or `validation_batch_size`": _batching(validation),
            **{f"`{name}`": value for name, value in arguments.items()},
            "the callbacks": list(map(settings.callback_summary, acting)),
            "a callback's arguments": list(map(settings.callback_arguments, acting)),
            "`resample_every`": [c.every for c in resamplers],
            "`resample`": [settings.numbers_in(c.resample) for c in resamplers],
            "the weights that decay": [
                decayed_weights(o) for o in updating_optimizers(task.optimizer)
            ],
        }
        # A callback may change the rate, so it identifies a run only until the first step.
        self._start = starting_point.describe(task)
        if task.optimizer is not None and not self._steps_taken():
            rate = settings.learning_rate_settings(task.optimizer)
            self._settings_at_start["the learning rate"] = rate
        sources = {"the training data": training, "the validation data": validation}
        self._streams = {k: s for k, s in sources.items() if isinstance(s, StreamSource)}
        self._summaries = {k: stream_summary.summary(s) for k, s in self._streams.items()}
        self._behaviour = Behaviour(task, training, loop.variables)
        self._constants = self._possible_constants()
        self._changeable_at_start = self._changeable_settings()
        self._flags_at_start, self._first_optimizer = self._trainable_flags(), task.optimizer

    def _steps_taken(self) -> int:
        optimizer = self._task.optimizer
        return 0 if optimizer is None else int(np.asarray(optimizer.iterations))

    def _possible_constants(self) -> dict[int, int]:
        """Returns the checksums, by position, of the variables that no optimizer or metric moves.

        Those that keep their values, such as frozen weights, are inputs of the run and not state.
        """
        task, optimizer = self._task, self._task.optimizer
        state = [*task.subject.trainable_weights, *task.metric_variables()]
        state += [generator.state for generator in task.seed_generators()]
        state += optimizer.variables if optimizer else []
        moving = {id(backend.tensors.handle(variable)) for variable in state}
        return {
            position: _checksum(_stored_value(handle))
            for position, handle in enumerate(self._variables())
            if id(handle) not in moving
        }

    def _changeable_settings(self) -> dict[str, Any]:
        """What a callback can change is described as it is now."""
        task = self._task
        return _as_json(
            task.settings()
            | {
                "the trainable weights": [list(w.shape) for w in task.subject.trainable_weights],
                "the optimizer": settings.optimizer_settings(task.optimizer),
            }
        )

    def _freezable(self) -> list[Any]:
        """A layer passes its flag on to all that it holds, so outer layers come first."""
        return [*self._task.layers(), *self._task.subject.weights]

    def _trainable_flags(self) -> list[bool]:
        return [bool(item.trainable) for item in self._freezable()]

    def _set_trainable_flags(self, flags: list[bool]) -> None:
        for item, flag in zip(self._freezable(), flags, strict=True):
            if item.trainable != flag:
                item.trainable = flag

    def _flags_to_resume_with(self, saved: dict[str, Any]) -> list[bool]:
        """What a callback had frozen is frozen again, if this call starts as the first one did."""
        starts_alike = saved.get("trainable_at_start") == self._trainable_flags()
        return saved["trainable"] if starts_alike else self._trainable_flags()

    def _present_rate(self) -> Any:
        return _as_json(settings.learning_rate_settings(self._task.optimizer))

    def _scheduled_rates(self, epochs: int) -> list[list[float]]:
        """Returns what each `LearningRateScheduler` makes of a rate of 1 in some early epochs."""

        def rate(scheduler: Any, epoch: int) -> float:
            try:
                return float(f"{float(scheduler.schedule(epoch, 1.0)):.5g}")
            except TypeError:  # Keras also accepts a function of the epoch alone.
                return float(f"{float(scheduler.schedule(epoch)):.5g}")

        some = np.unique(np.linspace(0, max(epochs - 1, 0), 32).astype(int)).tolist()
        return [[rate(scheduler, epoch) for epoch in some] for scheduler in self._schedulers]

    def describe(self, epochs: int) -> dict[str, Any]:
        """Returns the variables, and all that identifies the run after so many epochs."""
        values = list(map(_stored_value, self._variables()))
        self._constants = {
            position: checksum
            for position, checksum in self._constants.items()
            if position < len(values) and _checksum(values[position]) == checksum
        }
        if self._task.optimizer is not self._first_optimizer:
            self._settings_at_start.pop("the learning rate", None)
        changeable, at_start = self._changeable_settings(), self._changeable_at_start
        return {
            "variables": values,
            "identity": _as_json(self._settings_at_start) | changeable,
            "changed_by_callbacks": [k for k in changeable if changeable[k] != at_start.get(k)],
            "start": self._start,
            "latest": starting_point.describe(self._task),
            "latest_rate": [self._steps_taken(), self._present_rate()],
            "trainable": self._trainable_flags(),
            "trainable_at_start": self._flags_at_start,
            "scheduled_rates": self._scheduled_rates(epochs),
            "streams": self._summaries,
            "constants": list(self._constants),
            "behaviour": self._behaviour.record(),
        }

    def find_change(self, saved: dict[str, Any]) -> str | None:
        """Names something in which this call differs from the one that wrote a checkpoint."""
        present = self._trainable_flags()
        self._set_trainable_flags(self._flags_to_resume_with(saved))
        try:
            change = self._changed_setting(saved) or self._changed_input_or_code(saved)
            return change or self._changed_start(saved)
        finally:
            self._set_trainable_flags(present)

    def _changed_setting(self, saved: dict[str, Any]) -> str | None:
        now = _as_json(self._settings_at_start) | self._changeable_settings()
        keras_version = saved["behaviour"]["platform"].get("keras", keras.__version__)
        upgraded = keras_version != keras.__version__
        for name, value in now.items():
            ignored = name not in saved["identity"] or (upgraded and name in _WRITTEN_BY_KERAS)
            if ignored or not settings.differ(saved["identity"][name], value):
                continue
            if name in saved.get("changed_by_callbacks", ()):
                return f"{name} (a callback had changed that, so make its change before the call)"
            return name
        return None

    def _changed_start(self, saved: dict[str, Any]) -> str | None:
        """A call may start where the first one did, or go on with the objects that it trained."""
        if steps := self._steps_taken():
            saved_steps, rate = saved.get("latest_rate", (0, None))
            was_set_by_hand = steps == saved_steps and settings.differ(rate, self._present_rate())
            return "the learning rate" if was_set_by_hand else None
        known = (saved.get(name, {}) for name in ("start", "latest"))
        if all(starting_point.differ(point, self._start) for point in known):
            return "the starting values of the weights or variables (seed them if they are random)"
        return None

    def _changed_input_or_code(self, saved: dict[str, Any]) -> str | None:
        for name, summary in saved["streams"].items():
            if stream_summary.has_changed(summary, self._summaries[name], self._streams[name]):
                if self._streams[name].stream.is_generator:
                    return f"{name} (a generator must give the same batches each time, so seed it)"
                return name
        handles, values = self._variables(), saved["variables"]
        if [value.shape for value in values] != [tuple(handle.shape) for handle in handles]:
            return "the variables"
        for position in saved["constants"]:
            if _differs_beyond_rounding(values[position], _stored_value(handles[position])):
                paths = {id(backend.tensors.handle(v)): v.path for v in self._task.variables()}
                name = paths.get(id(handles[position]), handles[position].name)
                return f"the frozen weights or variables that the function reads, such as '{name}'"
        with self._holding(values):
            rates = self._scheduled_rates(saved["epoch"])
            if settings.differ(saved.get("scheduled_rates", rates), rates):
                return "the function of a `LearningRateScheduler`"
            if self._behaviour.has_changed(saved["behaviour"]):
                return "what the model, its loss, a metric, the optimizer or the function computes"
        return None

    def adopt(self, saved: dict[str, Any]) -> None:
        """Assigns a checkpoint's variables, and takes over what it knows of the run's start."""
        self._set_trainable_flags(self._flags_to_resume_with(saved))
        self._flags_at_start = saved.get("trainable_at_start", self._flags_at_start)
        self._start = saved.get("start", {})
        self._assign(saved["variables"])
        self._settings_at_start.pop("the learning rate", None)
        if "the learning rate" in saved["identity"]:
            self._settings_at_start["the learning rate"] = saved["identity"]["the learning rate"]
        self._constants = {p: _checksum(saved["variables"][p]) for p in saved["constants"]}

    def _assign(self, values: list[np.ndarray]) -> None:
        for handle, value in zip(self._variables(), values, strict=True):
            backend.devices.write(handle, value)

    @contextlib.contextmanager
    def _holding(self, values: list[np.ndarray]) -> Iterator[None]:
        present = list(map(_stored_value, self._variables()))
        self._assign(values)
        try:
            yield
        finally:
            self._assign(present)


def _differs_beyond_rounding(saved: np.ndarray, now: np.ndarray) -> bool:
    if saved.dtype.kind != "f":
        return not np.array_equal(saved, now)
    rounding = 16 * np.finfo(saved.dtype).eps * np.abs(saved[np.isfinite(saved)]).max(initial=0)
    return not np.allclose(saved, now, rtol=0, atol=rounding, equal_nan=True)
