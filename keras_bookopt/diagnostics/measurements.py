"""Takes every measurement that the findings and the plots rest on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from .. import backend
from ..backend.scopes import VariableScope
from ..layers.standardize import Standardize
from ..objective import independence
from ..objective.surface import Surface, count_rows, norm, rows_between
from . import lanczos, layer_statistics, optimizer_settings, scores
from .layer_statistics import InactiveUnits, LayerGradient
from .optimizer_settings import OptimizerSettings
from .scores import NEARLY_PERFECT, Score
from .trials import FULL_TRIAL_STEPS, RateSearch, TrialTrainer

MAX_ROWS = 4096
"""How many training rows are drawn. The gradient's noise and the trials use batches of them."""

# Everything else is measured on a sample of those rows. The sample, the number of Hessian
# products and the length of a trial shrink as the model grows, to stay within these amounts of
# work, which are counted in rows times the cost of a row.
_MAX_SAMPLE_ROWS = 1024
_SAMPLE_WORK = 1 << 30
_HESSIAN_WORK = 1 << 35
_TRIAL_WORK = 1 << 33

_POINTS_ON_A_LINE = 13


class LossProfile(NamedTuple):
    """The loss and the gradient's norm at some positions on a straight line through the weights."""

    positions: np.ndarray
    losses: np.ndarray
    gradient_norms: np.ndarray


class GradientNoise(NamedTuple):
    """How the gradient varies between batches of the training size.

    Attributes:
        norms: The norm of each batch's gradient.
        critical_batch_size: The size at which the noise equals the mean (section 8.1.3).
        added_loss: What the noise adds to the loss once training has settled.
        loss_after_largest: The loss after one step along the largest of the gradients.
    """

    norms: np.ndarray
    critical_batch_size: float
    added_loss: float
    loss_after_largest: float


@dataclass
class Measurements:
    """What was measured. Those with a default keep it if the loss or its gradient is not finite.

    Attributes:
        rows: The size of the sample of training rows.
        batch_size: The batch size of training.
        optimizer: The optimizer's settings.
        loss: The loss on the sample as training sees it, with dropout and batch statistics.
        gg: The gradient's squared norm, g'g.
        gradient_norm_without_bias: The gradient's norm without the output's bias, which can
            learn even where nothing else does.
        weight_norm: The norm of all the trainable weights.
        input_scale: The largest root mean square of an input column, divided by the median one
            if that is below 1. It is about 1 for standardised inputs.
        layer_gradients: The gradient at each trainable layer.
        inactive_units: The dead or saturated units of each hidden layer.
        training: The score on the sample, in inference.
        validation: The score on the validation data, if there are any.
        loss_with_batch_statistics: The loss in inference if batch norm takes the sample's own
            statistics. None without batch norm, or before it has moving statistics.
        ghg: The curvature along the gradient, g'Hg.
        spectrum: The Hessian's eigenvalues.
        along_gradient: The loss after one plain step, by its learning rate.
        from_initial_weights: The loss from the initial weights (0) to the present ones (1).
        noise: The gradient's noise, if training takes its rows in several batches.
        loss_after_step: The loss after one step at the optimizer's learning rate.
        loss_ignores_predictions: Whether the loss comes from `add_loss` alone. The scores then
            hold the loss at the initial weights in place of a constant prediction's.
        rate_searches: Trials from the present weights, and for a trained model also from its
            initial ones. There are none for a model that is nearly perfect.
    """

    rows: int
    batch_size: int
    optimizer: OptimizerSettings
    loss: float
    gg: float
    gradient_norm_without_bias: float
    weight_norm: float
    input_scale: float
    layer_gradients: list[LayerGradient]
    inactive_units: list[InactiveUnits]
    training: Score
    validation: Score | None
    loss_with_batch_statistics: float | None
    ghg: float | None = None
    spectrum: lanczos.Spectrum | None = None
    along_gradient: LossProfile | None = None
    from_initial_weights: LossProfile | None = None
    noise: GradientNoise | None = None
    loss_after_step: float = math.nan
    loss_ignores_predictions: bool = False
    rate_searches: list[RateSearch] = field(default_factory=list)

    @property
    def is_finite(self) -> bool:
        """Whether the loss and its gradient are both finite."""
        return math.isfinite(self.loss + self.gg)

    @property
    def inference_loss(self) -> float:
        """The loss on the sample in inference, with the better of batch norm's two statistics."""
        return min(self.training.loss, self.loss_with_batch_statistics or math.inf)

    @property
    def improvement(self) -> float:
        """The share of a constant prediction's loss that the model has removed."""
        return self.training.improvement(self.inference_loss)

    @property
    def fits_well(self) -> bool:
        """Whether the loss is under half that of a constant prediction."""
        return self.improvement > 0.5


