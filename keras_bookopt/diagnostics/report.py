"""`diagnose`, and the report that it returns."""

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
from ..training import data_checks
from ..training.sources import DEFAULT_BATCH_SIZE
from . import findings, measurements, plots
from .findings import Finding
from .measurements import MOST_ROWS, Measurements

_STYLE = """
body {font: 16px/1.5 system-ui, sans-serif; max-width: 74rem; margin: 2rem auto; padding: 0 1rem}
pre {background: #f3f3f3; padding: .8rem; white-space: pre-wrap}
main {display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fit, minmax(min(30rem, 100%), 1fr))}
figure {margin: 0} img {max-width: 100%} figcaption, small {color: #555}
"""


@dataclass(frozen=True)
class Report:
    """`findings` are ranked with causes before symptoms."""

    findings: list[Finding]
    measurements: Measurements

    @property
    def eigenvalues(self) -> np.ndarray:
        """The Hessian's lowest and highest, and estimates of some in between, in rising order."""
        spectrum = self.measurements.spectrum
        return np.zeros(0) if spectrum is None else spectrum.values

    def _facts(self) -> str:
        m, values = self.measurements, self.eigenvalues
        curvature = f", curvature {values[0]:.3g} to {values[-1]:.3g}" if len(values) else ""
        return f"On {m.rows:,} rows: loss {m.loss:.4g}, gradient norm {m.gg**0.5:.3g}{curvature}."

    def _verdict(self) -> str:
        unchecked = " Overfitting was not checked: that needs validation data."
        count = len(self.findings)
        found = f"{count} finding{'s' * (count > 1)}." if count else "No fault was found."
        return found + unchecked * (self.measurements.validation is None)

    def summary(self) -> str:
        parts = [f"{self._facts()}\n{self._verdict()}"]
        for rank, finding in enumerate(self.findings, 1):
            message = textwrap.fill(
                f"{rank}. {finding.kind}: {finding.message}", 100, subsequent_indent="   "
            )
            parts.append(f"{message}\n\n{finding.remedy}")
        return "\n\n".join(parts)

    __str__ = summary

    def page(self) -> str:
        """HTML that needs no other file."""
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
        for title, picture, caption in plots.pictures(self.measurements):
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
        path = Path(path)
        if path.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"The page's name must end in .html, but is {path}.")
        with files.reporting(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as draft:
            draft.write_text(self.page(), "utf-8")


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
) -> Report:
    pool = as_batch(x, y, sample_weight, rows=MOST_ROWS, seed=seed)
    validation = None
    if validation_data is not None:
        parts = keras.utils.unpack_x_y_sample_weight(validation_data)
        validation = as_batch(*parts, rows=MOST_ROWS, seed=seed)
    for which, batch in (("The", pool), ("The validation", validation)):
        if batch is not None and (entry := data_checks.non_finite_entry(batch)):
            raise ValueError(f"{which} `{entry[0]}` has a NaN or an infinity. Fill it in.")
    if initial_weights is not None and len(initial_weights) == len(model.weights):
        by_id = dict(zip(map(id, model.weights), initial_weights, strict=True))
        initial_weights = [by_id[id(weight)] for weight in model.trainable_weights]
    size = checks.integer("batch_size", DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    with np.errstate(all="ignore"):
        measured = measurements.measure(model, pool, validation, size, initial_weights, seed)
        return Report(findings.find(model, measured), measured)
