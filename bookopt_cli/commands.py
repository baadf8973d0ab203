"""Each command calls one library function and prints what it returns."""

import json
import sys

import click

from .library import library

_recipe = click.argument("recipe")
_overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
_allow_code = click.option(
    "--allow-code", is_flag=True, help="Run the Python files that the recipe names."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="keras_bookopt")
def main() -> None:
    """Train Keras models from YAML recipes. Try: bookopt train digits

    The exit status is 0 when done, 1 if training failed and 2 for bad input.
    """


@main.command()
@_recipe
@_overrides
@_allow_code
@click.option("--out", metavar="DIR", help="The run folder.  [default: runs/RECIPE]")
def train(recipe: str, overrides: tuple[str, ...], allow_code: bool, out: str | None) -> None:
    """Train a recipe and write a run folder.

    RECIPE is a YAML file or the name of a shipped recipe. Each KEY=VALUE changes it, as in
    seed=1 or train.epochs=5. The same command again resumes.
    """
    with library() as bookopt:
        run = bookopt.train(recipe, out, overrides, allow_code=allow_code)
    click.echo(run.summary())
    sys.exit(1 if run.status == "diverged" else 0)


@main.command()
@_recipe
@_overrides
@_allow_code
def check(recipe: str, overrides: tuple[str, ...], allow_code: bool) -> None:
    """Check a recipe and describe its data and model, without training."""
    with library() as bookopt:
        click.echo(bookopt.check(recipe, overrides, allow_code=allow_code))


@main.command()
@click.argument("run")
@_overrides
@_allow_code
def verify(run: str, overrides: tuple[str, ...], allow_code: bool) -> None:
    """Train a finished run again, and confirm its weights or say what differs.

    KEY=VALUE is for data that have moved, as in data.arrays=new/place.npz.
    """
    with library() as bookopt:
        verdict = bookopt.verify(run, overrides, allow_code=allow_code)
    click.echo(verdict.summary())
    sys.exit(0 if verdict.identical else 1)


@main.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    with library() as bookopt:
        click.echo(json.dumps(bookopt.json_schema()))
