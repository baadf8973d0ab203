"""Runs blocks of steps through compiled loops, and backs out of a step that diverges."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras

from .. import backend, keras_internals
from ..backend.types import Outcome, Plan, Repetition, Step
from .pace import Pace
from .sources import Block

_CACHED_LOOPS = 16


class Diverged(Exception):
    """Step `step` of `block` gave a loss or a variable that is not finite, and was undone."""

    def __init__(self, block: Block, step: int) -> None:
        self.block, self.step = block, step


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Tracing makes many objects that stay, and each full collection walks all of TensorFlow's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _unpacking(step: Step, spec: Any) -> Step:
    return lambda row: step(backend.compiler().data.unpack(row, spec))


class _Loops:
    """A model's compiled loops, which last until it is compiled again or a layer is frozen."""

    def __init__(self, owners: list[Any]) -> None:
        self.owners = owners
        self.by_key: dict[Any, Any] = {}

    @classmethod
    def of(cls, model: keras.Model) -> dict[Any, Any]:
        owners = [
            keras_internals.compilation_of(model),
            model.optimizer,
            *model.trainable_variables,
        ]
        owners += [layer for layer in keras_internals.all_layers(model) if layer.trainable]
        if model.optimizer is not None:
            owners.append(keras_internals.rate_setting(model.optimizer))
        loops = vars(model).get("_bookopt_loops")
        if loops is None or list(map(id, loops.owners)) != list(map(id, owners)):
            loops = vars(model)["_bookopt_loops"] = cls(owners)
        return loops.by_key


class Runner:
    """Runs one kind of step on a model.

    Args:
        step: Runners of one model whose steps are equal share compiled loops.
        plan: None chooses from the step's operations and the device.
        guarded: Whether to check that the model stays finite.
        options: The rest of a `Repetition`.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Step,
        *,
        plan: Plan | None,
        guarded: bool,
        **options: Any,
    ) -> None:
        self._model, self._step, self._guarded, self._options = model, step, guarded, options
        self._wanted_plan = plan
        self._loops = _Loops.of(model)
        self._recent: tuple[Any, dict[Any, Any]] = None, {}
        self.plan: Plan | None = None
        """How the first block ran."""

    def refresh(self) -> None:
        """Notices that a callback has frozen a layer or compiled the model again."""
        self._loops, self._recent = _Loops.of(self._model), (None, {})

    def variables(self, block: Block) -> list[Any]:
        """Every variable that the step uses, the model's or not."""
        return self._loop(block).variables

    def compilation(self, block: Block) -> Callable[[], object] | None:
        """Traces the block's step, and returns any work that another thread can do for it."""
        return self._loop(block).compilation(block.data, block.rows)

    def run(self, block: Block, at_most: int | None = None) -> Iterator[Outcome]:
        """Yields after each compiled call, of `at_most` steps or else of a fraction of a second.

        Raises:
            Diverged: After yielding the steps before the one that diverged.
        """
        (loop, pace), start = self._paced_loop(block), block.start
        while start < block.stop:
            count = at_most or loop.steps_per_call or pace.next(block.stop - start)
            stop = min(block.stop, start + min(count, loop.steps_per_call or count))
            began = time.perf_counter()
            outcome = loop(block.data, block.rows, start, stop)
            self.plan = self.plan or loop.plan
            if not outcome.finite:
                loop.restore(outcome.backup)
                yield from self._up_to_divergence(loop, block.part(start, start + outcome.steps))
            pace.note(outcome.steps, time.perf_counter() - began)
            # The backup is as large as the model and its optimizer: let it go before the next.
            outcome = outcome._replace(backup=[])
            if outcome.steps:
                yield outcome
            if start + outcome.steps < stop:
                return
            start = stop

    def survives(self, block: Block) -> bool:
        """Whether the block's steps leave everything finite. They are undone either way."""
        loop = self._loop(block)
        outcome = loop(block.data, block.rows, block.start, block.stop)
        loop.restore(outcome.backup)
        return outcome.finite

    def _up_to_divergence(self, loop: Any, block: Block) -> Iterator[Outcome]:
        """Finds by bisection the first step that diverges, taking those before it.

        Checking every step would cost a pass over the weights and a copy of them each time.
        Steps are repeatable, so it is enough to check each call and replay the one that failed.
        """
        good, bad = block.start, block.stop
        while bad - good > 1:
            middle = (good + bad) // 2
            outcome = loop(block.data, block.rows, good, middle)
            if outcome.finite:
                good = middle
                yield outcome
            else:
                loop.restore(outcome.backup)
                bad = middle
        if loop.plan == "xla":
            # XLA turns some faults, such as a label out of range, into NaN. A graph names them.
            backup = loop(block.data, block.rows, good, good).backup
            try:
                loop.run_as("graph", block.data, block.rows, good, good + 1)
            finally:
                loop.restore(backup)
        raise Diverged(block, good)

    def _loop(self, block: Block) -> Any:
        return self._paced_loop(block)[0]

    def _paced_loop(self, block: Block) -> tuple[Any, Pace]:
        rows_shape = None if block.rows is None else tuple(block.rows.shape)
        if self._recent[0] is not block.data:
            self._recent = block.data, {}
        if rows_shape not in self._recent[1]:
            self._recent[1][rows_shape] = self._loop_for(block, rows_shape)
        return self._recent[1][rows_shape]

    def _loop_for(self, block: Block, rows_shape: Any) -> tuple[Any, Pace]:
        compiler = backend.compiler()
        loose = block.loose_spec is not None
        spec = block.loose_spec if loose else compiler.data.spec_of(block.data)
        plan = "graph" if loose and self._wanted_plan != "eager" else self._wanted_plan
        key = (self._step, self._guarded, plan, rows_shape, repr((spec, block.packed)))
        paced = self._loops.pop(key, None)
        if paced is None:
            model = self._model
            known = keras_internals.state_of(model), self._guarded, model.metrics_variables
            step = self._step if block.packed is None else _unpacking(self._step, block.packed)
            job = Repetition(step, spec, rows_shape, plan, *known, **self._options)
            with _without_collecting():
                loop = compiler.loop(model, job)
            paced = loop, Pace(loop.variables, job.record)
        self._loops[key] = paced
        if len(self._loops) > _CACHED_LOOPS:
            del self._loops[next(iter(self._loops))]
        return paced
