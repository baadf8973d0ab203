"""The plots of a diagnosis. Each function draws on the axes, and returns a caption."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from .measurements import Measurements

_MAX_NAMED_LAYERS = 25


def draw_all(measured: Measurements) -> Iterator[tuple[str, bytes | None, str]]:
    """Yields each plot's title, PNG and caption. Without data, it yields None and the reason."""
    from matplotlib.figure import Figure

    plots = {
        "Gradient norm by layer": _by_layer,
        "Gradient norm by time step": _by_time,
        "Hessian spectrum": _spectrum,
        "Loss along the gradient": _along_gradient,
        "Loss from the initial weights": _from_initial_weights,
        "Gradient norm by batch": _by_batch,
        "Trials by learning rate": _by_learning_rate,
    }
    for title, draw in plots.items():
        figure = Figure(figsize=(5.6, 3.6), layout="constrained")
        axes, content = figure.add_subplot(), io.BytesIO()
        caption = draw(axes, measured)
        if axes.has_data():
            axes.grid(alpha=0.3)
            figure.savefig(content, dpi=100, format="png")
        yield title, content.getvalue() or None, caption


def _positive(values: Any) -> np.ndarray:
    """Replaces by NaN the values that a logarithmic axis can't show."""
    values = np.array(values, float)
    return np.where(np.isfinite(values) & (values > 0), values, np.nan)


def _as_label(name: str) -> str:
    """Shortens a name, and keeps Matplotlib from reading it as mathematics."""
    return name.replace("$", r"\$")[:20]


