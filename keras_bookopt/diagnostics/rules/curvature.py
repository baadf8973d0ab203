"""Rules about the shape of the loss around the present weights."""

import math

import keras
import numpy as np

from ..findings import Finding
from ..measurements import Measurements
from ..remedies import RemedyWriter, one_digit

_STANDARDISE = {"data": {"scale": True}}


def about_unscaled_inputs(measured: Measurements) -> str:
    """Returns a sentence to append to a message if the inputs are far from standardised."""
    if measured.input_scale <= 30:
        return ""
    return f" The inputs are not standardised: one is {measured.input_scale:,.0f} times too large."


def cliff(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a sudden, very large gradient, along which one step ruins the loss."""
    rate, noise = measured.optimizer.learning_rate, measured.noise
    if rate is None or measured.optimizer.clips:
        return None

    def clip_at(norm: float) -> str:
        return remedies.write("Clip the gradient.", optimizer={"global_clipnorm": one_digit(norm)})

    ruinous_loss = max(1.5 * measured.loss, 0.5 * measured.training.constant_loss)
    usual_norm = math.sqrt(measured.gg) if noise is None else float(np.median(noise.norms))
    if not usual_norm:
        return None
    if noise is not None:
        spike = float(noise.norms.max()) / usual_norm
        if spike > 20 and not noise.loss_after_largest < ruinous_loss:
            message = (
                f"One of {len(noise.norms)} batches has a gradient {spike:,.0f} times the usual "
                f"one. A step along it takes the loss from {measured.loss:.3g} to "
                f"{noise.loss_after_largest:.3g}."
            )
            evidence = {"spike": spike, "usual_norm": usual_norm}
            return Finding("cliff", message, clip_at(2 * usual_norm), evidence)

    profile = measured.along_gradient
    curvature_explains_it = rate * (measured.ghg or 0) > 2 * measured.gg
    if profile is None or measured.optimizer.adaptive or curvature_explains_it:
        return None
    nearby = np.nan_to_num(profile.gradient_norms[profile.positions <= 2 * rate], nan=np.inf)
    spike = float(nearby.max(initial=0)) / math.sqrt(measured.gg)
    if spike < 50 or measured.loss_after_step < ruinous_loss:
        return None
    message = (
        f"The gradient grows {spike:.2g} times within a step, although the curvature at the "
        "present weights is mild."
    )
    return Finding("cliff", message, clip_at(usual_norm / 10), {"spike": spike})


def ill_conditioning(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a curvature that makes a step overshoot, or a valley too narrow to follow."""
    rate, spectrum = measured.optimizer.learning_rate, measured.spectrum
    if rate is None or spectrum is None or not measured.ghg or not measured.gg:
        return None
    lowest, highest = spectrum.values[[0, -1]].tolist()
    evidence = {"gg": measured.gg, "gHg": measured.ghg, "lowest": lowest, "highest": highest}
    # Equation 8.10: a plain step raises the loss once this ratio exceeds 1.
    ratio = rate * measured.ghg / 2 / measured.gg
    about_inputs = about_unscaled_inputs(measured)
    unscaled = bool(about_inputs)

    if _step_overshoots(measured, ratio):
        if measured.optimizer.adaptive:
            step, safe_rate = f"At {rate:g}, the first step", rate / 30
        else:
            step = f"learning_rate * g'Hg / 2 is {ratio:.2g} times g'g (equation 8.10), so a step"
            safe_rate = 0.5 / max(highest, measured.ghg / measured.gg)
        message = (
            f"The learning rate is too high for the curvature. {step} takes the loss from "
            f"{measured.loss:.3g} to {measured.loss_after_step:.3g}. The largest curvature is "
            f"{highest:.3g}.{about_inputs}"
        )
        if unscaled:
            remedy = remedies.write("Standardise the inputs.", keys=_STANDARDISE)
        else:
            lower_rate = {"learning_rate": one_digit(safe_rate)}
            remedy = remedies.write("Lower the learning rate.", optimizer=lower_rate)
        return Finding("ill_conditioning", message, remedy, evidence)

    # Only a convex loss has a condition number to speak of, and only a stuck run suffers from it.
    is_narrow = 1e-7 * highest < lowest < 1e-4 * highest and spectrum.error <= 1e-4 * highest
    is_stuck = measured.optimizer.steps_taken and measured.improvement < 0.8 and ratio < 0.01
    if not (is_narrow and is_stuck):
        return None
    message = (
        f"The curvature runs from {lowest:.2g} to {highest:.2g}. A learning rate that is safe "
        f"across this valley makes little progress along it.{about_inputs}"
    )
    remedy = remedies.write(
        "Use an optimizer that learns the curvature.",
        keys=_STANDARDISE if unscaled else None,
        train={"optimizer": "lbfgs", "batch_size": "full"},
    )
    return Finding("ill_conditioning", message, remedy, evidence)


def _step_overshoots(measured: Measurements, ratio: float) -> bool:
    """The comparisons are negated so that a loss of NaN after the step counts as a rise."""
    if measured.optimizer.adaptive:
        has_stepped = bool(measured.optimizer.learning_rate)
        explodes = not measured.loss_after_step < 30 * abs(measured.loss)
        return has_stepped and explodes and measured.improvement < 0.05
    if measured.optimizer.clips:
        return False
    # Training that works often settles just where a step begins to overshoot.
    limit = 3 if measured.fits_well else 1
    return ratio > limit and not measured.loss_after_step < measured.loss


def stationary_point(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a saddle, a plateau or a local minimum, at which the loss is still high."""
    # Slopes and curvatures are judged by their effect over a distance as large as the weights.
    distance, loss = max(measured.weight_norm, 1), measured.loss
    slope = measured.gradient_norm_without_bias
    if measured.spectrum is None or measured.fits_well or slope * distance > 2e-3 * abs(loss):
        return None
    values, shares, _ = measured.spectrum
    lowest, highest = values[[0, -1]].tolist()
    notable_curvature = max(0.02 * abs(loss) / distance**2, 1e-4 * highest)
    evidence = {"gradient_norm": slope, "lowest": lowest, "highest": highest}
    facts = f"The gradient's norm is only {slope:.1g} at a loss of {loss:.3g}."
    if lowest < -notable_curvature:
        message = f"{facts} The loss curves down in some direction, with curvature {lowest:.2g}."
        remedy = remedies.write(
            "Use the default initializers, whose random weights break the symmetry between units."
        )
        return Finding("saddle", message, remedy, evidence)
    if (flat_share := float(shares[values < notable_curvature].sum())) > 0.8:
        message = f"{facts} About {flat_share:.0%} of all directions have no curvature either."
        remedy = remedies.write(
            "Use the default initializers, and rescale the initial weights on the data.",
            keys={"initialize": "unit_variance"},
        )
        return Finding("plateau", message, remedy, evidence)
    if _is_linear_model(measured):
        return None
    message = f"{facts} This is a minimum, but its loss is over half that of a constant prediction."
    remedy = remedies.write(
        "Make the hidden layers several times wider, since wide layers have fewer bad minima. "
        "Another `seed` may also do."
    )
    return Finding("local_minimum", message, remedy, evidence)


def _is_linear_model(measured: Measurements) -> bool:
    """Linear and logistic regression are convex, so their minimum is never a local one."""
    if len(measured.layer_gradients) != 1:
        return False
    layer, activations = measured.layer_gradients[0].layer, keras.activations
    convex = (activations.linear, activations.sigmoid, activations.softmax)
    return type(layer) is keras.layers.Dense and layer.activation in convex
