"""The plots of a diagnosis, each as a title, a PNG and a line on how to read it."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from .measurements import Measurements

_NAMED_LAYERS = 25


def pictures(m: Measurements) -> Iterator[tuple[str, bytes | None, str]]:
    """A plot that has no data gives None, and the reason in place of the line."""
    from matplotlib.figure import Figure

    plots = {
        "Gradient norm by layer": _by_layer,
        "Gradient norm by time step": _by_time,
        "Hessian spectrum": _spectrum,
        "Loss along the gradient": _along_gradient,
        "Loss from the initial weights": _from_start,
        "Gradient norm by batch": _by_batch,
    }
    for title, draw in plots.items():
        figure = Figure(figsize=(5.6, 3.6), layout="constrained")
        panel, content = figure.add_subplot(), io.BytesIO()
        caption = draw(panel, m)
        if panel.has_data():
            panel.grid(alpha=0.3)
            figure.savefig(content, dpi=100, format="png")
        yield title, content.getvalue() or None, caption


def _positive(values: Any) -> np.ndarray:
    values = np.array(values, float)
    return np.where(np.isfinite(values) & (values > 0), values, np.nan)


def _plain(name: str) -> str:
    return name.replace("$", r"\$")[:20]


def _log_axis(panel: Any) -> None:
    """At least a factor of 100, so that an even profile looks even."""
    panel.set_yscale("log")
    low, high = panel.get_ylim()
    if high < 100 * low:
        middle = np.sqrt(low * high)
        panel.set_ylim(middle / 10, middle * 10)


def _by_layer(panel: Any, m: Measurements) -> str:
    series = {
        "by its weights": [f.weights for f in m.flows],
        "by its input": [f.signal for f in m.flows],
    }
    for label, values in series.items():
        if np.isfinite(values := _positive(values)).any():
            panel.plot(range(1, len(values) + 1), values, marker="o", markersize=4, label=label)
    if not panel.has_data():
        return "Every layer's gradient is zero or not finite."
    _log_axis(panel)
    if len(m.flows) <= _NAMED_LAYERS:
        names = [_plain(flow.layer.name) for flow in m.flows]
        panel.set_xticks(range(1, len(names) + 1), names, rotation=60, ha="right", fontsize=8)
    panel.set(xlabel="layer, from input to output", ylabel="norm of the gradient")
    panel.legend()
    return "A steady slope over many decades is a vanishing or an exploding gradient."


def _by_time(panel: Any, m: Measurements) -> str:
    for flow in m.flows:
        if flow.by_time is not None and np.isfinite(values := _positive(flow.by_time)).any():
            panel.plot(range(1, len(values) + 1), values, label=f" {_plain(flow.layer.name)}")
    if not panel.has_data():
        return "No recurrent layer has a gradient."
    _log_axis(panel)
    panel.set(xlabel="time step, in the order read", ylabel="norm of the gradient by the input")
    panel.legend()
    return "Steps far below the highest can't affect what is learnt."


def _spectrum(panel: Any, m: Measurements) -> str:
    if m.spectrum is None:
        return "The curvature is not finite."
    values, shares, error = m.spectrum
    shares = np.maximum(shares, 1e-12)
    bottom = shares.min() / 10
    panel.vlines(values, bottom, shares, np.where(values < 0, "tab:red", "tab:blue"))
    panel.set(yscale="log", xlabel="eigenvalue", ylabel="share of directions", ylim=(bottom, 2))
    return (
        f"From {values[0]:.4g} to {values[-1]:.4g}, each within {error:.1g}. Red directions curve "
        "down. Plain gradient descent is stable only at rates below 2 over the largest."
    )


def _along_gradient(panel: Any, m: Measurements) -> str:
    if (line := m.along_gradient) is None:
        return "The gradient is zero or not finite."
    places = np.geomspace(line.places[0], line.places[-1], 100)
    expected = m.loss - places * m.gg + places**2 * (m.ghg or 0) / 2
    panel.plot(line.places, line.losses, marker="o", markersize=4, label="measured")
    low = min(np.nanmin([*line.losses, m.loss]), m.loss)
    span = 3 * (m.loss - low) or abs(m.loss) or 1
    panel.plot(places, expected, "--", label="second-order estimate")
    panel.axhline(m.loss, color="grey", linewidth=0.8)
    if m.pace.rate and not m.pace.adaptive:
        panel.axvline(m.pace.rate, color="tab:red", linestyle=":", label="the learning rate")
    panel.set(xscale="log", xlabel="learning rate of one plain step", ylabel="loss")
    panel.set_ylim(low - span / 10, m.loss + span)
    panel.legend(loc="upper left")
    return "Above the grey line, a step raises the loss. A sudden rise off the estimate is a cliff."


def _from_start(panel: Any, m: Measurements) -> str:
    if (line := m.from_start) is None:
        return "The weights have not moved."
    panel.plot(line.places, line.losses, marker="o", markersize=4)
    panel.axvline(1, color="grey", linestyle=":")
    if np.nanmin(line.losses) > 0 and np.nanmax(line.losses) > 50 * np.nanmin(line.losses):
        panel.set_yscale("log")
    panel.set(xlabel="initial weights (0) to present ones (1)", ylabel="loss")
    return "A hump means that training had to go round an obstacle."


def _by_batch(panel: Any, m: Measurements) -> str:
    if m.noise is None or not np.isfinite(norms := _positive(m.noise.norms)).any():
        return "Training takes the rows in too few batches, or they have no gradient."
    panel.plot(range(1, len(norms) + 1), norms, ".")
    _log_axis(panel)
    panel.set(xlabel=f"batch of {m.batch_size} rows", ylabel="norm of the gradient")
    return "A point far above the rest is a cliff."
