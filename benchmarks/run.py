"""Every race against the peers: python benchmarks/run.py [SECTION ...] [--rounds N] [--chart FILE]

It needs the `benchmarks` extra, which `tox -e benchmarks` installs. The table goes to standard
output, and every contestant's time to standard error.
"""

import argparse
import importlib
import sys

import harness

SECTIONS = ("steps", "jobs", "counterparts", "time_to_loss", "shapes", "replicas", "sweep")


def draw(races: list[harness.Race], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1 + 0.2 * len(races)), layout="constrained")
    panel = figure.add_subplot(
        xscale="log", xlabel="speed against the fastest peer (| is the target)"
    )
    for place, race in enumerate(races):
        ratio = race.ratios()[0]
        panel.barh(
            place, ratio - 1, left=1, color="tab:blue" if ratio >= race.target else "tab:orange"
        )
        panel.plot(race.target, place, "k|")
    panel.set_yticks(range(len(races)), [race.title.replace("`", "") for race in races], fontsize=8)
    panel.set_ylim(len(races), -1)
    panel.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
    panel.minorticks_off()
    panel.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--chart", help="A PNG file to write.")
    options, races = parser.parse_args(), []
    harness.print_header(
        "Work", "Ours", "Fastest peer", "Speed", "Target", "Peak MB, ours / peer", "Above the floor"
    )
    for section in options.sections:
        for race in importlib.import_module(section).races(options.rounds):
            races.append(race)
            harness.print_row(*race.row())
            times = (f"{peer} {harness.duration(runs)}" for peer, runs in race.peers.items())
            print(f"{race.title}: {'; '.join(times)}", file=sys.stderr, flush=True)
    if options.chart:
        draw(races, options.chart)


if __name__ == "__main__":
    main()
