"""What changed between two result files, and why."""

import contextlib
from pathlib import Path

from samebits.jobs.diff.join import Side, join
from samebits.jobs.diff.page import page
from samebits.jobs.diff.results import ResultFile
from samebits.jobs.diff.summary import Summary


def diff_files(
    first: Path, second: Path, html: Path | None = None, gold_column: str | None = None
) -> Summary:
    a, b = Side("A", ResultFile(first.expanduser())), Side("B", ResultFile(second.expanduser()))
    summary = Summary(a, b, gold_column)
    with page(html.expanduser(), summary) if html else contextlib.nullcontext() as show:
        for pair in join(a, b):
            summary.add(pair)
            if show:
                show(pair)
    return summary
