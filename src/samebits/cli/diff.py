"""`samebits diff`."""

from pathlib import Path
from typing import Annotated

import typer

from samebits.jobs.diff import diff_files
from samebits.util import progress


def diff(
    a: Annotated[Path, typer.Argument(help="A job's JSONL or table, or OpenAI Batch output.")],
    b: Annotated[Path, typer.Argument(help="Another, in any of those formats.")],
    html: Annotated[
        Path | None, typer.Option("--html", "-o", help="Write a page with the texts side by side.")
    ] = None,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Exit with 0 if only the bits differ.")
    ] = False,
    gold_column: Annotated[
        str | None, typer.Option(help="Holds the right answers; by default the jobs' own.")
    ] = None,
) -> None:
    """Join two result files by id, and say what changed and why. Exits with 1 if any row did."""
    summary = diff_files(a, b, html, gold_column)
    print(summary)
    if html:
        progress.note(f"wrote {html}")
    raise typer.Exit(1 if summary.differs(text_only) else 0)
