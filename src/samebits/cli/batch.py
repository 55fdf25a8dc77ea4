"""`samebits batch`."""

from pathlib import Path
from typing import Annotated

import typer

from samebits.cli.options import EFFORT_HELP, ModelArgument
from samebits.jobs.running.run import run_job
from samebits.jobs.settings import JobSettings, RunOptions
from samebits.params import SamplingParams
from samebits.settings import EngineSettings

_INPUT = "JSONL, JSON, CSV, TSV, Excel, Parquet, a prompt a line, or a folder of images."
_OUTPUT = "JSONL, or a table: .csv, .tsv, .xlsx or .parquet."


def batch(
    model: ModelArgument,
    source: Annotated[Path, typer.Option("--input", "-i", help=_INPUT)],
    target: Annotated[Path, typer.Option("--output", "-o", help=_OUTPUT)],
    job: JobSettings,
    options: RunOptions,
    sampling: SamplingParams,
    engine: EngineSettings,
    reasoning_effort: Annotated[str | None, typer.Option(help=EFFORT_HELP)] = None,
) -> None:
    """Answer a file of requests with a file of results. Run it again to resume."""
    settings = JobSettings.from_keywords(dict(vars(job)), sampling, reasoning_effort)
    summary = run_job(model, engine, source, target, settings, options)
    raise typer.Exit(1 if summary.failed_rows else 0)
