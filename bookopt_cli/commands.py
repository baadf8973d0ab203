"""Each command calls one library function and prints what it returns."""

import json
import sys
from pathlib import Path

import click

from .library import library, show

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
    show(run.summary())
    sys.exit(1 if run.status == "diverged" else 0)


@main.command()
@_recipe
@_overrides
@_allow_code
def check(recipe: str, overrides: tuple[str, ...], allow_code: bool) -> None:
    """Check a recipe and describe its data and model, without training."""
    with library() as bookopt:
        show(bookopt.check(recipe, overrides, allow_code=allow_code))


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
    show(verdict.summary())
    sys.exit(0 if verdict.identical else 1)


@main.command()
@click.argument("run")
@click.argument("data")
@click.option("-o", "--out", metavar="FILE", required=True, help="A .csv, .tsv or .parquet file.")
@click.option("--spread", is_flag=True, help="Add the spread of the dropout ensemble.")
@click.option("--sheet", help="The workbook's sheet, if several have the columns.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="If no cell shows it.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="If no cell shows it.")
@click.option("--encoding", help="Of a text table, such as cp1251.")
@click.option("--latest-year", type=click.IntRange(1000, 9999), help="For two-digit years.")
@_allow_code
def predict(
    run: str,
    data: str,
    out: str,
    spread: bool,
    sheet: str | None,
    decimal: str | None,
    date_order: str | None,
    encoding: str | None,
    latest_year: int | None,
    allow_code: bool,
) -> None:
    """Predict new rows with a finished run.

    DATA is a table, an .npz, .npy or IDX file, a picture, or a folder of pictures.
    """
    with library() as bookopt:
        predictions = bookopt.predict(
            run,
            data,
            out,
            spread=spread,
            sheet=sheet,
            decimal=decimal,
            date_order=date_order,
            encoding=encoding,
            latest_year=latest_year,
            allow_code=allow_code,
        )
        from keras_bookopt.support.words import count_of

    show(f"Wrote {count_of(len(predictions), 'prediction')} to {out}")


@main.command()
@click.argument("run")
@click.option(
    "-o",
    "--out",
    metavar="PATH",
    help="A .keras file, or else a SavedModel folder.  [default: RUN/exported.keras]",
)
@_allow_code
def export(run: str, out: str | None, allow_code: bool) -> None:
    """Write a finished run's model in stock layers, with its preprocessing."""
    with library() as bookopt:
        show(bookopt.export(run, out, allow_code=allow_code).summary())


@main.command()
@click.argument("subject", metavar="RECIPE_OR_RUN")
@_overrides
@_allow_code
@click.option(
    "-o", "--out", metavar="FILE", help="The page.  [default: diagnosis.html, in the run if any]"
)
def diagnose(subject: str, overrides: tuple[str, ...], allow_code: bool, out: str | None) -> None:
    """Say why training fails, with remedies and a page of plots.

    A recipe is examined at its initial weights, and a run's folder at its saved ones.
    """
    with library() as bookopt:
        from keras_bookopt.commands.outputs import default_diagnosis

        page = out or default_diagnosis(Path(subject))
        report = bookopt.diagnose(subject, out=page, overrides=overrides, allow_code=allow_code)
    show(f"{report.summary()}\n\nThe plots are in {page}")


@main.command()
@_recipe
@_overrides
@_allow_code
@click.option("--out", metavar="DIR", help="The sweep's folder.  [default: sweeps/RECIPE]")
def sweep(recipe: str, overrides: tuple[str, ...], allow_code: bool, out: str | None) -> None:
    """Train every combination under the recipe's `sweep`, and compare them.

    The grid may also be given as in 'sweep.seed=[0,1,2]'. Finished arms are not trained again.
    """
    with library() as bookopt:
        result = bookopt.sweep(recipe, out, overrides, allow_code=allow_code)
    show(result.summary())
    sys.exit(0 if result.best else 1)


@main.command("self-check")
@click.option("--distribute", metavar="YAML", help="As in a recipe: mirrored, multi_worker or tpu.")
@click.argument("optimizers", nargs=-1, metavar="[OPTIMIZER]...")
def self_check(distribute: str | None, optimizers: tuple[str, ...]) -> None:
    """Compare a few steps on this machine's GPU or TPU with the CPU."""
    with library() as bookopt:
        found = bookopt.self_check(distribute, optimizers)
    show(found.summary())
    sys.exit(0 if found.passed else 1)


@main.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    with library() as bookopt:
        click.echo(json.dumps(bookopt.json_schema()))
