"""The rules that read the measurements. Each returns a `Finding`, or None if it sees no fault."""

from ..findings import Finding
from ..measurements import Measurements
from ..remedies import RemedyWriter
from . import curvature, layers, learning, sampling

# Causes come before their symptoms.
_EXPLANATIONS = (
    layers.exploding_gradients,
    layers.stale_batch_norm,
    curvature.cliff,
    curvature.ill_conditioning,
    learning.learning_rate_too_high,
    layers.dead_units,
    layers.vanishing_gradients,
    curvature.stationary_point,
    learning.learning_rate_too_low,
    sampling.overfitting,
)


def apply_rules(measured: Measurements, remedies: RemedyWriter) -> list[Finding]:
    """Returns the findings of all the rules, with causes before symptoms."""
    if not measured.is_finite:
        return [layers.overflow(measured, remedies)]
    found = [rule(measured, remedies) for rule in _EXPLANATIONS]
    if not any(found):
        found.append(learning.not_learning(measured, remedies))
    found.append(sampling.noisy_gradients(measured, remedies))
    return [finding for finding in found if finding is not None]
