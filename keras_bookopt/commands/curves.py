"""Draws `curves.png`."""

import itertools
import math
from pathlib import Path

from .logs import Row

_PANELS_ACROSS = 3


def draw(history: list[Row], path: Path) -> None:
    """One panel for each logged quantity, with a line where each phase begins."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    columns = dict.fromkeys(name for row in history for name in row)
    names = [n for n in columns if n not in ("epoch", "phase") and not n.startswith("val_")]
    names = names or ["loss"]
    across, down = min(len(names), _PANELS_ACROSS), math.ceil(len(names) / _PANELS_ACROSS)
    figure = Figure(figsize=(4.6 * across, 3.4 * down))
    figure.subplots_adjust(0.14 / across, 0.14 / down, 0.98, 1 - 0.09 / down, 0.28, 0.38)
    for position, name in enumerate(names, 1):
        panel = figure.add_subplot(down, across, position)
        panel.set_title(name, parse_math=False)
        shown: list[float] = []
        for label, column in (("training", name), ("validation", f"val_{name}")):
            points = [(row["epoch"], row[column]) for row in history if column in row]
            if points:
                epochs, values = zip(*points, strict=True)
                panel.plot(epochs, values, marker="." if len(points) < 30 else "", label=label)
                shown += values
        if shown and min(shown) > 0 and max(shown) > 20 * min(shown):
            panel.set_yscale("log")
        for before, after in itertools.pairwise(history):
            if before["phase"] != after["phase"]:
                panel.axvline(before["epoch"] + 0.5, color="grey", linestyle=":")
        panel.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
        panel.set_xlabel("epoch")
        panel.grid(alpha=0.3)
        if f"val_{name}" in columns:
            panel.legend(loc="upper right" if shown[0] > shown[-1] else "lower right")
    figure.savefig(path, dpi=110, format="png")