def _log_axis(axes: Any) -> None:
    """Makes the y axis logarithmic, over a factor of at least 100 so that flat data look flat."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high < 100 * low:
        middle = np.sqrt(low * high)
        axes.set_ylim(middle / 10, middle * 10)


def _by_layer(axes: Any, measured: Measurements) -> str:
    series = {
        "of its weights": [gradient.weight_norm for gradient in measured.layer_gradients],
        "of its input": [gradient.input_norm for gradient in measured.layer_gradients],
    }
    for label, values in series.items():
        if np.isfinite(values := _positive(values)).any():
            axes.plot(range(1, len(values) + 1), values, marker="o", markersize=4, label=label)
    if not axes.has_data():
        return "Every layer's gradient is zero or not finite."
    _log_axis(axes)
    if len(measured.layer_gradients) <= _MAX_NAMED_LAYERS:
        names = [_as_label(gradient.layer.name) for gradient in measured.layer_gradients]
        axes.set_xticks(range(1, len(names) + 1), names, rotation=60, ha="right", fontsize=8)
    axes.set(xlabel="layer, from input to output", ylabel="norm of the gradient")
    axes.legend()
    return "A steady slope over many decades is a vanishing or an exploding gradient."


def _by_time(axes: Any, measured: Measurements) -> str:
    for gradient in measured.layer_gradients:
        if (
            gradient.norms_by_time is not None
            and np.isfinite(values := _positive(gradient.norms_by_time)).any()
        ):
            axes.plot(range(1, len(values) + 1), values, label=f" {_as_label(gradient.layer.name)}")
    if not axes.has_data():
        return "No recurrent layer has a gradient."
    _log_axis(axes)
    axes.set(xlabel="time step, in the order read", ylabel="norm of the input's gradient")
    axes.legend()
    return "Steps far below the highest can't affect what is learnt."


def _spectrum(axes: Any, measured: Measurements) -> str:
    if measured.spectrum is None:
        return "The curvature is not finite."
    values, shares, error = measured.spectrum
    shares = np.maximum(shares, 1e-12)
    bottom = shares.min() / 10
    axes.vlines(values, bottom, shares, np.where(values < 0, "tab:red", "tab:blue"))
    axes.set(yscale="log", xlabel="eigenvalue", ylabel="share of directions", ylim=(bottom, 2))
    return (
        f"From {values[0]:.4g} to {values[-1]:.4g}, each within {error:.1g}. Red directions curve "
        "down. Plain gradient descent is stable only at rates below 2 over the largest."
    )


def _along_gradient(axes: Any, measured: Measurements) -> str:
    if (profile := measured.along_gradient) is None:
        return "The gradient is zero or not finite."
    rates = np.geomspace(profile.positions[0], profile.positions[-1], 100)
    expected = measured.loss - rates * measured.gg + rates**2 * (measured.ghg or 0) / 2
    axes.plot(profile.positions, profile.losses, marker="o", markersize=4, label="measured")
    low = min(np.nanmin([*profile.losses, measured.loss]), measured.loss)
    span = 3 * (measured.loss - low) or abs(measured.loss) or 1
    axes.plot(rates, expected, "--", label="second-order estimate")
    axes.axhline(measured.loss, color="grey", linewidth=0.8)
    if measured.optimizer.learning_rate and not measured.optimizer.adaptive:
        axes.axvline(
            measured.optimizer.learning_rate,
            color="tab:red",
            linestyle=":",
            label="the learning rate",
        )
    axes.set(xscale="log", xlabel="learning rate of one plain step", ylabel="loss")
    axes.set_ylim(low - span / 10, measured.loss + span)
    axes.legend(loc="upper left")
    return "Above the grey line, a step raises the loss. A sudden rise off the estimate is a cliff."


def _from_initial_weights(axes: Any, measured: Measurements) -> str:
    if (profile := measured.from_initial_weights) is None:
        return "The weights have not moved."
    axes.plot(profile.positions, profile.losses, marker="o", markersize=4)
    axes.axvline(1, color="grey", linestyle=":")
    if np.nanmin(profile.losses) > 0 and np.nanmax(profile.losses) > 50 * np.nanmin(profile.losses):
        axes.set_yscale("log")
    axes.set(xlabel="initial weights (0) to present ones (1)", ylabel="loss")
    return "A hump means that training had to go round an obstacle."


def _by_batch(axes: Any, measured: Measurements) -> str:
    if measured.noise is None or not np.isfinite(norms := _positive(measured.noise.norms)).any():
        return "Training takes the rows in too few batches, or they have no gradient."
    axes.plot(range(1, len(norms) + 1), norms, ".")
    _log_axis(axes)
    axes.set(xlabel=f"batch of {measured.batch_size} rows", ylabel="norm of the gradient")
    return "A point far above the rest is a cliff."


def _by_learning_rate(axes: Any, measured: Measurements) -> str:
    if not measured.rate_searches:
        return "The loss is too low for trials to tell anything, or it is not finite."
    losses = [trial.loss for search in measured.rate_searches for trial in search.trials]
    for search in measured.rate_searches:
        trials = [t for t in search.trials if t.learning_rate > 0 and np.isfinite(t.loss)]
        if trials:
            start = "initial" if search.from_initial_weights else "present"
            rates, ends = [t.learning_rate for t in trials], [t.loss for t in trials]
            axes.plot(rates, ends, marker="o", markersize=4, label=f"from the {start} weights")
    if not axes.has_data():
        return "Every trial diverged."
    search, constant_loss = measured.rate_searches[0], measured.training.constant_loss
    axes.axhline(constant_loss, color="grey", linewidth=0.8)
    if search.own is not None and search.own.learning_rate > 0:
        axes.axvline(search.own.learning_rate, color="tab:red", linestyle=":", label="own rate")
    axes.set(xscale="log", xlabel="learning rate", ylabel=f"loss after {search.steps} steps")
    low = min(*losses, constant_loss)
    span = max(constant_loss, measured.inference_loss) - low or abs(low) or 1
    axes.set_ylim(low - span / 10, low + 1.5 * span)
    axes.legend()
    return "Below the grey line, a trial has learnt something. Trials that diverged are left out."
