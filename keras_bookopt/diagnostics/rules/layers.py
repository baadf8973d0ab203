"""Rules about single layers, and about the gradient's way back through the layers and time."""

import math

import numpy as np

from ..findings import Finding
from ..layer_statistics import LayerGradient
from ..measurements import Measurements
from ..remedies import RemedyWriter

_ADD_BATCH_NORM = (
    "Put `batch_norm` between each hidden layer and its activation, as in [dense: 32, batch_norm, "
    "relu], and use the default initializers."
)


def _remedy_for_explosion(measured: Measurements, remedies: RemedyWriter) -> str:
    advice = "Use the default initializers, and rescale the initial weights on the data."
    clipping = {}
    if measured.optimizer.learning_rate is not None and not measured.optimizer.clips:
        advice += " Clip the gradient as well."
        clipping["global_clipnorm"] = 1.0
    return remedies.write(advice, keys={"initialize": "unit_variance"}, optimizer=clipping)


def overflow(measured: Measurements, remedies: RemedyWriter) -> Finding:
    """The finding for a loss or a gradient that is not finite."""
    message = (
        "The loss or its gradient is not finite. If training made it so, lower the learning rate "
        "and diagnose the initial weights."
    )
    evidence = {"loss": measured.loss, "gg": measured.gg}
    remedy = _remedy_for_explosion(measured, remedies)
    return Finding("exploding_gradients", message, remedy, evidence)


def exploding_gradients(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a gradient that grows by orders of magnitude on its way back."""

    def finding(message: str, growth: float) -> Finding:
        remedy = _remedy_for_explosion(measured, remedies)
        return Finding("exploding_gradients", message, remedy, {"growth": growth})

    for gradient in measured.layer_gradients:
        norms = _unmasked_steps(gradient)
        if len(norms) and (growth := norms[: len(norms) // 2 + 1].max() / norms[-1]) > 1e4:
            return finding(
                f"In {gradient.layer.name!r} the gradient grows {growth:.1g} times on its way "
                f"back through {len(norms)} time steps.{_about_radius(gradient)}",
                growth,
            )
    norms_by_layer = _input_norms(measured)
    if len(norms_by_layer) > 2:
        last_name, last_norm = norms_by_layer[-1]
        name, largest = max(norms_by_layer[1:], key=lambda pair: pair[1])
        if (growth := largest / last_norm) > 1e3:
            return finding(
                f"The gradient grows {growth:.1g} times on its way back from {last_name!r} to "
                f"{name!r}.",
                growth,
            )
    return None


def _input_norms(measured: Measurements) -> list[tuple[str, float]]:
    """Returns the name of each layer whose input has a gradient, and that gradient's norm."""
    return [(g.layer.name, g.input_norm) for g in measured.layer_gradients if g.input_norm]


def _unmasked_steps(gradient: LayerGradient) -> np.ndarray:
    """Returns the norms by time step, without masked steps, which have no gradient at all."""
    norms = gradient.norms_by_time
    return np.zeros(0) if norms is None else norms[norms > 0]


def _about_radius(gradient: LayerGradient) -> str:
    if not gradient.spectral_radius:
        return ""
    return f" Its recurrent weights have a spectral radius of {gradient.spectral_radius:.2f}."


def dead_units(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a layer most of whose units pass no gradient."""
    worst = max(measured.inactive_units, key=lambda units: units.share, default=None)
    if worst is None or worst.share < (0.9 if measured.fits_well else 0.65):
        return None
    state = "are zero on all of" if worst.state == "dead" else "are saturated on most of"
    message = (
        f"{worst.share:.0%} of the units of {worst.layer.name!r} {state} {measured.rows:,} rows, "
        "so next to no gradient passes through them."
    )
    remedy = remedies.write(
        f"{_ADD_BATCH_NORM} If training killed the units, lower the learning rate too."
    )
    return Finding("dead_units", message, remedy, {"share": worst.share})


def vanishing_gradients(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a gradient that shrinks by orders of magnitude on its way back."""
    return _vanishing_in_time(measured, remedies) or _vanishing_in_depth(measured, remedies)


def _about_whole_gradient(measured: Measurements) -> str:
    return f"The norm of the whole gradient, {math.sqrt(measured.gg):.2g}, does not show this."


def _vanishing_in_time(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    if measured.fits_well:
        return None
    # Gated cells start with a short memory and learn a longer one, so they get their chance first.
    gates_may_learn = measured.optimizer.steps_taken < 100 or measured.improvement > 0.05
    for gradient in measured.layer_gradients:
        norms, is_gated = _unmasked_steps(gradient), gradient.spectral_radius is None
        if gradient.norms_by_time is None or not len(norms) or (is_gated and gates_may_learn):
            continue
        if (fall := norms[0] / norms.max()) < 1e-5:
            length, reach = len(gradient.norms_by_time), int((norms > 1e-3 * norms.max()).sum())
            message = (
                f"In {gradient.layer.name!r} only {reach} of {length} time steps get a thousandth "
                f"of the largest gradient, and the first gets {fall:.1g} of it."
                f"{_about_radius(gradient)} {_about_whole_gradient(measured)}"
            )
            remedy = remedies.write(
                "Use an `lstm` whose gates start out remembering the whole sequence. Give it "
                "`unit_forget_bias: false` and "
                f"`bias_initializer: {{chrono: {{steps: {length}}}}}`."
            )
            return Finding("vanishing_gradients", message, remedy, {"fall": fall, "reach": reach})
    return None


def _vanishing_in_depth(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    gradients = [gradient for gradient in measured.layer_gradients if gradient.weight_norm]
    if len(gradients) < 2 or measured.improvement > 0.9:
        return None
    name = gradients[0].layer.name
    fall = gradients[0].weight_norm / max(gradient.weight_norm for gradient in gradients)
    # Small weights shrink the activations too, so that the weights of all layers get equally tiny
    # gradients. The fall then shows only in the gradients of the layers' inputs.
    norms = _input_norms(measured)
    if len(norms) > 1 and norms[1][1] / norms[-1][1] < fall:
        name, fall = norms[1][0], norms[1][1] / norms[-1][1]
    if fall > 1e-4:
        return None
    message = (
        f"The gradient falls to {fall:.1g} of its size on its way back from "
        f"{gradients[-1].layer.name!r} to {name!r}, so the early layers can't learn. "
        f"{_about_whole_gradient(measured)}"
    )
    return Finding("vanishing_gradients", message, remedies.write(_ADD_BATCH_NORM), {"fall": fall})


def stale_batch_norm(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports moving statistics that lag behind the weights."""
    fresh, stale = measured.loss_with_batch_statistics, measured.training.loss
    if fresh is None or not stale > 1.3 * fresh:
        return None
    if stale - fresh <= 0.1 * min(measured.training.constant_loss, stale):
        return None
    message = (
        f"The loss is {stale:.3g} with batch norm's moving statistics, but {fresh:.3g} with the "
        "statistics of the rows themselves."
    )
    remedy = remedies.write(
        "Use `batch_norm`, to which a recipe gives exact statistics at the end. In Python, use "
        "keras_bookopt's BatchNorm and call `recompute_batch_norm` after training."
    )
    return Finding("stale_batch_norm", message, remedy, {"loss": stale, "batch_loss": fresh})
