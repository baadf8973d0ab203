"""`minimize` and `least_squares`: the optimizers on a function of the user's own."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from .. import backend, checks
from ..backend import Tensor
from ..objective import FunctionObjective, ResidualObjective
from ..optimizers import LBFGS, LevenbergMarquardt
from . import hooks
from .fit import fit
from .history import History, Status
from .problem import Problem, measure
from .steps import second_order


@dataclass(frozen=True)
class Result:
    """How a minimisation ended. The variables themselves hold the solution.

    Attributes:
        loss: The loss at the variables as they now are.
        evaluations: How often the loss and its gradient were computed.
        history: The loss of each step: after it for a second-order optimizer, and before it for
            a first-order one.
        terms: From `least_squares`, the mean square of each named term, without its weight.
    """

    loss: float
    status: Status
    message: str
    steps: int
    evaluations: int
    history: list[float] = field(repr=False)
    terms: dict[str, float] = field(default_factory=dict)


def minimize(
    loss_fn: Callable[[], Tensor],
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer | None = None,
    steps: int = 1000,
    **options: Any,
) -> Result:
    """Minimises `loss_fn()` over `variables`, which it updates in place.

    The function is traced, so Python's and NumPy's values in it are fixed. What should change
    during the run belongs in other `keras.Variable`s, which `resample` assigns.

    Args:
        optimizer: Of any order; `LBFGS` by default.
        steps: The most steps to take.
        resample: Called after every `resample_every` steps, and sooner if a second-order
            optimizer can do no more on the present points. If it takes an argument, that is
            the number of steps so far.
        options: Also `callbacks`, `verbose`, `jit_compile`, `checkpoint_dir` and
            `checkpoint_every` as in `fit`, where an epoch is one step, and `run_eagerly`.
    """
    unknowns = _checked(variables)
    problem = Problem(lambda: FunctionObjective(loss_fn, unknowns), unknowns)
    return _solve(problem, lambda: optimizer or LBFGS(), steps, **options)


def least_squares(
    residual_fn: Callable[[], Tensor | Mapping[str, Tensor]],
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer | None = None,
    steps: int = 100,
    *,
    weights: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """As `minimize`, for the sum over named terms of weight times mean square.

    Args:
        residual_fn: Returns a tensor of residuals, or a dict of them by name.
        optimizer: Of any order; `LevenbergMarquardt` by default.
        weights: A number or a `keras.Variable` for any of the names; 1 for the others.
    """
    unknowns = _checked(variables)
    problem = Problem(lambda: ResidualObjective(residual_fn, unknowns, weights or {}), unknowns)
    return _solve(problem, lambda: optimizer or LevenbergMarquardt(), steps, **options)


def _checked(variables: Any) -> list[keras.Variable]:
    unknowns = list({id(v): v for v in keras.tree.flatten(variables)}.values())
    if not unknowns or not all(isinstance(v, keras.Variable) for v in unknowns):
        raise TypeError(
            "`variables` must be `keras.Variable`s, such as `model.trainable_weights`, but is "
            f"{variables!r:.100}."
        )
    return unknowns


def fit_problem(
    problem: Problem,
    steps: int,
    *,
    resample: Callable[..., object] | None = None,
    resample_every: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int = 0,
    seed: int = 0,
    **options: Any,
) -> History:
    if (resample is None) != (resample_every is None):
        raise ValueError("Give both `resample` and `resample_every`, or neither.")
    if resample is not None:
        parameters = inspect.signature(resample).parameters.values()
        counts = any(p.default is p.empty for p in parameters)
        act = resample if counts else lambda step: resample()
        callbacks = [
            *callbacks,
            hooks.Periodic(checks.integer("resample_every", resample_every), act),
        ]
    return fit(
        problem,
        np.zeros(1),
        epochs=steps,
        callbacks=callbacks,
        verbose=verbose,
        seed=seed,
        **options,
    )


def _solve(
    problem: Problem,
    optimizer: Callable[[], keras.Optimizer],
    steps: int,
    run_eagerly: bool = False,
    **options: Any,
) -> Result:
    known = {"resample", "resample_every", "callbacks", "verbose", "jit_compile"}
    for name in options.keys() - known - {"checkpoint_dir", "checkpoint_every"}:
        raise TypeError(f"There is no argument `{name}`.")
    with backend.compiler().scope(backend.compiler().strategy_of(problem)):
        problem.compile(optimizer(), run_eagerly=run_eagerly, auto_scale_loss=False)
    before = _evaluations(problem)
    history = fit_problem(problem, checks.integer("steps", steps, at_least=0), **options)
    losses = history.history.get("loss", [])
    loss, terms = measure(problem.objective())
    evaluations = _evaluations(problem) - before if second_order(problem) else len(losses)
    return Result(loss, history.status, history.message, len(losses), evaluations, losses, terms)


def _evaluations(problem: Problem) -> int:
    optimizer = second_order(problem)
    return int(optimizer.evaluations.numpy()) if optimizer and optimizer.built else 0
