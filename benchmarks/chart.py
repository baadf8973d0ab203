"""Draws the table of races in docs/benchmarks.md as docs/images/speed.png."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)x[^|]*\| ([\d.]+)x(, missed)? \|"

rows = re.findall(ROW, (DOCS / "benchmarks.md").read_text(), re.MULTILINE)
figure = Figure(figsize=(8.5, 1 + 0.2 * len(rows)), layout="constrained")
panel = figure.add_subplot(xscale="log", xlabel="speed against the fastest peer (| is the target)")
for place, (_, ratio, target, missed) in enumerate(rows):
    panel.barh(place, float(ratio) - 1, left=1, color="tab:orange" if missed else "tab:blue")
    panel.plot(float(target), place, "k|")
panel.set_yticks(range(len(rows)), [row[0].replace("`", "") for row in rows], fontsize=8)
panel.set_ylim(len(rows), -1)
ticks = [0.5, 1, 2, 4, 8, 16, 32, 64]
panel.set_xticks(ticks, [f"{tick}x" for tick in ticks])
panel.minorticks_off()
panel.grid(axis="x", alpha=0.3)
figure.savefig(DOCS / "images/speed.png", dpi=90)
