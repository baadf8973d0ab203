"""Reads the measurements. Each rule gives a finding or None, and causes come before symptoms."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from . import layer_statistics, remedies
from .measurements import Measurements
from .remedies import hidden_layers, rounded, text

# A model that has removed this much of a constant prediction's loss is evidently learning.
_LEARNS = 0.5


@dataclass(frozen=True)
class Finding:
    """`remedy` is YAML for a recipe, and `evidence` holds the numbers in `message`."""

    kind: str
    message: str
    remedy: str
    evidence: dict[str, float]


def _clipping(model: keras.Model, m: Measurements, limit: float) -> dict[str, Any]:
    if m.pace.rate is None or m.pace.clips:
        return {}
    return {"train": remedies.optimizer(model, global_clipnorm=rounded(limit))}


def _exploding(model: keras.Model, m: Measurements) -> Finding | None:
    remedy = lambda: text(  # noqa: E731
        "Start from weights that keep the signal's size, and clip what is left.",
        model=hidden_layers(m.layers, remedies.usual_start),
        initialize="unit_variance",
        **_clipping(model, m, 1),
    )
    if not math.isfinite(m.loss + m.gg):
        message = (
            "The loss or its gradient overflows. If training brought it there, lower the "
            "learning rate, and diagnose the initial weights."
        )
        return Finding("exploding_gradients", message, remedy(), {"loss": m.loss, "gg": m.gg})
    for flow in m.flows:
        steps = _nonzero(flow.by_time)
        if len(steps) and (growth := steps[: len(steps) // 2 + 1].max() / steps[-1]) > 1e4:
            message = (
                f"In '{flow.layer.name}' the gradient grows {growth:.1g} times on its way back "
                f"through {len(steps)} steps{_radius(flow)}."
            )
            return Finding("exploding_gradients", message, remedy(), {"growth": growth})
    signals = [flow for flow in m.flows if flow.signal]
    if len(signals) > 2:
        worst = max(signals[1:], key=lambda flow: flow.signal or 0)
        if (growth := (worst.signal or 0) / (signals[-1].signal or 1)) > 1e3:
            message = (
                f"The gradient grows {growth:.1g} times on its way back from "
                f"'{signals[-1].layer.name}' to '{worst.layer.name}'."
            )
            return Finding("exploding_gradients", message, remedy(), {"growth": growth})
    return None


def _nonzero(norms: np.ndarray | None) -> np.ndarray:
    """Masked steps have no gradient at all."""
    return np.zeros(0) if norms is None else norms[norms > 0]


def _radius(flow: layer_statistics.Flow) -> str:
    return (
        f"; its recurrent weights have a spectral radius of {flow.radius:.2f}"
        if flow.radius
        else ""
    )


def _dead(model: keras.Model, m: Measurements) -> Finding | None:
    worst = max(m.units, key=lambda units: units.share, default=None)
    if worst is None or worst.share < (0.9 if m.learnt > _LEARNS else 0.65):
        return None
    how = "never fire on" if worst.state == "dead" else "are saturated on nearly all of"
    message = (
        f"{worst.share:.0%} of the units of '{worst.layer.name}' {how} {m.rows:,} rows, so no "
        "gradient passes through them."
    )
    remedy = text(
        "Centre each unit's input. If training killed the units, lower the learning rate too.",
        model=hidden_layers(m.layers, remedies.normalised),
    )
    return Finding("dead_units", message, remedy, {"share": worst.share})


def _vanishing(model: keras.Model, m: Measurements) -> Finding | None:
    overall = f"The norm of the whole gradient, {math.sqrt(m.gg):.2g}, does not show it."
    for flow in m.flows:
        steps = _nonzero(flow.by_time)
        # Gates start with a short memory and learn a longer one, so they get their chance first.
        excused = flow.radius is None and (m.pace.steps_taken < 100 or m.learnt > 0.05)
        if len(steps) and not excused and m.learnt < _LEARNS and steps[0] < 1e-5 * steps.max():
            length, fall = len(flow.by_time), steps[0] / steps.max()  # type: ignore[arg-type]
            reach = int((steps > 1e-3 * steps.max()).sum())
            message = (
                f"In '{flow.layer.name}' only {reach} of {length} time steps get a thousandth of "
                f"the largest gradient, and the first gets {fall:.1g} of it{_radius(flow)}. "
                f"{overall}"
            )
            remedy = text(
                "Use gates that start out remembering the whole sequence.",
                model=hidden_layers(m.layers, remedies.gated(length)),
            )
            return Finding("vanishing_gradients", message, remedy, {"fall": fall, "reach": reach})
    flows = [flow for flow in m.flows if flow.weights]
    signals = [flow for flow in m.flows if flow.signal]
    if len(flows) < 2 or m.learnt > 0.9:
        return None
    # Small weights shrink the signal going forward too, so that every layer's gradient is tiny.
    pairs = [(flows[0], flows[0].weights / max(flow.weights for flow in flows))]
    pairs += [(flow, (flow.signal or 0) / (signals[-1].signal or 1)) for flow in signals[1:2]]
    first, fall = min(pairs, key=lambda pair: pair[1])
    if fall > 1e-4:
        return None
    message = (
        f"The gradient falls to {fall:.1g} of its size on its way back from "
        f"'{flows[-1].layer.name}' to '{first.layer.name}', so the early layers can't learn. "
        f"{overall}"
    )
    remedy = text("Normalise each layer.", model=hidden_layers(m.layers, remedies.normalised))
    return Finding("vanishing_gradients", message, remedy, {"fall": fall})


def _stale(model: keras.Model, m: Measurements) -> Finding | None:
    fresh, stale = m.loss_by_batch_statistics, m.training.loss
    if fresh is None or not (
        stale > 1.3 * fresh and stale - fresh > 0.1 * min(m.training.constant, stale)
    ):
        return None
    message = (
        f"The loss is {stale:.3g} with batch norm's moving statistics, but {fresh:.3g} with those "
        "of the rows themselves."
    )
    remedy = text(
        "A recipe ends with exact statistics, as `recompute_batch_norm` gives our BatchNorm.",
        model=hidden_layers(m.layers, remedies.with_our_batch_norm),
    )
    return Finding("stale_batch_norm", message, remedy, {"loss": stale, "batch_loss": fresh})


def _cliff(model: keras.Model, m: Measurements) -> Finding | None:
    if m.pace.clips or m.pace.rate is None:
        return None
    ruinous = max(1.5 * m.loss, 0.5 * m.training.constant)
    usual = math.sqrt(m.gg)
    if m.noise and (usual := float(np.median(m.noise.norms))):
        spike = float(m.noise.norms.max()) / usual
        if spike > 20 and not m.noise.loss_after_spike < ruinous:
            message = (
                f"One of {len(m.noise.norms)} batches has a gradient {spike:,.0f} times the usual "
                f"one. A step along it takes the loss from {m.loss:.3g} to "
                f"{m.noise.loss_after_spike:.3g}."
            )
            remedy = text("Clip the gradient.", **_clipping(model, m, 2 * usual))
            return Finding("cliff", message, remedy, {"spike": spike, "usual_norm": usual})
    line = m.along_gradient
    if line is None or m.pace.adaptive or m.pace.rate * (m.ghg or 0) > 2 * m.gg:
        return None
    spike = float(
        np.nan_to_num(line.gradient_norms[line.places <= 2 * m.pace.rate], nan=np.inf).max(
            initial=0
        )
    )
    if (spike := spike / math.sqrt(m.gg)) < 50 or m.loss_after_step < ruinous:
        return None
    message = f"The gradient grows {spike:.2g} times within a step, which its curvature here hides."
    remedy = text("Clip the gradient.", **_clipping(model, m, usual / 10))
    return Finding("cliff", message, remedy, {"spike": spike})


def _ill_conditioned(model: keras.Model, m: Measurements) -> Finding | None:
    rate = m.pace.rate
    if rate is None or m.spectrum is None or not m.ghg or not m.gg:
        return None
    lowest, highest = m.spectrum.values[[0, -1]].tolist()
    ratio = rate * m.ghg / 2 / m.gg
    evidence = {"gg": m.gg, "gHg": m.ghg, "lowest": lowest, "highest": highest}
    unscaled = m.input_spread > 30
    scaling = {"data": {"scale": True}} if unscaled else {}
    inputs = f" The inputs are far from standardised: {m.input_spread:,.0f} times." * unscaled
    if m.pace.adaptive:
        too_long = m.learnt < 0.05 and not m.loss_after_step < 30 * m.loss
        why, safe = f"A step of {rate:g} in each weight takes", rate / 30
    else:
        # Training that works often settles just where a step begins to overshoot.
        too_long = ratio > (3 if m.learnt > _LEARNS else 1) and not m.loss_after_step < m.loss
        why = f"lr g'Hg / 2 is {ratio:.2g} times g'g (eq. 8.10), so a step takes"
        safe = 0.5 / max(highest, m.ghg / m.gg)
    if too_long and not (m.pace.clips and not m.pace.adaptive):
        message = (
            f"{why} the loss from {m.loss:.3g} to {m.loss_after_step:.3g}. The largest curvature "
            f"is {highest:.3g}.{inputs}"
        )
        keys = scaling or {"train": remedies.optimizer(model, learning_rate=rounded(safe))}
        advice = "Standardise the inputs." if unscaled else "Take steps that the curvature allows."
        return Finding("ill_conditioning", message, text(advice, **keys), evidence)
    # Only a convex loss has a condition number to speak of, and only a stuck run suffers from it.
    narrow = 1e-7 * highest < lowest < 1e-4 * highest and m.spectrum.error <= 1e-4 * highest
    if narrow and m.pace.steps_taken and m.learnt < 0.8 and ratio < 0.01:
        message = (
            f"The curvature runs from {lowest:.2g} to {highest:.2g}. A rate that is safe across "
            f"this valley makes little way along it.{inputs}"
        )
        train = {"optimizer": "lbfgs", "batch_size": "full"}
        remedy = text("Use a method that learns the curvature.", **scaling, train=train)
        return Finding("ill_conditioning", message, remedy, evidence)
    return None


def _stationary(model: keras.Model, m: Measurements) -> Finding | None:
    """Changes are judged by what a move as large as the weights would do to the loss."""
    reach = max(m.weight_norm, 1)
    if m.spectrum is None or m.learnt > _LEARNS or m.inner_gradient * reach > 2e-3 * abs(m.loss):
        return None
    values, shares, _ = m.spectrum
    lowest, highest = values[[0, -1]].tolist()
    notable = max(0.02 * abs(m.loss) / reach**2, 1e-4 * highest)
    evidence = {"gradient_norm": m.inner_gradient, "lowest": lowest, "highest": highest}
    facts = f"The gradient's norm is only {m.inner_gradient:.1g} at a loss of {m.loss:.3g}, and "
    if lowest < -notable:
        remedy = text(
            "Start from random weights of the usual size, which break the symmetry.",
            model=hidden_layers(m.layers, remedies.usual_start),
        )
        message = f"{facts}there is a way down, of curvature {lowest:.2g}, that it does not see."
        return Finding("saddle", message, remedy, evidence)
    if (flat := float(shares[values < notable].sum())) > 0.8:
        remedy = text(
            "Start where the units respond to their inputs.",
            model=hidden_layers(m.layers, remedies.usual_start),
            initialize="unit_variance",
        )
        message = f"{facts}about {flat:.0%} of all directions have no curvature either."
        return Finding("plateau", message, remedy, evidence)
    if _is_convex(m):
        return None
    remedy = text(
        "Wider layers have fewer bad minima. Another `seed` may also do.",
        model=hidden_layers(m.layers, remedies.wider),
    )
    message = f"{facts}the loss curves up, though it is not much below a constant prediction's."
    return Finding("local_minimum", message, remedy, evidence)


def _is_convex(m: Measurements) -> bool:
    layer = m.flows[0].layer if len(m.flows) == 1 else None
    names = ("linear", "sigmoid", "softmax")
    return type(layer) is keras.layers.Dense and layer.activation.__name__ in names  # type: ignore[union-attr]


def _overfitting(model: keras.Model, m: Measurements) -> Finding | None:
    train, held = m.training, m.validation
    if held is None or not (
        held.loss > 1.5 * train.loss and held.loss - train.loss > 0.25 * train.constant
    ):
        return None
    message = (
        f"The loss is {train.loss:.3g} on training rows but {held.loss:.3g} on validation rows."
    )
    evidence = {"loss": train.loss, "val_loss": held.loss}
    if train.error_rate is not None and held.error_rate is not None:
        # Confidence alone raises the surrogate loss while the true one holds (section 8.1.2).
        if held.error_rate - train.error_rate < 0.08:
            return None
        message += f" The error rates are {train.error_rate:.1%} and {held.error_rate:.1%}."
        evidence |= {"error_rate": train.error_rate, "val_error_rate": held.error_rate}
    if m.learnt < 0.2:
        return None
    remedy = text(
        "Thin the network, and keep the best epoch.",
        model=hidden_layers(m.layers, remedies.thinned),
        train={"early_stopping": True},
    )
    return Finding("overfitting", message, remedy, evidence)


def _noisy(model: keras.Model, m: Measurements) -> Finding | None:
    noise = m.noise
    if noise is None or noise.batch_needed < 8 * m.batch_size:
        return None
    if noise.floor < max(0.2 * m.loss, 0.05 * m.training.constant) * (3 if m.pace.adaptive else 1):
        return None
    size = 2 ** round(math.log2(min(noise.batch_needed, 32 * m.batch_size)))
    message = (
        f"With batches of {m.batch_size}, the gradient's variance is "
        f"{noise.batch_needed / m.batch_size:,.0f} times its squared mean. They match at "
        f"about {noise.batch_needed:,.0f} rows. At this rate the noise adds {noise.floor:.2g} "
        f"to a loss of {m.loss:.3g}."
    )
    remedy = text("Use larger batches, or let the rate decay.", train={"batch_size": size})
    evidence = {"batch_needed": noise.batch_needed, "floor": noise.floor}
    return Finding("noisy_gradients", message, remedy, evidence)


_RULES: tuple[Callable[[keras.Model, Measurements], Finding | None], ...] = (
    *(_exploding, _dead, _vanishing, _stale, _cliff),
    *(_ill_conditioned, _stationary, _overfitting, _noisy),
)


def find(model: keras.Model, m: Measurements) -> list[Finding]:
    rules = _RULES if math.isfinite(m.loss + m.gg) else _RULES[:1]
    return [finding for rule in rules if (finding := rule(model, m))]
