"""Rules about whether the model learns, and about what holds it back."""

import math

from ...support.words import count_of
from ..findings import Finding
from ..measurements import Measurements
from ..remedies import RemedyWriter, one_digit
from ..trials import FULL_TRIAL_STEPS, RateSearch, Trial

# A change of the loss matters once it is this share of a constant prediction's loss.
_NOTABLE = 0.05


def _trial_learns(measured: Measurements, search: RateSearch, trial: Trial) -> bool:
    """Returns whether a trial beats every constant seen, on rows that it did not train on."""
    constant_loss = min(other.held_out_constant_loss for other in search.trials)
    if measured.loss_ignores_predictions:
        constant_loss = measured.training.constant_loss
    held_out = measured.training._replace(constant_loss=constant_loss)
    return held_out.improvement(trial.held_out_loss) > _NOTABLE


def _best_trial(measured: Measurements, search: RateSearch) -> Trial | None:
    """Returns the trial with the lowest held-out loss, if any trial learns."""
    learning = [trial for trial in search.trials if _trial_learns(measured, search, trial)]
    return min(learning, key=lambda trial: trial.held_out_loss, default=None)


def _is_far_below(measured: Measurements, loss: float, other: float) -> bool:
    """Returns whether `loss` is at most half of `other`, or learns where `other` does not."""
    gain, other_gain = map(measured.training.improvement, (loss, other))
    halves_the_loss = 1 - gain < (1 - other_gain) / 2
    return gain - other_gain > _NOTABLE and (halves_the_loss or other_gain < _NOTABLE)


def _rate_finding(
    direction: str,
    measured: Measurements,
    remedies: RemedyWriter,
    search: RateSearch,
    own: Trial,
    best: Trial,
) -> Finding:
    start = "initial" if search.from_initial_weights else "present"
    outcome = "diverge" if own.loss == math.inf else f"end at a loss of {own.loss:.3g}"
    message = (
        f"The learning rate of {own.learning_rate:.3g} is too {direction}. From the {start} "
        f"weights, {search.steps} trial steps at that rate {outcome}, but at "
        f"{best.learning_rate:g} they reach {best.loss:.3g}. {_about_constant(measured)}"
    )
    advice = "Raise the learning rate." if direction == "low" else "Lower the learning rate."
    rate = one_digit(best.learning_rate)
    if measured.optimizer.learning_rate is None:
        remedy = remedies.write(f"{advice} Scale all the rates, so that the highest is {rate}.")
    else:
        advice += " With a schedule, make this its peak."
        remedy = remedies.write(advice, optimizer={"learning_rate": rate})
    evidence = {
        "learning_rate": own.learning_rate,
        "trial_loss": own.loss,
        "best_learning_rate": best.learning_rate,
        "best_trial_loss": best.loss,
    }
    return Finding(f"learning_rate_too_{direction}", message, remedy, evidence)


def _about_constant(measured: Measurements) -> str:
    loss, constant_loss = measured.inference_loss, measured.training.constant_loss
    comparison = "worse than" if measured.improvement < -0.01 else "against"
    return (
        f"The model's loss is {loss:.3g}, {comparison} {constant_loss:.3g} for {_rival(measured)}."
    )


def _rival(measured: Measurements) -> str:
    return "its initial weights" if measured.loss_ignores_predictions else "a constant prediction"


