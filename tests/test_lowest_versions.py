"""`tox -e oldest` installs the lowest version that the package declares of every dependency."""

import tomllib
from pathlib import Path

TESTS = Path(__file__).parent


def test_the_pins_are_the_declared_minimums():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    pins = (TESTS / "lowest-versions.txt").read_text().split()
    assert pins == [dependency.replace(">=", "==") for dependency in project["dependencies"]]
