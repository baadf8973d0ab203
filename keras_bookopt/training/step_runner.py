"""Runs blocks of steps through compiled loops, and backs out of a step that fails."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import backend
from ..backend.protocol import Loop
from ..backend.types import LoopResult, LoopSpec, Plan, Spec, Step, Tensor
from .sources import Block
from .task import Task

_CACHED_LOOPS = 16


class Diverged(Exception):
    """Step `step` of `block` gave a loss or a variable that is not finite, and was undone."""

    def __init__(self, block: Block, step: int) -> None:
        self.block, self.step = block, step


class StepsPerCall:
    """Learns how many steps should go into one compiled call. That has no effect on the result.

    Args:
        variables: Those of the loop. Each call backs them up and checks them, so the calls of a
            large model last longer.
        limit: The most steps that the loop takes in a call, or 0 for any number.
    """

    # Calls last about this long, so that progress shows and Ctrl-C is heard.
    _SECONDS = 0.25
    _SECONDS_PER_NUMBER = 2e-8

    def __init__(self, variables: Sequence[Any], limit: int) -> None:
        numbers = sum(math.prod(n or 1 for n in variable.shape or ()) for variable in variables)
        self._seconds = self._SECONDS + self._SECONDS_PER_NUMBER * numbers
        self._steps, self._limit = 1, limit or math.inf

    def choose(self, steps_left: int) -> int:
        """Returns the size of equal calls, so that no short one is left at the end."""
        return math.ceil(steps_left / math.ceil(steps_left / self._steps))

    def record(self, steps: int, seconds: float) -> None:
        """Notes how long a call took."""
        if steps:
            self._steps = int(max(1, min(steps * min(self._seconds / seconds, 64), self._limit)))


def _unpacking(step: Step, spec: Spec) -> Step:
    return lambda row: step(backend.batches.unpack(row, spec))


class StepRunner:
    """Runs one kind of step of a task, and traces it for each shape of block that it meets.

    Args:
        step: Runners of one task whose steps are equal share their loops.
        plan: None chooses from the step's operations and the device.
        check_finite, logged_steps, halted: As in `LoopSpec`.

    Attributes:
        plan: How the first block ran.
    """

    def __init__(
        self,
        task: Task,
        step: Step,
        plan: Plan | None,
        check_finite: bool,
        logged_steps: int = 0,
        halted: Callable[[], Tensor] | None = None,
    ) -> None:
        self._task, self._step, self._requested_plan = task, step, plan
        self._check_finite, self._logged_steps, self._halted = check_finite, logged_steps, halted
        self._loops = task.compiled_loops()
        # A shortcut to the loops of the latest data, whose spec takes a while to work out.
        self._latest_data: Any = None
        self._latest_loops: dict[Any, tuple[Loop, StepsPerCall]] = {}
        self.plan: Plan | None = None

    def loop(self, block: Block) -> Loop:
        """Returns the loop for blocks like this one."""
        return self._loop_and_pace(block)[0]

    def run(self, block: Block) -> Iterator[LoopResult]:
        """Runs all the steps of a block, or until the task halts, and yields after each call."""
        while block.start < block.stop:
            result = self.run_some(block)
            if not result.steps:
                return
            yield result
            block = block.split(result.steps)[1]

    def run_some(self, block: Block, at_most: int | None = None) -> LoopResult:
        """Runs a block's first steps: `at_most`, or as many as take a fraction of a second.

        Checking every step for failure would cost a pass over the weights and a copy of them.
        Steps are repeatable, so it is enough to check each call. One that fails is undone and
        tried again with half the steps, until the step that fails is the first.

        Raises:
            Diverged: If the first step diverges. It has been undone.
        """
        loop, pace = self._loop_and_pace(block)
        count = at_most or loop.steps_per_call or pace.choose(block.stop - block.start)
        count = min(count, loop.steps_per_call or count, block.stop - block.start)
        while True:
            began = time.perf_counter()
            result = loop.run(block.data, block.rows, block.start, block.start + count)
            self.plan = self.plan or loop.plan
            if result.finite and result.indices_valid:
                pace.record(result.steps, time.perf_counter() - began)
                # The backup is as large as the model and its optimizer, so it must not be kept.
                return result._replace(backup=[])
            loop.restore(result.backup)
            if result.steps == 1 or not self._check_finite:
                self.raise_hidden_fault(block.split(result.steps)[0])
                if result.indices_valid:
                    raise Diverged(block, block.start)
                # On a GPU, TensorFlow's own kernels give zeros for such an index and no error.
                raise ValueError(
                    "The model looks up an index that is out of range, such as an id beyond the "
                    "`input_dim` of an `Embedding`. Raise `input_dim`, or renumber the ids."
                )
            count = result.steps // 2

    def raise_hidden_fault(self, block: Block) -> None:
        """Replays steps as a graph and undoes them. Its kernels raise errors where XLA does not.

        XLA gives NaN for a label that is out of range, and another row for such an id.
        """
        loop = self.loop(block)
        if loop.plan != "xla":
            return
        values = list(map(backend.devices.read, loop.variables))
        try:
            loop.run(block.data, block.rows, block.start, block.stop, "graph")
        finally:
            for variable, value in zip(loop.variables, values, strict=True):
                backend.devices.write(variable, value)

    def stays_finite(self, block: Block) -> bool:
        """Returns whether the block's steps leave everything finite. They are undone either way."""
        loop = self.loop(block)
        result = loop.run(block.data, block.rows, block.start, block.stop)
        loop.restore(result.backup)
        return result.finite

    def _loop_and_pace(self, block: Block) -> tuple[Loop, StepsPerCall]:
        rows_shape = None if block.rows is None else tuple(block.rows.shape)
        if self._latest_data is not block.data:
            self._latest_data, self._latest_loops = block.data, {}
        if rows_shape not in self._latest_loops:
            self._latest_loops[rows_shape] = self._find_or_trace(block, rows_shape)
        return self._latest_loops[rows_shape]

    def _find_or_trace(self, block: Block, rows_shape: Any) -> tuple[Loop, StepsPerCall]:
        spec, plan = block.loose_spec, self._requested_plan
        if spec is None:
            spec = backend.batches.spec_of(block.data)
        elif plan != "eager":
            plan = "graph"
        key = (self._step, self._check_finite, plan, rows_shape, repr((spec, block.packed_spec)))
        # Taking an entry out and putting it back keeps the dict in the order of last use.
        found = self._loops.pop(key, None) or self._trace(block, spec, rows_shape, plan)
        self._loops[key] = found
        if len(self._loops) > _CACHED_LOOPS:
            del self._loops[next(iter(self._loops))]
        return found

    def _trace(
        self, block: Block, spec: Spec, rows_shape: Any, plan: Plan | None
    ) -> tuple[Loop, StepsPerCall]:
        task, packed = self._task, block.packed_spec
        loop = backend.compiler.loop(
            LoopSpec(
                step=self._step if packed is None else _unpacking(self._step, packed),
                data_spec=spec,
                rows_shape=rows_shape,
                plan=plan,
                variables=task.variables(),
                check_finite=self._check_finite,
                unchecked=task.metric_variables(),
                logged_steps=self._logged_steps,
                halted=self._halted,
                strategy=task.strategy,
                optimizer=task.optimizer,
            )
        )
        return loop, StepsPerCall(loop.variables, self._logged_steps)