def learning_rate_too_high(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports that a short trial at a lower rate does far better than the model has done."""
    for search in reversed(measured.rate_searches):
        own, best = search.own, _best_trial(measured, search)
        if own is None or best is None or best.learning_rate > own.learning_rate / 2.5:
            continue
        if _is_far_below(measured, best.loss, own.loss) and _is_far_below(
            measured, best.loss, measured.inference_loss
        ):
            return _rate_finding("high", measured, remedies, search, own, best)
    return None


def learning_rate_too_low(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports that the model hardly moves at its own rate, but learns at a far higher one."""
    for search in reversed(measured.rate_searches):
        own, best = search.own, _best_trial(measured, search)
        if own is None or best is None or best.learning_rate < 50 * own.learning_rate:
            continue
        gain, own_gain = map(measured.training.improvement, (best.loss, own.loss))
        if own_gain < gain / 4 and _is_far_below(measured, best.loss, measured.inference_loss):
            return _rate_finding("low", measured, remedies, search, own, best)
    return None


def not_learning(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Says what is known about a model that does not learn, when no other rule explains it."""
    steps_taken, validation = measured.optimizer.steps_taken, measured.validation
    if measured.improvement > _NOTABLE:
        if validation is None or validation.improvement(validation.loss) > 0 or not steps_taken:
            return None
        facts = (
            f"On validation rows the model's loss is {validation.loss:.3g}, no better than "
            f"{validation.constant_loss:.3g} for {_rival(measured)}."
        )
    else:
        facts = _about_constant(measured)
    evidence = {
        "loss": measured.inference_loss,
        "constant_loss": measured.training.constant_loss,
        "steps_taken": steps_taken,
    }
    if steps_taken:
        facts += f" It has taken {count_of(steps_taken, 'step')}."

    def finding(explanation: str, remedy: str) -> Finding:
        return Finding("not_learning", f"{facts} {explanation}", remedy, evidence)

    if measured.improvement > _NOTABLE:
        advice = (
            "Check that the inputs bear on the targets, and that the validation rows are prepared "
            "as the training rows are. Stop early, so as not to memorise noise."
        )
        return finding(
            "What it has learnt holds only for the training rows.",
            remedies.write(advice, train={"early_stopping": True}),
        )

    for search in measured.rate_searches:
        own, best = search.own, _best_trial(measured, search)
        if best is None:
            continue
        start = "initial" if search.from_initial_weights else "present"
        trial = f"{search.steps} trial steps from the {start} weights"
        if own is None:
            explanation = f"Adam does learn: {trial} reach {best.loss:.3g}."
            adam = {"optimizer": {"adam": {"learning_rate": best.learning_rate}}}
            remedy = remedies.write("Train for longer, or start with Adam.", train=adam)
        elif _trial_learns(measured, search, own) and not search.from_initial_weights:
            explanation = f"That is too few: {trial} reach {own.loss:.3g}."
            remedy = remedies.write("Train for more epochs.")
        elif _trial_learns(measured, search, own):
            explanation = f"Training has lost its way, since {trial} reach {own.loss:.3g}."
            remedy = remedies.write(
                "Keep the best epoch. If the rows are sorted, shuffle them.",
                train={"early_stopping": True},
            )
        else:
            direction = "low" if best.learning_rate > own.learning_rate else "high"
            return _rate_finding(direction, measured, remedies, search, own, best)
        # A model that has not been trained is sound if a trial shows that it can learn.
        return finding(explanation, remedy) if steps_taken else None

    search = measured.rate_searches[0]
    if not steps_taken and search.steps < FULL_TRIAL_STEPS:
        return None
    explanation = (
        f"No trial of {search.steps} steps did clearly better on rows that it had not seen, at "
        f"learning rates from {search.trials[0].learning_rate:.3g} to "
        f"{search.trials[-1].learning_rate:.3g}. The inputs may carry little or no signal, this "
        "model may be unable to use it, or it may need many more steps."
    )
    advice = (
        "Check that each row's inputs and target belong together, and that the output layer suits "
        "the targets and the loss. Then try more informative inputs, a larger model or more epochs."
    )
    return finding(explanation, remedies.write(advice))


def untrained_verdict(measured: Measurements) -> str:
    """Says what the trials showed about a model without findings that has taken no steps."""
    search = measured.rate_searches[0]
    trial = search.own or _best_trial(measured, search)
    if trial is None or not _trial_learns(measured, search, trial):
        if measured.improvement > _NOTABLE:
            return "No fault was found."
        return (
            f"It is too early to tell whether the model learns: {search.steps} trial steps were "
            "too few. Diagnose it again after some training."
        )
    stand_in = "" if search.own else " of Adam"
    return (
        f"No fault was found. {search.steps} trial steps{stand_in} take the loss from "
        f"{measured.inference_loss:.3g} to {trial.loss:.3g}."
    )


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
    tolerated = max(0.2 * abs(measured.loss), _NOTABLE * abs(measured.training.constant_loss))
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
