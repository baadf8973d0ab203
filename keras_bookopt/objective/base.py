"""The base of all objectives: a loss as a function of one flat vector, and its derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from .. import backend
from ..backend import Tensor, tensors
from ..backend.scopes import VariableScope
from ..layers.masks import rows_from
from ..support import hashes, memory


class Point(NamedTuple):
    """The result of evaluating an objective.

    Attributes:
        w: The flat weights.
        f: The loss there.
        g: Its gradient.
        state: The new values that the evaluation would give the objective's `changed` variables.
    """

    w: Tensor
    f: Tensor
    g: Tensor
    state: list[Tensor]


class CurvatureMatrix(NamedTuple):
    """The matrix `dense + rows' rows + diag(diagonal)`. One of `dense` and `rows` is None."""

    dense: Tensor
    rows: Tensor
    diagonal: Tensor


def widest_dtype(weights: Sequence[Any]) -> str:
    return "float64" if any(weight.dtype == "float64" for weight in weights) else "float32"


def _fingerprint(values: list[Tensor]) -> Tensor:
    return hashes.fingerprint(list(map(tensors.words_of, values)))


def stacked(row: Callable[[Tensor], Tensor], count: int, width: int, dtype: str) -> Tensor:
    """Returns the matrix whose row `i` is `row(e_i)`, for the unit vectors `e_i`."""

    def of_index(i: Tensor) -> Tensor:
        return row(ops.cast(ops.equal(ops.arange(count, dtype="int32"), i), dtype))

    return backend.calculus.stacked(of_index, count, width, dtype)


class Objective:
    """A loss as a function of one flat vector. Evaluating it changes no variable.

    So every trial of a step meets the same dropout masks, and only the trial that is committed
    moves batch-norm statistics and metrics. A subclass writes `loss`.
    """

    refuses_narrow_loss = True
    """Whether float64 weights need a float64 loss. A model is checked before its first step."""

    def __init__(self, weights: Sequence[keras.Variable], batch: Any = ()) -> None:
        self.weights, self.batch = list(weights), batch
        self.dtype = widest_dtype(self.weights)
        self._sizes = [math.prod(weight.shape) for weight in self.weights]
        self.size = sum(self._sizes)
        self.changed: list[keras.Variable] = []
        """The variables that `Point.state` holds new values for."""
        self.metrics: Sequence[keras.Variable] = ()
        self.ignored: Sequence[keras.Variable] = ()
        """Variables that an evaluation reads, though the loss does not depend on them."""
        self._calculus = backend.calculus

    def loss(self, batch: Any) -> Tensor:
        """Returns the loss, from the variables as the open `VariableScope` shows them."""
        raise NotImplementedError

    def observe(self, batch: Any) -> Tensor:
        """Returns the loss, and also updates whatever a training step records, such as metrics."""
        return self.loss(batch)

    def measure(self) -> tuple[float, dict[str, float]]:
        """Returns the loss and the mean square of any named terms, at the present weights."""
        with VariableScope():
            return np.asarray(self.loss(self.batch)).item(), {}

    def gauss_newton(self, w: Tensor) -> CurvatureMatrix:
        """Returns the Gauss-Newton approximation of the Hessian."""
        raise ValueError(
            "LevenbergMarquardt needs residuals. Use `least_squares`, or for a general loss "
            "another optimizer, such as SSBroyden."
        )

    def flatten(self, pieces: Sequence[Tensor | None]) -> Tensor:
        """Joins a tensor for each weight into one vector. None stands for zeros."""
        return ops.concatenate(
            [
                ops.zeros((n,), self.dtype)
                if p is None
                else ops.cast(ops.reshape(p, (n,)), self.dtype)
                for p, n in zip(pieces, self._sizes, strict=True)
            ]
        )

    def unflatten(self, w: Tensor) -> list[Tensor]:
        """Splits a vector into a tensor for each weight."""
        pieces, start = [], 0
        for weight, n in zip(self.weights, self._sizes, strict=True):
            pieces.append(ops.cast(ops.reshape(w[start : start + n], weight.shape), weight.dtype))
            start += n
        return pieces

    def current(self) -> Tensor:
        """Returns the weights' present values as one vector."""
        return self.flatten([weight.value for weight in self.weights])

    def commit(self, point: Point, is_finite: Tensor) -> None:
        """Assigns a point's weights and state. If it is not finite, only metrics get new state."""
        for weight, value in zip(self.weights, self.unflatten(point.w), strict=True):
            weight.assign(value)
        metrics = {id(variable) for variable in self.metrics}
        for variable, value in zip(self.changed, point.state, strict=True):
            variable.assign(
                value
                if id(variable) in metrics
                else ops.where(is_finite, value, tensors.read(variable))
            )

    def scope(self, pieces: Sequence[Tensor], others: Any = ()) -> VariableScope:
        """Returns a scope in which the weights, and any `(variable, value)` pairs, are as given."""
        return VariableScope([*zip(self.weights, pieces, strict=True), *others])

    def fold_over_chunks(self, function: Callable[..., Any], total: Any) -> Any:
        """Folds `function(total, chunk, first_row, share)` over the chunks of the batch.

        `share` is the chunk's fraction of the rows. A whole batch has None as its first row.
        """
        return function(total, self.batch, None, 1)

    def evaluate(self, w: Tensor) -> Point:
        """Returns the loss and its gradient at the flat weights `w`."""

        def add(total: Any, batch: Any, first_row: Tensor, share: Tensor) -> Any:
            def loss(pieces: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
                with (
                    self.scope(pieces, self._metrics_so_far(total[2])) as scope,
                    rows_from(first_row),
                ):
                    value = self.observe(batch)
                self.changed = scope.assigned
                return value, [scope.get_current_value(v) for v in self.changed]

            f, state, gradients = self._calculus.pull_back(loss, self.unflatten(w))
            self.check(f, gradients)
            f, g = ops.cast(ops.reshape(f, ()), self.dtype), self.flatten(gradients)
            if first_row is None:
                return f, g, state
            return total[0] + share * f, total[1] + share * g, state

        zero = ops.zeros((), self.dtype)
        f, g, state = self.fold_over_chunks(add, (zero, ops.zeros_like(w), None))
        return Point(w, self._calculus.nan_if_bad_index(f), self.average_over_replicas(g), state)

    def average_over_replicas(self, derivative: Tensor) -> Tensor:
        """Averages this replica's derivative with the others', if there are any."""
        return derivative

    def _metrics_so_far(self, state: list[Tensor] | None) -> list[tuple[keras.Variable, Tensor]]:
        """One chunk hands its metrics on to the next, but not the state of its random seeds."""
        metrics = {id(variable) for variable in self.metrics}
        pairs = zip(self.changed, state, strict=True) if state else ()
        return [(variable, value) for variable, value in pairs if id(variable) in metrics]

    def check(self, f: Tensor, gradients: list[Tensor | None]) -> None:
        """Raises ValueError for a loss that can't be minimised."""
        if math.prod(f.shape) != 1:
            raise ValueError(f"The loss must be one number, but has shape {tuple(f.shape)}.")
        if all(g is None for g in gradients):
            raise ValueError(
                "The loss does not depend on the variables. Compute it from them inside the "
                "function, with `keras.ops` or TensorFlow and not with NumPy."
            )
        narrow = self.dtype == "float64" and keras.backend.standardize_dtype(f.dtype) != "float64"
        if narrow and self.refuses_narrow_loss:
            raise ValueError(
                "The weights are float64 but the loss is not, which would end progress early. "
                "Call `keras_bookopt.use_float64()` before building and compiling the model."
            )

    def hessian_product(self, w: Tensor, v: Tensor) -> Tensor:
        """Returns the Hessian at `w` times the vector `v`."""

        def add(total: Tensor, batch: Any, first_row: Tensor, share: Tensor) -> Tensor:
            def gradient(pieces: list[Tensor]) -> tuple[Tensor, None]:
                loss = self.function_of_weights(self.loss, batch, first_row)
                return self.flatten(self._calculus.pull_back(loss, pieces)[2]), None

            product = self._calculus.pull_back(gradient, self.unflatten(w), v)[2]
            return total + share * self.flatten(product)

        return self.average_over_replicas(self.fold_over_chunks(add, ops.zeros_like(w)))

    def hessian(self, w: Tensor) -> Tensor:
        return stacked(lambda e: self.hessian_product(w, e), self.size, self.size, self.dtype)

    def function_of_weights(
        self, function: Callable[[Any], Tensor], batch: Any, first_row: Tensor = None
    ) -> Callable[[list[Tensor]], tuple[Tensor, None]]:
        """Turns a function of a batch into a function of the weights, as `pull_back` takes it."""

        def call(pieces: list[Tensor]) -> tuple[Tensor, None]:
            with self.scope(pieces), rows_from(first_row):
                return function(batch), None

        return call

    def jacobian(self, w: Tensor, function: Callable[[Any], Tensor], length: int) -> Tensor:
        """Returns a vector's Jacobian, in a pass for each weight or entry, whichever are fewer."""
        memory.require(
            2 * length * self.size,
            self.dtype,
            f"The Jacobian of {length:,} residuals and {self.size:,} weights",
            "Use fewer rows in a batch, or SSBroyden or LBFGS.",
        )
        pull_back, vector = self._calculus.pull_back, self.function_of_weights(function, self.batch)

        def transposed(cotangents: list[Tensor]) -> tuple[Tensor, None]:
            return self.flatten(pull_back(vector, self.unflatten(w), cotangents[0])[2]), None

        if length <= self.size:
            return stacked(lambda e: transposed([e])[0], length, self.size, self.dtype)
        # The transposed product is linear, so its own gradient is the product with the Jacobian.
        zero = [ops.zeros((length,), self.dtype)]
        columns = stacked(
            lambda e: pull_back(transposed, zero, e)[2][0], self.size, length, self.dtype
        )
        return ops.transpose(columns)

    def curvature_from(self, jacobian: Tensor, diagonal: Tensor) -> CurvatureMatrix:
        """Returns `J'J + diag(diagonal)` in the form that leads to the smaller linear system."""
        if jacobian.shape[0] < self.size:
            return CurvatureMatrix(None, jacobian, diagonal)
        return CurvatureMatrix(self._calculus.gram(jacobian, of_rows=False), None, diagonal)

    def traced(self) -> tuple[Callable[[Tensor], Point], Callable[[Tensor], Tensor], bool]:
        """Traces `evaluate` once for all the trials of a step.

        Returns:
            The traced function, a function that hashes the weights together with everything else
            that the loss reads, and whether that hash is known to cover everything.
        """
        traced = self._calculus.trace(self.evaluate, self.current())
        if traced.draws_random_numbers:
            raise ValueError(
                "The loss draws new random numbers at each call, so two trials can't be compared. "
                "Draw them with `keras.random` and a `SeedGenerator`, or through `resample`."
            )
        leaves = [leaf for leaf in keras.tree.flatten(self.batch) if leaf is not None]
        numeric = [leaf for leaf in leaves if backend.batches.is_numeric(leaf)]
        ignored = {id(tensors.handle(variable)) for variable in [*self.ignored, *self.weights]}
        read = [v for v in traced.variables or self.known_inputs() if id(v) not in ignored]
        # Hashed now, before a commit changes them.
        others = _fingerprint([ops.zeros((), "int32"), *read, *numeric])
        complete = traced.variables is not None and len(numeric) == len(leaves)
        return traced.function, lambda w: _fingerprint([w, others]), complete

    def known_inputs(self) -> list[Any]:
        """Returns the variables that the loss is known to read, where no trace can list them."""
        return []
