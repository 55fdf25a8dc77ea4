"""Batch jobs: a file of requests to a file of results, resumable and the same bytes every time."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from samebits.jobs.settings import JOB_KEYWORDS, JobSettings, RunOptions
from samebits.jobs.summary import BatchSummary
from samebits.llm import LLM
from samebits.params import PoolingParams, SamplingParams
from samebits.settings import EngineSettings
from samebits.util.validation import lists_keywords, take

__all__ = ["BatchSummary", "run_batch"]


@lists_keywords(*JOB_KEYWORDS, *fields(RunOptions))
def run_batch(
    model: str | os.PathLike[str] | LLM,
    input: Any,
    output: str | os.PathLike[str],
    sampling_params: SamplingParams | PoolingParams | None = None,
    *,
    reasoning_effort: str | None = None,
    **keywords: Any,
) -> BatchSummary:
    """Answer each row of `input` with one JSON line of `output`. Call it again to resume.

    `input` is a file, a folder or glob of images, a DataFrame, a `Dataset` or a list of dicts. An
    `output` named .csv, .tsv, .xlsx or .parquet is a table, made from such lines in `output`.jsonl.
    A model that embeds, scores or classifies does that, and takes `PoolingParams`.
    `model` is a loaded `LLM`, or a name to load. A bad row becomes an error record, which the
    summary counts. The keywords are the flags of `samebits batch`, those of `LLM` among them.
    """
    # Imported here, so that `import samebits` does not pay for the readers.
    from samebits.jobs.running.run import run_job
    from samebits.jobs.running.validators import validator_for

    settings = JobSettings.from_keywords(keywords, sampling_params, reasoning_effort)
    options = RunOptions(**take(keywords, fields(RunOptions)))
    engine = EngineSettings.from_keywords("run_batch", keywords)
    validate = validator_for(sampling_params)
    return run_job(model, engine, input, Path(output), settings, options, validate)
