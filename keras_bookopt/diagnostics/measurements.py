"""Takes every measurement that the findings and the plots rest on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from .. import backend
from ..objective import independence
from ..objective.surface import Surface, count_rows, norm, rows_between
from ..optimizers.second_order.driver import SecondOrderOptimizer
from . import lanczos, layer_statistics

MOST_ROWS = 4096
"""Of those that are drawn. The gradient's noise is measured on batches of them."""

# The sample for the Hessian, and the number of its products, shrink as the model grows.
_SAMPLE_ROWS = 1024
_SAMPLE_WORK = 1 << 30
_TOTAL_WORK = 1 << 35
_POINTS = 13


class Pace(NamedTuple):
    """How the optimizer steps. `rate` is None for a second-order one."""

    rate: float | None
    momentum: float
    adaptive: bool
    clips: bool
    steps_taken: int


class Line(NamedTuple):
    places: np.ndarray
    losses: np.ndarray
    gradient_norms: np.ndarray


class Noise(NamedTuple):
    """Of the gradients of batches of the training size.

    Attributes:
        batch_needed: The batch size at which their noise equals their mean (section 8.1.3).
        floor: What that noise adds to the loss once training has settled.
        loss_after_spike: The loss after a plain step along the largest of them.
    """

    norms: np.ndarray
    batch_needed: float
    floor: float
    loss_after_spike: float


@dataclass
class Measurements:
    """Those of curvature are None where the loss or its gradient is not finite."""

    rows: int
    batch_size: int
    pace: Pace
    loss: float
    gg: float
    inner_gradient: float
    """The gradient's norm without the last bias, which can learn even where nothing else does."""
    weight_norm: float
    input_spread: float
    """The largest root mean square of an input column, over the smallest."""
    layers: list[keras.Layer]
    flows: list[layer_statistics.Flow]
    units: list[layer_statistics.Units]
    training: layer_statistics.Score
    validation: layer_statistics.Score | None
    loss_by_batch_statistics: float | None
    ghg: float | None = None
    spectrum: lanczos.Spectrum | None = None
    along_gradient: Line | None = None
    from_start: Line | None = None
    noise: Noise | None = None
    loss_after_step: float = field(default=np.nan)

    @property
    def learnt(self) -> float:
        """How much of a constant prediction's loss the model has removed."""
        loss = min(self.training.loss, self.loss_by_batch_statistics or np.inf)
        return 1 - loss / self.training.constant if self.training.constant > 0 else 1.0


def pace_of(optimizer: Any) -> Pace:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer is None or isinstance(optimizer, SecondOrderOptimizer):
        return Pace(None, 0, False, False, int(optimizer.iterations.numpy()) if optimizer else 0)
    name, momentum = type(optimizer).__name__, getattr(optimizer, "momentum", 0)
    momentum = momentum(optimizer.iterations) if callable(momentum) else momentum
    return Pace(
        float(np.asarray(optimizer.learning_rate)),
        0 if name == "AveragedMomentum" else float(momentum),
        name not in ("SGD", "Momentum", "AveragedMomentum", "Nesterov"),
        bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue),
        int(np.asarray(optimizer.iterations)),
    )


