"""Every race against the peers: python benchmarks/run.py [SECTION ...] [--rounds N]

It needs the `benchmarks` extra, which `tox -e benchmarks` installs. The table goes to standard
output, and every contestant's time to standard error.
"""

import argparse
import importlib
import sys

import harness

SECTIONS = ("steps", "jobs", "counterparts", "time_to_loss", "shapes", "replicas", "sweep")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    harness.print_header(
        "Work", "Ours", "Fastest peer", "Speed", "Target", "Peak MB, ours / peer", "Above the floor"
    )
    for section in options.sections:
        for race in importlib.import_module(section).races(options.rounds):
            harness.print_row(*race.row())
            times = (f"{peer} {harness.duration(runs)}" for peer, runs in race.peers.items())
            print(f"{race.title}: {'; '.join(times)}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