def measure(
    model: keras.Model,
    training_rows: Any,
    validation_rows: Any,
    batch_size: int,
    initial_weights: Sequence[Any] | None,
    seed: int,
) -> Measurements:
    """Measures a compiled model, and changes neither it nor its optimizer.

    Args:
        model: The model.
        training_rows: One batch of up to `MAX_ROWS` rows, in random order.
        validation_rows: Another such batch, or None.
        batch_size: The batch size of training.
        initial_weights: The trainable weights before training, or None to draw them again.
        seed: For the start of Lanczos's iteration and the batches of the trials.
    """
    example = rows_between(training_rows, 0, 2)
    surface = Surface(model, example)
    w = surface.weights()
    row_cost = len(w) + 4 * independence.bytes_per_row(model, example)
    sample = rows_between(training_rows, 0, _within(_SAMPLE_WORK // row_cost, 32, _MAX_SAMPLE_ROWS))
    loss, g = surface.at(w, sample)
    measured = _measure_in_place(model, sample, validation_rows, batch_size, w, loss, g)
    if not measured.is_finite:
        return measured

    measured.ghg = surface.along_gradient(w, g, sample)[1]
    measured.spectrum = lanczos.spectrum(
        lambda v: surface.product(w, v, sample),
        start=np.random.default_rng(seed).standard_normal(len(w)).astype(w.dtype),
        max_steps=_within(_HESSIAN_WORK // (row_cost * measured.rows), 24, 300),
    )
    if measured.gg:
        _measure_along_gradient(measured, surface, sample, w, g)

    if initial_weights is None:
        initial_weights = layer_statistics.initial_weights(model)
    origin = np.concatenate([np.ravel(weight) for weight in initial_weights]).astype(w.dtype)
    if (origin != w).any():
        positions = np.linspace(0, 1.2, _POINTS_ON_A_LINE)
        measured.from_initial_weights = _profile(surface, sample, origin, w - origin, positions)
    if model.loss is None and measured.training.loss == measured.training.constant_loss:
        _compare_with_initial_weights(measured, model, sample, initial_weights)

    if measured.optimizer.learning_rate is not None and count_rows(training_rows) >= 4 * batch_size:
        batches = _within(8 * _SAMPLE_WORK // (row_cost * batch_size), 8, 256)
        measured.noise = _gradient_noise(measured, surface, training_rows, sample, w, batches)

    if not measured.improvement > NEARLY_PERFECT:
        accumulated = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        size = min(batch_size * accumulated, measured.rows)
        steps = _within(_TRIAL_WORK // (row_cost * size), 30, FULL_TRIAL_STEPS)
        trainer = TrialTrainer(model, training_rows, size, steps, measured.rows, seed)
        measured.rate_searches = _search_rates(measured, trainer, initial_weights)
    return measured


def _within(count: int, lowest: int, highest: int) -> int:
    return max(lowest, min(count, highest))


def _measure_in_place(
    model: keras.Model,
    sample: Any,
    validation_rows: Any,
    batch_size: int,
    w: np.ndarray,
    loss: float,
    g: np.ndarray,
) -> Measurements:
    """Takes the measurements that need only the present weights and their gradient."""
    rows, weights = count_rows(sample), model.trainable_weights
    ends_in_bias = len(weights) > 1 and len(weights[-1].shape) == 1
    without_bias = g[: -weights[-1].shape[0]] if ends_in_bias else g
    validation = loss_with_batch_statistics = None
    if validation_rows is not None:
        validation = scores.score(model, rows_between(validation_rows, 0, max(rows, 256)))
    if any(map(_has_moving_statistics, layer_statistics.leaf_layers(model))):
        loss_with_batch_statistics = scores.score(model, sample, batch_statistics=True).loss
    return Measurements(
        rows=rows,
        batch_size=batch_size,
        optimizer=optimizer_settings.settings_of(model),
        loss=loss,
        gg=norm(g) ** 2,
        gradient_norm_without_bias=norm(without_bias),
        weight_norm=norm(w),
        input_scale=_input_scale(model, sample),
        layer_gradients=layer_statistics.layer_gradients(model, sample, g),
        inactive_units=layer_statistics.inactive_units(model, sample),
        training=scores.score(model, sample),
        validation=validation,
        loss_with_batch_statistics=loss_with_batch_statistics,
    )


def _has_moving_statistics(layer: keras.Layer) -> bool:
    return (
        isinstance(layer, layer_statistics.BATCH_NORMS)
        and layer.trainable
        and layer.moving_mean.numpy().any()
    )


def _input_scale(model: keras.Model, batch: Any) -> float:
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    if any(isinstance(layer, Standardize | keras.layers.Normalization) for layer in model.layers):
        return 1.0
    if keras.tree.is_nested(x) or len(x.shape) != 2:
        return 1.0
    if not backend.batches.is_numeric(x) or "float" not in str(x.dtype):
        return 1.0
    sizes = np.sqrt(np.square(np.asarray(x, float)).mean(axis=0))
    return float(sizes.max() / min(np.median(sizes[sizes > 0]), 1)) if sizes.any() else 1.0


def _compare_with_initial_weights(
    measured: Measurements, model: keras.Model, sample: Any, initial_weights: Sequence[Any]
) -> None:
    """Lets the untrained model stand in for the constant prediction."""
    measured.loss_ignores_predictions = True
    with VariableScope(zip(model.trainable_weights, initial_weights, strict=True)):
        initial_loss = scores.score(model, sample).loss
    measured.training = measured.training._replace(constant_loss=initial_loss)
    if measured.validation is not None:
        measured.validation = measured.validation._replace(constant_loss=initial_loss)


def _profile(
    surface: Surface, batch: Any, origin: np.ndarray, direction: np.ndarray, positions: np.ndarray
) -> LossProfile:
    losses, norms = [], []
    for position in positions:
        loss, gradient = surface.at(origin + float(position) * direction, batch)
        losses.append(loss)
        norms.append(norm(gradient))
    return LossProfile(positions, np.array(losses), np.array(norms))


def _measure_along_gradient(
    measured: Measurements, surface: Surface, batch: Any, w: np.ndarray, g: np.ndarray
) -> None:
    """Tries single steps, at rates around both the optimizer's own and the best one."""
    rate, adaptive = measured.optimizer.learning_rate, measured.optimizer.adaptive
    if measured.ghg and measured.ghg > 0:
        notable_rates = [measured.gg / measured.ghg]
    else:
        notable_rates = [abs(measured.loss) / measured.gg or 1.0]
    if rate and not adaptive:
        notable_rates.append(rate)
    rates = np.geomspace(min(notable_rates) / 30, max(notable_rates) * 4, _POINTS_ON_A_LINE)
    measured.along_gradient = _profile(surface, batch, w, -g.astype(np.float64), rates)
    if rate:
        # An adaptive method's first step has the same length in every weight.
        step = measured.optimizer.step_scale * np.sign(g) if adaptive else g
        measured.loss_after_step = surface.at(w - rate * step, batch)[0]


def _gradient_noise(
    measured: Measurements, surface: Surface, rows: Any, sample: Any, w: Any, max_batches: int
) -> GradientNoise:
    size, optimizer = measured.batch_size, measured.optimizer
    count = min(count_rows(rows) // size, max_batches)
    total, squares, norms, largest = np.zeros(len(w)), np.zeros(len(w)), [], np.zeros_like(w)
    for start in range(0, count * size, size):
        g = surface.at(w, rows_between(rows, start, start + size))[1]
        total += g
        squares += np.square(g, dtype=np.float64)
        norms.append(norm(g))
        if norms[-1] >= max(norms):
            largest = g
    variance = np.maximum(squares - total**2 / count, 0) / (count - 1)
    # The mean of a few batches has noise of its own, which also limits how small it can be known.
    noise_in_mean = variance.sum() / count
    squared_mean = max(norm(total / count) ** 2 - noise_in_mean, noise_in_mean / 4)
    effective_rate = (
        (optimizer.learning_rate or 0) * optimizer.step_scale / (1 - optimizer.momentum)
    )
    added_loss = effective_rate * (np.sqrt(variance) if optimizer.adaptive else variance).sum() / 4
    # Adam's step on a gradient far above those that it has seen is about 3 times its rate.
    step = 3 * np.sign(largest) if optimizer.adaptive else largest
    return GradientNoise(
        norms=np.array(norms),
        critical_batch_size=size * variance.sum() / squared_mean if squared_mean else 0,
        added_loss=added_loss,
        loss_after_largest=surface.at(w - effective_rate * step, sample)[0],
    )


def _search_rates(
    measured: Measurements, trainer: TrialTrainer, initial_weights: Sequence[Any]
) -> list[RateSearch]:
    """A rate that is too high may have done lasting harm, which only a fresh start reveals."""
    searches = [trainer.search(None, measured.training)]
    if measured.optimizer.steps_taken and measured.from_initial_weights is not None:
        searches.append(trainer.search(initial_weights, measured.training))
    return searches
