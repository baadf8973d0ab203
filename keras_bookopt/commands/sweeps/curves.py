"""Draws a sweep's `curves.png`."""

from pathlib import Path
from typing import Any

import numpy as np

from ...support.words import printable
from ..curves import saved_figure
from .ranking import RankedSetting

_MOST_LINES = 20
_MOST_BANDS = 6


def draw(ranked: list[RankedSetting], metric: str, path: Path) -> None:
    """Draws each setting's mean over the seeds, in a band from the lowest to the highest."""
    shown = ranked[:_MOST_LINES]
    views = list(dict.fromkeys([("loss", "step"), (metric, "step"), (metric, "seconds")]))
    size = (4.1 * len(views) + 2.6, max(3.6, 0.22 * len(shown)))
    with saved_figure(path, size, dpi=90, layout="constrained") as figure:
        _draw_panels(figure, shown, views)


def _draw_panels(figure: Any, shown: list[RankedSetting], views: list[tuple[str, str]]) -> None:
    """Each view is the name of a logged quantity, and what to plot it against."""
    for panel, (name, axis) in zip(figure.subplots(1, len(views)), views, strict=True):
        lines = [
            _draw_curve(panel, setting, name, axis, position, len(shown) <= _MOST_BANDS)
            for position, setting in enumerate(shown)
        ]
        _set_limits(panel, [line for line in lines if len(line)], name)
        panel.set_title("training loss" if name == "loss" else name)
        panel.set_xlabel("seconds, without compiling" if axis == "seconds" else axis)
        ends = [line.get_xdata()[-1] for line in panel.lines if len(line.get_xdata())]
        if ends and max(ends) > 20 * min(ends) > 0:
            panel.set_xscale("log")
        else:
            panel.locator_params("x", nbins=5)
        panel.grid(alpha=0.3)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right upper", fontsize=9
    )


def _draw_curve(
    panel: Any, setting: RankedSetting, name: str, axis: str, position: int, band: bool
) -> np.ndarray:
    runs = [[(e[axis], e.get(name)) for e in arm["epochs"]] for arm in setting.arms]
    table = np.full((len(runs), max(map(len, runs)), 2), np.nan)
    for row, run in zip(table, runs, strict=True):
        row[: len(run)] = np.array(run, float).reshape(-1, 2)
    # Only as far as every seed that has any epochs went.
    table = table[np.isfinite(table[:, :1]).all(axis=(1, 2))]
    table = table[:, np.isfinite(table).all(axis=(0, 2))]
    rate = f", rate {setting.learning_rate:g}" if setting.learning_rate else ""
    note = " (diverged)" if setting.diverged else ""
    # Matplotlib hides a label that starts with an underscore, and takes dollars for mathematics.
    label = printable(f" {setting.label}{rate}{note}").replace("$", r"\$")
    color, dashes = f"C{position % 10}", "-" if position < 10 else "--"
    x, y = table.mean(axis=0).T if table.size else (np.zeros(0), np.zeros(0))
    marker = "." if len(x) < 10 else ""
    panel.plot(x, y, dashes, color=color, label=label, linewidth=1.3, marker=marker)
    if table.size and band:
        panel.fill_between(
            x, table[..., 1].min(0), table[..., 1].max(0), color=color, alpha=0.15, lw=0
        )
    return y


def _set_limits(panel: Any, lines: list[np.ndarray], name: str) -> None:
    """Keeps a wild start, or one arm on its way to infinity, from flattening the rest."""
    if not lines:
        return
    low, high = min(map(np.min, lines)), max(map(np.max, lines))
    if name.endswith("accuracy"):
        low = min(np.min(line[len(line) // 5 :]) for line in lines)
        margin = (high - low) / 10 or 0.01
        panel.set_ylim(low - margin, high + margin)
    elif low > 0 and high > 10 * low:
        panel.set_yscale("log")
        panel.set_ylim(low / 2, 2 * min(high, 1e3 * min(line[0] for line in lines)))
