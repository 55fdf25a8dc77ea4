"""`samebits embed`: vectors for some texts, or for a file of them."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from samebits.cli.options import ModelArgument
from samebits.errors import InvalidRequestError
from samebits.jobs import run_batch
from samebits.jobs.results.records import pooled_record
from samebits.jobs.settings import RunOptions
from samebits.llm import LLM
from samebits.params import PoolingParams
from samebits.settings import EngineSettings
from samebits.util import progress
from samebits.util.validation import setting

_INPUT = "Embed a file's rows: JSONL, JSON, CSV, TSV, Excel, Parquet, or a text a line."
_OUTPUT = "For --input: .parquet, .jsonl, .csv or .tsv. Run it again to resume."


@dataclass(frozen=True)
class TextColumns:
    id_column: str | None = setting("Instead of id.")
    prompt_column: str | None = setting("Instead of text or prompt.")
    template: str | None = setting('Builds each text: "{title}. {body}", or a file of that.')
    encoding: str | None = setting("Of the input, instead of the one detected.")
    sheet: str | None = setting("Of a workbook, if several fit.")


def embed(
    model: ModelArgument,
    params: PoolingParams,
    columns: TextColumns,
    options: RunOptions,
    engine: EngineSettings,
    texts: Annotated[
        list[str] | None, typer.Argument(help="Each gets a vector; - is stdin.")
    ] = None,
    source: Annotated[Path | None, typer.Option("--input", "-i", help=_INPUT)] = None,
    target: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT)] = None,
) -> None:
    """Print each text's vector as a line of JSON, or embed a file."""
    if source and target and not texts:
        keywords = vars(columns) | vars(options) | vars(engine)
        summary = run_batch(model, source, target, params, **keywords)
        raise typer.Exit(1 if summary.failed_rows else 0)
    if not texts or source or target or (columns, options) != (TextColumns(), RunOptions()):
        raise InvalidRequestError("give either texts, or --input and --output with their flags")
    piped = sys.stdin.read() if "-" in texts else ""
    texts = [piped if text == "-" else text for text in texts]
    with LLM(model, **vars(engine)) as llm:
        results = llm.embed(texts, params)
    for row, (text, result) in enumerate(zip(texts, results, strict=True)):
        print(json.dumps({"prompt": text, **pooled_record(result)}, ensure_ascii=False))
        for warning in result.warnings:
            progress.note(f"row {row}: {warning}")
