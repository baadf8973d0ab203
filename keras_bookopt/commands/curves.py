"""Draws `curves.png`."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..support import files
from .logs import EpochRow

_PANELS_ACROSS = 3

# Matplotlib's fonts and its parser of formulas are shared, and not safe with threads.
_drawing_lock = threading.Lock()


@contextlib.contextmanager
def saved_figure(
    path: Path, size: tuple[float, float], dpi: int, layout: Any = None
) -> Iterator[Any]:
    """Yields a figure of that size in inches, and then writes it as a PNG file."""
    with _drawing_lock:
        from matplotlib.figure import Figure

        figure = Figure(figsize=size, layout=layout)
        yield figure
        with files.replacing(path) as draft:
            figure.savefig(draft, dpi=dpi, format="png")


def draw(history: list[EpochRow], path: Path) -> None:
    """Draws one panel for each logged quantity."""
    columns = dict.fromkeys(name for row in history for name in row)
    names = [n for n in columns if n not in ("epoch", "phase") and not n.startswith("val_")]
    names = names or ["loss"]
    across, down = min(len(names), _PANELS_ACROSS), math.ceil(len(names) / _PANELS_ACROSS)
    with saved_figure(path, (4.6 * across, 3.4 * down), dpi=110) as figure:
        figure.subplots_adjust(0.14 / across, 0.14 / down, 0.98, 1 - 0.09 / down, 0.28, 0.38)
        for position, name in enumerate(names, 1):
            _draw_panel(figure.add_subplot(down, across, position), history, name)


def _draw_panel(panel: Any, history: list[EpochRow], name: str) -> None:
    """Draws a quantity in training and in validation, with a line where each phase begins."""
    from matplotlib import ticker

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
    if any(f"val_{name}" in row for row in history):
        panel.legend(loc="upper right" if shown[0] > shown[-1] else "lower right")
