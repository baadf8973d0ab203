"""Rules about whether the model learns, and about what holds it back."""

import math

from ...support.words import count_of
from ..findings import Finding
from ..measurements import Measurements
from ..remedies import RemedyWriter, one_digit
from ..trials import FULL_TRIAL_STEPS, RateSearch, Trial
from .curvature import about_unscaled_inputs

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


def _gain(measured: Measurements, search: RateSearch, loss: float) -> float:
    """Returns the improvement of a loss on the best constant that the search has seen."""
    if measured.loss_ignores_predictions:
        return measured.training.improvement(loss)
    constant_losses = [trial.constant_loss for trial in search.trials]
    return measured.training.with_better_constant(*constant_losses).improvement(loss)


def _is_far_better(gain: float, other_gain: float) -> bool:
    """Compares two improvements. The smaller their gap, the larger the factor that it needs."""
    gap, remaining, other_remaining = gain - other_gain, 1 - gain, 1 - other_gain
    if gap > _NOTABLE:
        return other_gain < _NOTABLE or remaining < other_remaining / 2
    return gap > 0.01 and remaining < other_remaining / 4


def _describe(search: RateSearch) -> str:
    start = "initial" if search.from_initial_weights else "present"
    return f"{search.steps} trial steps from the {start} weights"


def _rate_finding(
    measured: Measurements, remedies: RemedyWriter, search: RateSearch, own: Trial, best: Trial
) -> Finding:
    direction = "low" if best.learning_rate > own.learning_rate else "high"
    outcome = "diverge" if own.loss == math.inf else f"end at a loss of {own.loss:.3g}"
    message = (
        f"The learning rate of {own.learning_rate:.3g} is too {direction}. At that rate, "
        f"{_describe(search)} {outcome}, but at {best.learning_rate:g} they reach "
        f"{best.loss:.3g}. {_about_constant(measured)}{about_unscaled_inputs(measured)}"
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
    """Reports that a trial at a lower rate does far better than the model and its own rate."""
    for search in reversed(measured.rate_searches):
        own, best = search.own, _best_trial(measured, search)
        if own is None or best is None or best.learning_rate > own.learning_rate / 2.5:
            continue
        to_beat = _gain(measured, search, min(own.loss, measured.inference_loss))
        if _is_far_better(_gain(measured, search, best.loss), to_beat):
            return _rate_finding(measured, remedies, search, own, best)
    return None


def learning_rate_too_low(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports that the model hardly moves at its own rate, but learns at a far higher one."""
    for search in reversed(measured.rate_searches):
        own, best = search.own, _best_trial(measured, search)
        if own is None or best is None or best.learning_rate < 50 * own.learning_rate:
            continue
        losses = (best.loss, own.loss, search.start_loss, measured.inference_loss)
        gain, own_gain, start_gain, present_gain = (_gain(measured, search, x) for x in losses)
        # Random weights may beat a constant by luck, which is no merit of the learning rate.
        untrained = search.from_initial_weights or not measured.optimizer.steps_taken
        head_start = max(start_gain, 0) if untrained else 0
        hardly_moves = own_gain - head_start < (gain - head_start) / 4
        if hardly_moves and _is_far_better(gain, present_gain):
            return _rate_finding(measured, remedies, search, own, best)
    return None


def not_learning(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Says what is known about a model that does not learn, when no other rule explains it."""
    if measured.improvement > _NOTABLE:
        return _only_memorises(measured, remedies)
    for search in measured.rate_searches:
        if (best := _best_trial(measured, search)) is not None:
            return _could_learn(measured, remedies, search, best)
    search = measured.rate_searches[0]
    if not measured.optimizer.steps_taken and search.steps < FULL_TRIAL_STEPS:
        return None
    explanation = (
        f"No trial of {search.steps} steps did clearly better on rows that it had not seen, at "
        f"learning rates from {search.trials[0].learning_rate:.3g} to "
        f"{search.trials[-1].learning_rate:.3g}. The inputs may carry little or no signal, this "
        "model may be unable to use it, or it may need many more steps."
        f"{about_unscaled_inputs(measured)}"
    )
    remedy = remedies.write(
        "Check that each row's inputs and target belong together, and that the output layer suits "
        "the targets and the loss. Then try more informative inputs, a larger model or more epochs."
    )
    return _not_learning_finding(measured, explanation, remedy)


def _not_learning_finding(measured: Measurements, explanation: str, remedy: str) -> Finding:
    steps_taken = measured.optimizer.steps_taken
    message = (
        f"{_about_constant(measured)} It has taken {count_of(steps_taken, 'step')}. {explanation}"
    )
    evidence = {
        "loss": measured.inference_loss,
        "constant_loss": measured.training.constant_loss,
        "steps_taken": steps_taken,
    }
    return Finding("not_learning", message, remedy, evidence)


def _only_memorises(measured: Measurements, remedies: RemedyWriter) -> Finding | None:
    """Reports a trained model that beats a constant on its training rows only."""
    validation = measured.validation
    if validation is None or not measured.optimizer.steps_taken:
        return None
    if validation.improvement(validation.loss) > 0:
        return None
    explanation = (
        f"But on validation rows its loss is {validation.loss:.3g}, against "
        f"{validation.constant_loss:.3g}, so what it has learnt holds only for the training rows."
    )
    remedy = remedies.write(
        "Check that the inputs bear on the targets, and that the validation rows are prepared as "
        "the training rows are. Stop early, so as not to memorise noise.",
        train={"early_stopping": True},
    )
    return _not_learning_finding(measured, explanation, remedy)


def _could_learn(
    measured: Measurements, remedies: RemedyWriter, search: RateSearch, best: Trial
) -> Finding | None:
    """Explains why the model has not learnt, although the trial `best` has."""
    own = search.own
    if own is not None and not _trial_learns(measured, search, own):
        return _rate_finding(measured, remedies, search, own, best)
    if not measured.optimizer.steps_taken:
        return None
    if own is None:
        explanation = f"With Adam, {_describe(search)} reach {best.loss:.3g}."
        adam = {"optimizer": {"adam": {"learning_rate": best.learning_rate}}}
        remedy = remedies.write("Train for longer, or start with Adam.", train=adam)
    elif search.from_initial_weights:
        explanation = f"Training has gone wrong, since {_describe(search)} reach {own.loss:.3g}."
        remedy = remedies.write(
            "Keep the best epoch. If the rows are sorted, shuffle them.",
            train={"early_stopping": True},
        )
    else:
        explanation = f"It can still learn: {_describe(search)} reach {own.loss:.3g}."
        remedy = remedies.write(
            "Train for more epochs. If the rows are sorted, shuffle them, and if a schedule has "
            "ended, lengthen it."
        )
    return _not_learning_finding(measured, explanation, remedy)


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
