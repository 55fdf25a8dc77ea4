"""`samebits replay`."""

from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from samebits.jobs.replay import ReplayOptions, replay_job
from samebits.settings import EngineSettings
from samebits.util.progress import counted


def replay(
    target: Annotated[Path, typer.Option("--output", "-o", help="Its output, which is only read.")],
    engine: EngineSettings,
    asked: ReplayOptions,
    model: Annotated[str | None, typer.Argument(help="In place of the job's own.")] = None,
    source: Annotated[
        Path | None,
        typer.Option("--input", "-i", help="The job's input, unless it lies beside the output."),
    ] = None,
) -> None:
    """Recompute a job's rows, and report any that differ. Settings come from its manifest."""
    summary = replay_job(model, engine, source, target, lambda each: tqdm.write(str(each)), asked)
    if summary.engine_changes:
        print(f"This engine is not the job's: {summary.engine_changes}.")
    if summary.finished_rows < summary.total_rows:
        print(f"The output has only {summary.finished_rows:,} of {summary.total_rows:,} rows.")
    if summary.edited_table_rows:
        print(f"The table differs from the records in {counted(summary.edited_table_rows, 'row')}.")
    verdict = f"{summary.differing_rows:,} differ" if summary.differing_rows else "all match"
    print(f"Replayed {summary.replayed_rows:,} of {summary.finished_rows:,} rows: {verdict}.")
    raise typer.Exit(1 if summary.differing_rows or summary.edited_table_rows else 0)
