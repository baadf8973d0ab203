"""Diagnoses a model, and presents the result as text or as a page."""

import base64
import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ..objective.surface import as_batch
from ..support import checks, files
from ..support.errors import InputError, WriteError
from ..support.words import count_of
from ..training import data_checks
from ..training.sources import DEFAULT_BATCH_SIZE
from . import plots
from .findings import Finding
from .measurements import MAX_ROWS, Measurements, measure
from .remedies import RemedyWriter
from .rules import apply_rules
from .rules.learning import untrained_verdict

_STYLE = """
body {font: 16px/1.5 system-ui, sans-serif; max-width: 74rem; margin: 2rem auto; padding: 0 1rem}
pre {background: #f3f3f3; padding: .8rem; white-space: pre-wrap}
main {display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fit, minmax(min(30rem, 100%), 1fr))}
figure {margin: 0} img {max-width: 100%} figcaption, small {color: #555}
"""


@dataclass(frozen=True)
class Report:
    """The result of `diagnose`.

    Attributes:
        findings: The faults that were found, with causes before symptoms.
        measurements: The numbers that the findings and the plots rest on.

    Example:
        >>> report = bookopt.diagnose(model, x, y)
        >>> kinds = [finding.kind for finding in report.findings]
    """

    findings: list[Finding]
    measurements: Measurements

    @property
    def eigenvalues(self) -> np.ndarray:
        """The Hessian's lowest and highest eigenvalue, with estimates of some in between."""
        spectrum = self.measurements.spectrum
        return np.zeros(0) if spectrum is None else spectrum.values

    def _facts(self) -> str:
        measured, values = self.measurements, self.eigenvalues
        curvature = f", curvature {values[0]:.3g} to {values[-1]:.3g}" if len(values) else ""
        return (
            f"On {count_of(measured.rows, 'row')}: loss {measured.loss:.4g}, gradient norm "
            f"{measured.gg**0.5:.3g}{curvature}."
        )

    def _verdict(self) -> str:
        measured = self.measurements
        if self.findings:
            verdict = f"{count_of(len(self.findings), 'finding')}."
        elif measured.optimizer.steps_taken or not measured.rate_searches:
            verdict = "No fault was found."
        else:
            verdict = untrained_verdict(measured)
        if measured.validation is None:
            verdict += " Overfitting was not checked: that needs validation data."
        return verdict

    def summary(self) -> str:
        """Returns the findings and their remedies as text."""
        parts = [f"{self._facts()}\n{textwrap.fill(self._verdict(), 100)}"]
        for rank, finding in enumerate(self.findings, 1):
            message = textwrap.fill(
                f"{rank}. {finding.kind}: {finding.message}", 100, subsequent_indent="   "
            )
            parts.append(f"{message}\n\n{finding.remedy}")
        return "\n\n".join(parts)

    __str__ = summary

    def page(self) -> str:
        """Returns the findings and the plots as HTML that needs no other file."""
        parts = [
            '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><title>Diagnosis</title>',
            f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
            f"<h1>Diagnosis</h1><p>{html.escape(f'{self._facts()} {self._verdict()}')}</p>",
        ]
        for rank, finding in enumerate(self.findings, 1):
            parts.append(
                f"<h2>{rank}. {finding.kind}</h2><p>{html.escape(finding.message)}</p>"
                f"<pre>{html.escape(finding.remedy)}</pre>"
            )
        figures, absent = [], []
        for title, picture, caption in plots.draw_all(self.measurements):
            if picture is None:
                absent.append(f"<p><small>{title}: not drawn. {caption}</small></p>")
                continue
            source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
            figures.append(
                f'<figure><h3>{title}</h3><img alt="{title}" src="{source}">'
                f"<figcaption>{caption}</figcaption></figure>"
            )
        return "\n".join(
            [*parts, "<h2>Measurements</h2><main>", *figures, "</main>", *absent, "</html>"]
        )

    def save(self, path: str | Path) -> None:
        """Writes the page.

        Args:
            path: An .html file. Missing folders are made.

        Raises:
            InputError: If the name is not an .html file's.
            WriteError: If the disk is full or read-only.
        """
        path, page = Path(path), self.page()
        check_page_path(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as draft:
                draft.write_text(page, "utf-8")
        except OSError as error:
            cause = error.__cause__ if isinstance(error, WriteError) else error
            raise WriteError(
                f"Can't write {path}: {getattr(cause, 'strerror', None) or cause}. Choose another "
                "place for the page with --out."
            ) from error


def check_page_path(path: Path) -> None:
    """Raises `InputError` unless `Report.save` may write to this path."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The page's name must end in .html, but is {path}.")


def diagnose_model(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    validation_data: Any = None,
    batch_size: int | None = None,
    initial_weights: Sequence[Any] | None = None,
    seed: int = 0,
    remedies: RemedyWriter | None = None,
) -> Report:
    """Diagnoses a compiled model. `remedies` suits a recipe, and the rest is as for `diagnose`."""
    batch_size = checks.integer(
        "batch_size", DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    )
    training_rows = _draw_rows("training", (x, y, sample_weight), seed)
    validation_rows = None
    if validation_data is not None:
        validation_rows = _draw_rows("validation", validation_data, seed)
    if initial_weights is not None:
        initial_weights = _trainable_part(model, initial_weights)
    with np.errstate(all="ignore"):
        measured = measure(model, training_rows, validation_rows, batch_size, initial_weights, seed)
        return Report(apply_rules(measured, remedies or RemedyWriter.for_model(model)), measured)


def _draw_rows(split: str, data: Any, seed: int) -> Any:
    rows = as_batch(*keras.utils.unpack_x_y_sample_weight(data), rows=MAX_ROWS, seed=seed)
    if entry := data_checks.non_finite_entry(rows):
        raise ValueError(f"The {split} `{entry[0]}` has a NaN or an infinity. Fill it in.")
    return rows


def _trainable_part(model: keras.Model, values: Sequence[Any]) -> list[Any]:
    """Returns the values of the trainable weights, given those alone or those of all weights."""
    weights = model.weights if len(values) == len(model.weights) else model.trainable_weights
    if [np.shape(value) for value in values] != [tuple(weight.shape) for weight in weights]:
        raise ValueError(
            "`initial_weights` do not have the shapes of the model's weights. Pass what "
            "`model.get_weights()` returned before training."
        )
    by_weight = dict(zip(map(id, weights), values, strict=True))
    return [by_weight[id(weight)] for weight in model.trainable_weights]
