"""Rules about faults that come from too few rows: in the training set, or in a batch."""

import math

from ..findings import Finding
from ..measurements import Measurements
from ..remedies import RemedyWriter


def overfitting(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a model that does far better on its training rows than on validation rows."""
    training, validation = measured.training, measured.validation
    if validation is None or measured.improvement < 0.2:
        return None
    gap = validation.loss - training.loss
    if not (validation.loss > 1.5 * training.loss and gap > 0.25 * abs(training.constant_loss)):
        return None
    message = (
        f"The loss is {training.loss:.3g} on training rows but {validation.loss:.3g} on "
        "validation rows."
    )
    evidence = {"loss": training.loss, "val_loss": validation.loss}
    if training.error_rate is not None and validation.error_rate is not None:
        # Growing confidence raises the validation loss even while its error rate holds steady.
        if validation.error_rate - training.error_rate < 0.08:
            return None
        message += (
            f" The error rates are {training.error_rate:.1%} and {validation.error_rate:.1%}."
        )
        evidence |= {"error_rate": training.error_rate, "val_error_rate": validation.error_rate}
    remedy = remedies.write(
        "Keep the best epoch, and add `dropout` after each hidden layer's activation.",
        train={"early_stopping": True},
    )
    return Finding("overfitting", message, remedy, evidence)


def noisy_gradients(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports batches so small that their noise keeps the loss up."""
    noise, batch_size = measured.noise, measured.batch_size
    if noise is None or noise.critical_batch_size < 8 * batch_size:
        return None
    tolerated = max(0.2 * abs(measured.loss), 0.05 * abs(measured.training.constant_loss))
    if measured.optimizer.adaptive:
        # The estimate of the added loss is rougher for an adaptive method.
        tolerated *= 3
    if noise.added_loss < tolerated:
        return None
    message = (
        f"With batches of {batch_size}, the gradient's variance is "
        f"{noise.critical_batch_size / batch_size:,.0f} times its squared mean. The two are equal "
        f"at about {noise.critical_batch_size:,.0f} rows. At this learning rate the noise adds "
        f"about {noise.added_loss:.2g} to a loss of {measured.loss:.3g}."
    )
    larger = 2 ** round(math.log2(min(noise.critical_batch_size, 32 * batch_size)))
    remedy = remedies.write(
        "Use larger batches, or let the learning rate decay.", train={"batch_size": larger}
    )
    evidence = {"batch_needed": noise.critical_batch_size, "floor": noise.added_loss}
    return Finding("noisy_gradients", message, remedy, evidence)
