"""What a backend must offer: one protocol for each job, each met by one module of the backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras
import numpy as np

from .types import (
    Batch,
    Increment,
    Logs,
    LoopResult,
    LoopSpec,
    Plan,
    SparseRows,
    Spec,
    Step,
    Strategy,
    Tensor,
    TracedFunction,
)


class ReplicaGroup(Protocol):
    """The replicas that all run one step, as one of them sees it."""

    size: int
    replica_id_in_sync_group: Tensor

    def all_reduce(self, operation: str, values: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Sums each value over the replicas. Gradients flow through the sums."""

    def mean(self, values: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Averages each value over the replicas."""

    def dividing_rows(self) -> AbstractContextManager[None]:
        """Declares that the rows at hand are this replica's part of a batch."""

    def gather_rows(self, part: Tensor, rows: Tensor) -> Tensor:
        """Joins the replicas' parts of an output, and keeps the first `rows` rows."""


class Tensors(Protocol):
    """What first-order optimizers and layers need beyond `keras.ops`. Every backend has it."""

    def handle(self, variable: Any) -> Any:
        """Returns the object that stands for a variable in the lists that tracing gives."""

    def read(self, variable: Any) -> Tensor:
        """Returns a variable's present value, which later assignments leave alone."""

    def to_dense(self, gradient: Tensor) -> Tensor:
        """Returns a gradient as an ordinary tensor, with repeated rows summed."""

    def as_rows(self, gradient: Tensor, weight: Any) -> SparseRows | None:
        """Returns a sparse gradient with its repeated rows summed, or None for a dense one."""

    def read_rows(self, variable: Any, indices: Tensor) -> Tensor:
        """Reads some rows of a variable without copying the rest."""

    def add(self, variable: Any, increment: Increment) -> None:
        """Adds to a variable in place."""

    def words_of(self, value: Tensor) -> Tensor:
        """Returns the bits of a numeric tensor as a vector of uint32."""

    def fused(self, function: Callable[..., Any], *arguments: Tensor) -> Any:
        """Calls a pure function, under XLA if it is large and the step around it is a graph."""

    def compiled_update(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a replica's weight update, under XLA if the step allows it."""

    def replica_group(self) -> ReplicaGroup | None:
        """Returns the replicas that all run the calling code on one batch, or None for one."""

    def replicas(self) -> int:
        """Returns among how many replicas the rows at hand are divided."""

    def sum_over_replicas(self, values: list[Tensor]) -> list[Tensor]:
        """All-reduces each value over those replicas. Gradients flow through the sum."""

    def stack_over_replicas(self, values: list[Tensor]) -> list[Tensor]:
        """Returns each value of every such replica, along a new first axis."""

    def row_offset(self, rows: Tensor) -> Tensor:
        """Returns where this replica's `rows` rows start in the whole batch."""


class Calculus(Protocol):
    """Derivatives and linear algebra, for the second-order optimizers and the diagnostics."""

    def pull_back(
        self,
        function: Callable[..., tuple[Tensor, Any]],
        inputs: list[Tensor],
        cotangent: Tensor = None,
    ) -> tuple[Tensor, Any, list[Tensor | None]]:
        """Takes a vector-Jacobian product of a function that returns `(value, extra)`.

        Returns the value, the extra, and the gradient of `sum(value * cotangent)` by each input.
        That may be None for an input that is not used.
        """

    def variable_gradients(
        self,
        function: Callable[[], tuple[Tensor, Any]],
        variables: list[Any],
        scaled: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Any, list[Tensor | None]]:
        """As `pull_back`, for the gradient of `scaled(value)` by the variables that it reads."""

    def jacobian(
        self, function: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]
    ) -> list[Tensor]:
        """Returns the Jacobian of a short vector by each input, with all its rows taken at once."""

    def trace(self, function: Callable[..., Any], *example: Any) -> TracedFunction:
        """Traces a function once, so that a step can call it in several places."""

    def nan_if_bad_index(self, value: Tensor) -> Tensor:
        """Returns NaN for `value` if the function being traced has used an index out of range."""

    def bytes_per_row(self, function: Callable[[Batch], Any], batch: Batch) -> int:
        """Estimates how much memory `function` fills for each row of a batch."""

    def stacked(
        self, row: Callable[[Tensor], Tensor], count: int, width: int, dtype: str
    ) -> Tensor:
        """Returns the matrix whose row `i` is `row(i)`, filled in place."""

    def shifted(self, matrix: Tensor, diagonal: Tensor) -> Tensor:
        """Returns `matrix + diag(diagonal)`, without a second matrix for the diagonal."""

    def cholesky(self, matrix: Tensor) -> Tensor:
        """Returns the lower Cholesky factor, or NaN if the matrix is not positive definite."""

    def cholesky_solve(self, factor: Tensor, vector: Tensor) -> Tensor:
        """Solves a linear system, given its matrix's lower Cholesky factor."""

    def gram(self, matrix: Tensor, of_rows: bool) -> Tensor:
        """Returns `matrix @ matrix.T` or `matrix.T @ matrix`, without a transposed copy."""

    def matvec(self, matrix: Tensor, vector: Tensor, transposed: bool = False) -> Tensor:
        """Multiplies a vector by a matrix, or by its transpose."""

    def solve(self, matrix: Tensor, vector: Tensor) -> Tensor:
        """Solves a system with any square matrix. It raises nothing if that is singular."""


class StreamReader(Protocol):
    """Reads a dataset.

    Attributes:
        spec: One that all the batches fit, or None on a backend that compiles for each shape.
    """

    spec: Spec

    def iterate(self, ahead: int) -> Iterator[Batch]:
        """Starts a pass, which may read so many batches ahead in the background."""


class Batches(Protocol):
    """Operations on whole batches, whatever their nesting."""

    def map_tensors(self, function: Callable[..., Any], *batches: Batch) -> Batch:
        """Maps a function over the tensors of batches, and leaves None as it is."""

    def leaves(self, batch: Batch) -> list[Tensor]:
        """Returns the tensors of a batch, without None."""

    def to_device(self, arrays: Batch) -> Batch:
        """Copies NumPy arrays, or SciPy's sparse matrices, into tensors."""

    def is_dense(self, batch: Batch) -> bool:
        """Returns whether a batch has no sparse or ragged tensor."""

    def is_numeric(self, leaf: Tensor) -> bool:
        """Returns whether a tensor is dense and holds no text."""

    def to_numpy(self, leaf: Tensor) -> list[np.ndarray]:
        """Returns the arrays that a tensor is made of: one, or more if it is sparse or ragged."""

    def spec_of(self, batch: Batch) -> Spec:
        """Returns the shapes and dtypes of a batch."""

    def loose_spec_of(self, batch: Batch) -> Spec:
        """Returns a spec that fits any number of rows, where the backend has one."""

    def size_in_bytes(self, batch: Batch) -> int:
        """Returns the size of the tensors whose shapes are known."""

    def concatenate(self, batches: list[Batch]) -> Batch:
        """Joins batches along their first axis."""

    def take_rows(self, data: Batch, rows: Tensor) -> Batch:
        """Returns the batch made of some rows of each tensor."""

    def first_non_finite(self, batch: Batch) -> int | None:
        """Returns a row that holds a NaN or an infinity, if there is one."""

    def can_pack(self, spec: Spec) -> bool:
        """Returns whether `pack` takes batches of this spec."""

    def pack(self, batches: list[Batch]) -> tuple[Batch, Spec]:
        """Stores batches of any shapes as the rows of tables. Returns those, and their spec."""

    def unpack(self, row: Batch, spec: Spec) -> Batch:
        """Returns the batch of that spec which one row of packed tables holds."""

    def from_stream(self, batch: Any) -> Batch:
        """Converts a batch that a generator or a `PyDataset` gave, as `stream_reader` would."""

    def stream_reader(self, adapter: Any) -> StreamReader:
        """Returns a reader for one of Keras's adapters of a dataset or a generator."""

    def chunks_of(self, dataset: Any) -> Any:
        """Wraps a recipe's `tf.data.Dataset` as a `tensorflow.streams.Chunks`."""


class Loop(Protocol):
    """A step that is compiled to run many times in one call.

    Attributes:
        plan: How it runs. XLA's refusal changes this to "graph" at the first call.
        variables: The handles of all the variables that the step uses, in a repeatable order.
        steps_per_call: The most steps in one call, or None if the caller may choose.
    """

    plan: Plan
    variables: list[Any]
    steps_per_call: int | None

    def run(
        self, data: Batch, rows: Tensor, start: int, stop: int, plan: Plan | None = None
    ) -> LoopResult:
        """Runs step `i` on the rows `rows[i]` of the data, for `i` from `start` up to `stop`."""

    def restore(self, backup: list[Tensor]) -> None:
        """Undoes the call that returned `backup`."""

    def compilation(self, data: Batch, rows: Tensor) -> Callable[[], object] | None:
        """Returns any work that another thread can do before the first call."""


class Compiler(Protocol):
    """Turns steps and functions into fast code."""

    def loop(self, spec: LoopSpec) -> Loop:
        """Traces a step."""

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a faster version of a function, for inputs of any length."""

    def overrides_step(self, model: keras.Model, name: str) -> bool:
        """Returns whether the model replaces any part of Keras's "train_step" or "test_step"."""

    def call_keras_step(
        self, model: keras.Model, method: Callable[..., Any], batch: Batch, trains: bool
    ) -> Logs:
        """Calls a `train_step` or `test_step` that is written for this backend, as a `Step`."""

    def as_keras_step(
        self, model: keras.Model, step: Step, rows: int | None, *arguments: Any
    ) -> Any:
        """Runs a `Step` with the arguments and the result of this backend's `train_step`."""

    def apply_gradients(
        self, optimizer: keras.Optimizer, gradients: list[Tensor | None], weights: list[Any]
    ) -> None:
        """Calls `optimizer.apply` from inside a step."""

    def load_saved_model(self, path: str) -> Callable[..., Any]:
        """Returns the `serve` function of a TensorFlow SavedModel."""


class Devices(Protocol):
    """The hardware, and the replicas and workers of a strategy."""

    def create_strategy(self, kind: str, **arguments: Any) -> Strategy:
        """Sets up "mirrored", "multi_worker" or "tpu". Raises ValueError with the way out."""

    def strategy_of(self, model: keras.Model) -> Strategy:
        """Returns the strategy that the model was made under, or None."""

    def strategy_holding(self, variables: Sequence[keras.Variable]) -> Strategy:
        """Returns the strategy that the variables were made under, or None."""

    def scope(self, strategy: Strategy) -> AbstractContextManager[Any]:
        """Returns a context in which new variables belong to the strategy."""

    def replicas(self, strategy: Strategy) -> int:
        """Returns how many replicas there are on all workers together."""

    def workers(self, strategy: Strategy) -> int:
        """Returns how many processes take part."""

    def is_chief(self, strategy: Strategy) -> bool:
        """Returns whether this is the process that writes the results."""

    def from_chief(self, strategy: Strategy, content: bytes) -> bytes:
        """Returns the chief's bytes on every worker. All of them must call it together."""

    def translate_worker_errors(self, strategy: Strategy) -> AbstractContextManager[None]:
        """Returns a context in which the loss of another worker raises `WorkerError`."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Returns whether an error says that a tensor did not fit in memory."""

    def read(self, handle: Any) -> np.ndarray:
        """Returns a variable's value, without any exchange between workers."""

    def write(self, handle: Any, value: Any) -> None:
        """Assigns a variable, without any exchange between workers."""

    def on_cpu(self) -> AbstractContextManager[Any]:
        """Returns a context in which variables and operations are placed on the CPU."""

    def accelerators(self) -> list[str]:
        """Returns the name of each GPU or TPU."""

    def versions(self) -> dict[str, str]:
        """Returns the backend's version by its package name."""

    def threads(self) -> int:
        """Returns how many threads one operation may use."""

    def set_threads(self, count: int) -> None:
        """Sets that for the whole process. Raises RuntimeError once the backend has started."""

    def enable_float64(self) -> None:
        """Allows float64 tensors in the whole process, where the backend does not by default."""