def measure(
    model: keras.Model,
    pool: Any,
    validation: Any,
    batch_size: int,
    initial: Sequence[Any] | None,
    seed: int,
) -> Measurements:
    surface = Surface(model, rows_between(pool, 0, 2))
    w = surface.weights()
    per_row = len(w) + independence.bytes_per_row(model, rows_between(pool, 0, 2)) * 4
    sample = rows_between(pool, 0, int(np.clip(_SAMPLE_WORK // per_row, 32, _SAMPLE_ROWS)))
    rows = count_rows(sample)
    loss, g = surface.at(w, sample)
    last = surface.objective.weights[-1]
    bias = last.shape[0] if len(last.shape) == 1 and len(surface.objective.weights) > 1 else 0
    normed = any(_has_learnt_statistics(layer) for layer in layer_statistics.leaves(model))
    found = Measurements(
        rows,
        batch_size,
        pace_of(model.optimizer),
        loss,
        norm(g) ** 2,
        norm(g[: len(g) - bias]),
        norm(w),
        _input_spread(model, sample),
        layer_statistics.in_call_order(model, rows_between(pool, 0, 2)),
        layer_statistics.flows(model, sample, g),
        layer_statistics.idle_units(model, sample),
        layer_statistics.score(model, sample),
        validation and layer_statistics.score(model, rows_between(validation, 0, max(rows, 256))),
        layer_statistics.score(model, sample, batch_statistics=True).loss if normed else None,
    )
    if not np.isfinite(loss + found.gg):
        return found
    found.ghg = surface.along_gradient(w, g, sample)[1]
    start = np.random.default_rng(seed).standard_normal(len(w)).astype(w.dtype)
    products = int(np.clip(_TOTAL_WORK // (per_row * rows), 24, 300))
    found.spectrum = lanczos.spectrum(lambda v: surface.product(w, v, sample), start, products)
    _walk(found, surface, sample, w, g)
    pieces = layer_statistics.initial_weights(model) if initial is None else initial
    origin = np.concatenate([np.ravel(piece) for piece in pieces]).astype(w.dtype)
    if (origin != w).any():
        found.from_start = _line(surface, sample, origin, w - origin, np.linspace(0, 1.2, _POINTS))
    if found.pace.rate is not None and count_rows(pool) >= 4 * batch_size:
        most = int(np.clip(8 * _SAMPLE_WORK // (per_row * batch_size), 8, 256))
        found.noise = _noise(found, surface, pool, sample, w, most)
    return found


def _has_learnt_statistics(layer: keras.Layer) -> bool:
    return (
        isinstance(layer, layer_statistics.NORMS)
        and layer.trainable
        and layer.moving_mean.numpy().any()
    )


def _input_spread(model: keras.Model, batch: Any) -> float:
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    scaled = any(type(x).__name__ in ("Standardize", "Normalization") for x in model.layers)
    if scaled or keras.tree.is_nested(x) or len(x.shape) != 2:
        return 1.0
    if not backend.batches.is_numeric(x) or "float" not in str(x.dtype):
        return 1.0
    sizes = np.sqrt(np.square(np.asarray(x, float)).mean(axis=0))
    return float(sizes.max() / min(np.median(sizes[sizes > 0]), 1)) if sizes.any() else 1.0


def _line(surface: Surface, batch: Any, origin: Any, direction: Any, places: np.ndarray) -> Line:
    points = (surface.at(origin + float(place) * direction, batch) for place in places)
    losses, norms = zip(*((f, norm(g)) for f, g in points), strict=True)
    return Line(places, np.array(losses), np.array(norms))


def _walk(found: Measurements, surface: Surface, batch: Any, w: Any, g: Any) -> None:
    """Along the gradient, over lengths around both the optimizer's and the best one."""
    if not found.gg:
        return
    rate = found.pace.rate
    best = found.gg / found.ghg if found.ghg and found.ghg > 0 else abs(found.loss) / found.gg
    marks = [best or 1.0] + ([rate] if rate and not found.pace.adaptive else [])
    places = np.geomspace(min(marks) / 30, max(marks) * 4, _POINTS)
    found.along_gradient = _line(surface, batch, w, -g.astype(np.float64), places)
    if rate:
        # An adaptive method's first step has the length of its rate in every weight.
        step = np.sign(g) if found.pace.adaptive else g
        found.loss_after_step = surface.at(w - rate * step, batch)[0]


def _noise(
    found: Measurements, surface: Surface, pool: Any, sample: Any, w: Any, most: int
) -> Noise:
    size, pace = found.batch_size, found.pace
    count = min(count_rows(pool) // size, most)
    total, squares, norms, spike = np.zeros(len(w)), np.zeros(len(w)), [], w * 0
    for start in range(0, count * size, size):
        g = surface.at(w, rows_between(pool, start, start + size))[1]
        total += g
        squares += np.square(g, dtype=np.float64)
        norms.append(norm(g))
        spike = g if norms[-1] >= max(norms) else spike
    variance = np.maximum(squares - total**2 / count, 0) / (count - 1)
    # The mean of a few batches has noise of its own, which also bounds what can be told from it.
    signal = max(norm(total / count) ** 2 - variance.sum() / count, variance.sum() / count / 4)
    rate = (pace.rate or 0) / (1 - pace.momentum)
    floor = rate * (np.sqrt(variance) if pace.adaptive else variance).sum() / 4
    # To an adaptive method, a spike is large against the gradients that it has seen.
    step = np.sign(spike) * 3 if pace.adaptive else spike
    after = surface.at(w - rate * step, sample)[0]
    return Noise(np.array(norms), size * variance.sum() / signal if signal else 0, floor, after)
