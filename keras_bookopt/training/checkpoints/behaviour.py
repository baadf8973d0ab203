"""Measures what a task computes, so that a change in its code is noticed whatever it is.

A list of settings is never complete. The loss and the gradient on a fixed batch at the saved
weights depend on every layer, every connection and every line of a custom loss.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import backend
from ...backend.scopes import VariableScope
from ...backend.types import Batch, Logs, Plan, Spec, Step, Tensor
from ...compat.optimizers import updating_optimizers
from ...objective import Objective, Point
from ...support.errors import UnsupportedVersionError
from ...support.hashes import digest
from ..sources import ArraySource, Block, Source
from ..step_runner import StepRunner
from ..stream_source import StreamSource
from ..task import Task

Measures = dict[str, list[float]]

# How far two measurements of a loss may be apart, relative to its size, by the narrowest dtype.
_TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-2, "bfloat16": 5e-2}

# A gradient may be further off, since rounding can move a unit across the kink of a ReLU.
_GRADIENT_SLACK = 100
_OTHER_PLATFORM_SLACK = 50
_MOST_TOLERANCE = 0.2

_UNKNOWN_SIZE = 32
_MOST_EXTRA_BATCHES = 4


def _pattern(size: int) -> np.ndarray:
    """Returns a fixed vector with entries between -1 and 1 and no period."""
    return np.cos(np.arange(size, dtype=np.float32) * np.float32(2.399963))


def summary(values: Any) -> list[float]:
    """Returns the norm of an array, and its component along a fixed direction."""
    flat = np.ravel(np.asarray(values, np.float64))
    return [float(np.linalg.norm(flat)), float(flat @ _pattern(len(flat))) / 2]


def _made_up_batch(spec: Spec) -> Batch:
    """Returns numbers from 0 to 1, which nearly every model and loss accepts."""
    rng = np.random.default_rng(0)

    def made_up(like: Any) -> np.ndarray:
        values = rng.random([size or _UNKNOWN_SIZE for size in like.shape])
        dtype = keras.backend.standardize_dtype(like.dtype)
        return (values if "float" in dtype else values.round()).astype(dtype)

    return backend.batches.to_device(backend.batches.map_tensors(made_up, spec))


def _batches_of_all_targets(source: ArraySource) -> list[Batch]:
    """Returns a row of each class, or rows from the lowest target to the highest.

    A loss may treat a rare class in its own way, and sorted rows start with only one class.
    """
    targets = backend.batches.leaves(source.data[1:2] if isinstance(source.data, tuple) else ())
    if source.batch_size == source.rows or not targets or not source.is_dense:
        return []
    if not backend.batches.is_numeric(targets[0]):
        return []
    # A few columns are enough to tell one-hot rows apart, and a target may be a whole picture.
    columns = np.asarray(targets[0]).reshape(source.rows, -1)[:, :128]
    numbers = (columns * np.arange(1.0, columns.shape[1] + 1)).sum(axis=1)
    rows = np.unique(numbers, return_index=True)[1]
    count = math.ceil(len(rows) / source.batch_size)
    count = count if count <= _MOST_EXTRA_BATCHES else 1
    chosen = rows[np.linspace(0, len(rows) - 1, count * source.batch_size).round().astype(int)]
    return [backend.batches.take_rows(source.data, part) for part in np.split(chosen, count)]


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    try:
        yield
    except UnsupportedVersionError:
        raise
    except Exception:
        # If the fault is real, training meets it too and reports it.
        pass


def _name_of(batch: Batch) -> str:
    batches = backend.batches
    return digest(array for leaf in batches.leaves(batch) for array in batches.to_numpy(leaf))[:16]


@dataclass(frozen=True)
class _Trial:
    """A step under another identity, so that it is traced for itself."""

    step: Step

    def __call__(self, batch: Batch) -> Logs:
        return self.step(batch)


class Behaviour:
    """Takes and compares the measurements, and leaves every variable as it was.

    Args:
        variables: Returns the handles of all the variables that a step uses.
    """

    def __init__(self, task: Task, training: Source, variables: Callable[[], list[Any]]) -> None:
        self._task, self._training, self._variables = task, training, variables
        self._batches = {_name_of(training.example()): training.example()}
        if isinstance(training, ArraySource):
            self._batches |= {_name_of(batch): batch for batch in _batches_of_all_targets(training)}
        # A stream that shuffles itself starts with other rows each time, and a checkpoint must not
        # hold the user's rows. So a stream is also measured on rows that are made up.
        leaves = backend.batches.leaves(training.example())
        if isinstance(training, StreamSource) and all(map(backend.batches.is_numeric, leaves)):
            made_up = _made_up_batch(training.spec)
            self._batches[_name_of(made_up)] = made_up
        self._is_random: bool | None = None

    def record(self) -> dict[str, Any]:
        """Measures the task at its present variables."""
        samples = [self._measure()]
        if self._is_random is None:
            samples.append(self._measure())
            self._is_random = repr(samples[0]) != repr(samples[1])
        # Random numbers that no variable accounts for call for a tolerance of their own.
        samples += [self._measure() for _ in range(4 if self._is_random else 0)]
        with np.errstate(invalid="ignore"):
            spreads = {k: np.ptp([s[k] for s in samples], axis=0).tolist() for k in samples[0]}
        return {"measures": samples[0], "spreads": spreads, "platform": _platform()}

    def has_changed(self, saved: dict[str, Any]) -> bool:
        """Measures again at the present variables, which must be those of the record."""
        now = self._measure()
        tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in self._task.compute_dtypes())
        if saved["platform"] != _platform() or backend.devices.accelerators():
            tolerance *= _OTHER_PLATFORM_SLACK
        for name in saved["measures"]:
            if not name.endswith(tuple(self._batches)):
                continue
            old, new = np.array(saved["measures"][name]), np.array(now.get(name, []))
            if len(old) > len(new):
                return True
            new = new[: len(old)]  # A checkpoint of format 1 has only the first entry of the loss.
            slack = 1 if name.startswith(("loss", "logs")) else _GRADIENT_SLACK
            size = np.abs(old[np.isfinite(old)]).max(initial=0)
            allowed = min(tolerance * slack, _MOST_TOLERANCE) * size
            allowed += 5 * np.nan_to_num(saved["spreads"].get(name, 0.0))
            if not np.isclose(old, new, rtol=0, atol=allowed, equal_nan=True).all():
                return True
        return False

    def _measure(self) -> Measures:
        """Takes each measurement that works. One that stops working is a change, too.

        A model may refuse made-up rows, run only in a graph, or have a loss for each row.
        """
        measures: Measures = {}
        for name, batch in self._batches.items():
            objective = self._task.objective(batch)
            found: Measures = {}
            for run in (lambda f: f), backend.compiler.compile_function:
                if objective is not None and not found:
                    with self._keeping_raw_variables(), _unless_it_fails():
                        found = self._of_objective(objective, run)
            if self._step_must_be_tried(objective_is_known=bool(found)):
                with _unless_it_fails():
                    found |= self._of_step(batch)
            if not measures:
                with _unless_it_fails():
                    found |= self._of_constraints()
            measures |= {f"{kind} on {name}": values for kind, values in found.items()}
        return measures

    @contextlib.contextmanager
    def _keeping_raw_variables(self) -> Iterator[None]:
        """An objective holds back changes to Keras's variables, but not to the framework's own."""
        known = {id(backend.tensors.handle(variable)) for variable in self._task.variables()}
        raw = [(v, backend.devices.read(v)) for v in self._variables() if id(v) not in known]
        yield
        for handle, value in raw:
            backend.devices.write(handle, value)

    def _of_objective(self, objective: Objective, run: Callable[[Any], Any]) -> Measures:
        """At a minimum the gradient is only rounding, so a point near it is measured too."""
        weights, metrics = np.asarray(objective.current()), self._task.metric_variables()
        nudges = [0.01 * (np.abs(w.numpy()).mean() or 0.1) for w in objective.weights]
        sizes = [int(np.prod(weight.shape)) for weight in objective.weights]
        nudged = weights + np.repeat(nudges, sizes).astype(weights.dtype) * _pattern(len(weights))

        def evaluate(point: Tensor) -> Point:
            with VariableScope((v, ops.zeros(v.shape, v.dtype)) for v in metrics):
                return objective.evaluate(point)

        measures: Measures = {"loss": [], "gradient": []}
        for point in (weights, nudged):
            result = run(evaluate)(ops.convert_to_tensor(point))
            measures["loss"].append(float(np.asarray(result.f)))
            for piece in np.split(np.asarray(result.g), np.cumsum(sizes)[:-1]):
                measures["gradient"] += summary(piece)
        # Only at the second point, where no two classes tie by construction.
        updates = dict(zip(map(id, objective.changed), result.state, strict=True))
        for position, metric in enumerate(metrics):
            measures[f"metric {position}"] = summary(updates.get(id(metric), 0.0))[:1]
        return measures

    def _of_constraints(self) -> Measures:
        """A constraint may act only on weights that are larger than the present ones."""
        measures = {}
        for position, weight in enumerate(self._task.subject.trainable_weights):
            if weight.constraint is not None:
                large = 1000 * _pattern(math.prod(weight.shape)).reshape(weight.shape)
                limited = weight.constraint(ops.convert_to_tensor(large, weight.dtype))
                measures[f"constraint {position}"] = summary(limited)
        return measures

    def _step_must_be_tried(self, objective_is_known: bool) -> bool:
        """Whether the user's own code acts outside the objective. Workers save at other times."""
        packages = {
            type(optimizer).__module__.partition(".")[0]
            for optimizer in updating_optimizers(self._task.optimizer)
        }
        hidden = not objective_is_known or not packages <= {"keras", "keras_bookopt"}
        alone = backend.devices.workers(self._task.strategy) == 1
        return hidden and alone and self._task.second_order is None

    def _of_step(self, batch: Batch) -> Measures:
        task, weights = self._task, self._task.subject.trainable_weights
        # Training runs another trace, whose random operations thus draw as if nothing had happened.
        step = _Trial(task.train_step(self._training))
        plan: Plan = "eager" if task.subject.run_eagerly else "graph"
        loop = StepRunner(task, step, plan, check_finite=True).loop(Block(batch))
        backup, before = loop.run(batch, None, 0, 0).backup, [w.numpy() for w in weights]
        try:
            self._task.reset_metrics()
            logs = loop.run(batch, None, 0, 1).logs
            moves = [summary(w.numpy() - old)[0] for w, old in zip(weights, before, strict=True)]
        finally:
            loop.restore(backup)
        logged = [x for name in sorted(logs) for x in summary(logs[name])]
        return {"logs": logged, "step": [float(np.linalg.norm(moves))]}


def _platform() -> dict[str, Any]:
    versions = {"keras": keras.__version__, **backend.devices.versions()}
    return versions | {"accelerators": backend.devices.accelerators()}
