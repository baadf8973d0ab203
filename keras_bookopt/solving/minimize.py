"""`minimize` and `least_squares`: the optimizers on a function of the user's own."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras

from .. import backend
from ..backend import Tensor
from ..callbacks.history import Status
from ..objective import FunctionObjective, Objective, ResidualObjective
from ..optimizers import LBFGS, LevenbergMarquardt
from ..support import checks
from ..training.callback_needs import Resampler
from ..training.session import TrainingOptions, say_if_nothing_was_trained, train_task
from ..training.sources import NoData
from .function_task import FunctionTask


@dataclass(frozen=True)
class Result:
    """How a minimisation ended. The variables themselves hold the solution.

    Attributes:
        loss: The loss at the variables as they now are.
        status: Why it ended, such as "converged" or "max_steps".
        message: The same as a sentence.
        steps: How many steps were taken, with any spent waiting for a callback to change the loss.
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
    *,
    resample: Callable[..., object] | None = None,
    resample_every: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int = 0,
    jit_compile: bool | str = "auto",
    run_eagerly: bool = False,
    checkpoint_dir: str | Path | None = None,
    checkpoint_every: float | None = None,
) -> Result:
    """Minimises `loss_fn()` over `variables`, which it updates in place.

    The function is traced once in each call, which fixes the Python and NumPy values in it. What
    should change during the run belongs in other `keras.Variable`s, which `resample` assigns.

    Args:
        loss_fn: Computes one number from the variables, with `keras.ops` or the backend's own.
        variables: The `keras.Variable`s to change, such as `model.trainable_weights`.
        optimizer: Of any order. `LBFGS` by default.
        steps: The most steps to take.
        resample: Is called after every `resample_every` steps, and sooner if a second-order
            optimizer can do no more on the present points. If it takes an argument, that is
            the number of steps so far.
        resample_every: How many steps lie between two calls of `resample`.
        callbacks: As in `fit`, where an epoch is one step.
        verbose: 0 for silence, or 2 for a line each step.
        jit_compile: True for XLA, False for a plain graph, or "auto".
        run_eagerly: Whether to run the function as plain Python, for debugging.
        checkpoint_dir: Where to keep checkpoints. The same call again resumes from them.
        checkpoint_every: Seconds between checkpoints. By default 10.

    Returns:
        A `Result`, whose `status` says whether it converged.

    Example:
        >>> w = keras.Variable([0.0, 0.0], dtype="float64")
        >>> result = bookopt.minimize(lambda: keras.ops.sum((w - 3) ** 2), [w])
        >>> result.status, w.numpy().round(6)
        ('converged', array([3., 3.]))
    """
    unknowns = _checked_variables(variables)
    options = TrainingOptions(
        epochs=checks.integer("steps", steps, at_least=0),
        callbacks=[*keras.tree.flatten(callbacks or []), *resamplers(resample, resample_every)],
        verbose=verbose,
        seed=0,
        jit_compile=jit_compile,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
    )
    return _solve(
        lambda: FunctionObjective(loss_fn, unknowns), optimizer, LBFGS, run_eagerly, options
    )


def least_squares(
    residual_fn: Callable[[], Tensor | Mapping[str, Tensor]],
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer | None = None,
    steps: int = 100,
    *,
    weights: Mapping[str, Any] | None = None,
    resample: Callable[..., object] | None = None,
    resample_every: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int = 0,
    jit_compile: bool | str = "auto",
    run_eagerly: bool = False,
    checkpoint_dir: str | Path | None = None,
    checkpoint_every: float | None = None,
) -> Result:
    """Minimises the sum, over named terms of residuals, of weight times mean square.

    Args:
        residual_fn: Returns a tensor of residuals, or a dict of such tensors by name.
        variables: The `keras.Variable`s to change. They are updated in place.
        optimizer: Of any order. `LevenbergMarquardt` by default.
        steps: The most steps to take.
        weights: A number or a `keras.Variable` for any of the names. The others get 1.
        resample, resample_every, callbacks, verbose, jit_compile, run_eagerly, checkpoint_dir,
            checkpoint_every: As in `minimize`.

    Returns:
        A `Result`, with the mean square of each term in `terms`.

    Example:
        >>> t = np.linspace(0, 1, 20)
        >>> rate = keras.Variable(1.0, dtype="float64")
        >>> seen = np.exp(-2 * t)
        >>> result = bookopt.least_squares(lambda: keras.ops.exp(-rate * t) - seen, [rate])
        >>> round(float(rate.numpy()), 6)
        2.0
    """
    unknowns = _checked_variables(variables)
    options = TrainingOptions(
        epochs=checks.integer("steps", steps, at_least=0),
        callbacks=[*keras.tree.flatten(callbacks or []), *resamplers(resample, resample_every)],
        verbose=verbose,
        seed=0,
        jit_compile=jit_compile,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
    )

    def objective() -> Objective:
        return ResidualObjective(residual_fn, unknowns, weights or {})

    return _solve(objective, optimizer, LevenbergMarquardt, run_eagerly, options)


def resamplers(resample: Callable[..., object] | None, every: int | None) -> list[Resampler]:
    """Returns the callback that calls `resample` every so many steps, or none."""
    if (resample is None) != (every is None):
        raise ValueError("Give both `resample` and `resample_every`, or neither.")
    if resample is None:
        return []
    takes_step = any(p.default is p.empty for p in inspect.signature(resample).parameters.values())
    every = checks.integer("resample_every", every)
    without_step = functools.wraps(resample)(lambda step: resample())
    return [Resampler(every, resample if takes_step else without_step)]


def _checked_variables(variables: Any) -> list[keras.Variable]:
    unknowns = list({id(v): v for v in keras.tree.flatten(variables)}.values())
    if not unknowns or not all(isinstance(v, keras.Variable) for v in unknowns):
        raise TypeError(
            "`variables` must be `keras.Variable`s, such as `model.trainable_weights`, but is "
            f"{variables!r:.100}."
        )
    return unknowns


def _solve(
    objective: Callable[[], Objective],
    optimizer: keras.Optimizer | None,
    default_optimizer: type[keras.Optimizer],
    run_eagerly: bool,
    options: TrainingOptions,
) -> Result:
    unknowns = objective().weights
    with backend.devices.scope(backend.devices.strategy_holding(unknowns)):
        optimizer = keras.optimizers.get(optimizer or default_optimizer())
    task = FunctionTask(objective, unknowns, optimizer, run_eagerly)
    evaluations_before = _evaluations(task)
    history = train_task(task, NoData(), None, options)
    say_if_nothing_was_trained(history, options)
    losses = history.history.get("loss", [])
    loss, terms = objective().measure()
    evaluations = _evaluations(task) - evaluations_before if task.second_order else len(losses)
    return Result(loss, history.status, history.message, len(losses), evaluations, losses, terms)


def _evaluations(task: FunctionTask) -> int:
    optimizer = task.second_order
    return int(optimizer.evaluations.numpy()) if optimizer and optimizer.built else 0
