"""`samebits report`."""

from pathlib import Path
from typing import Annotated

import typer

from samebits.jobs.accuracy.report import Report
from samebits.util import progress


def report(
    results: Annotated[Path, typer.Argument(help="A job's output.")],
    page: Annotated[
        Path | None,
        typer.Option("--html", "-o", help="By default the output's name, with .html added."),
    ] = None,
    gold_column: Annotated[str | None, typer.Option(help="In place of the job's own.")] = None,
) -> None:
    """Draw a labelling job's accuracy, confusion, calibration and mistakes as one page."""
    made, page = Report(results, gold_column), page or results.with_name(f"{results.name}.html")
    made.write(page.expanduser())
    print("\n".join(made.tally.lines()))
    progress.note(f"wrote {page}")
