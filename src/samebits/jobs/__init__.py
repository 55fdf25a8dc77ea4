"""Batch jobs: a file of requests to a file of results, resumable and the same bytes every time."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.jobs.summary import BatchSummary
from samebits.llm import LLM
from samebits.params import SamplingParams
from samebits.settings import EngineSettings

__all__ = ["BatchSummary", "run_batch"]


def run_batch(
    model: str | os.PathLike[str] | LLM,
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    *,
    id_column: str | None = None,
    prompt_column: str | None = None,
    image_column: str | None = None,
    template: str | None = None,
    system: str | None = None,
    raw: bool = False,
    encoding: str | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    limit: int | None = None,
    retry_errors: bool = False,
    allow_new_fingerprint: bool = False,
    ray: str | None = None,
    ray_actors: int | None = None,
    use_tqdm: bool = True,
    **engine_settings: Any,
) -> BatchSummary:
    """Answer each row of `input` with one JSON line of `output`. Call it again to resume.

    `model` is a loaded `LLM`, or a name to load with `engine_settings`. A bad row becomes an error
    record, which the summary counts. The keywords are the flags of `samebits batch`.
    """
    # Imported here, so that `import samebits` does not pay for the readers.
    from samebits.jobs.run import RunOptions, run_job
    from samebits.jobs.settings import JobSettings, sampling_json

    settings = JobSettings(
        id_column=id_column,
        prompt_column=prompt_column,
        image_column=image_column,
        template=template,
        system=system,
        raw=raw,
        encoding=encoding,
        chat_template=chat_template,
        chat_template_kwargs=chat_template_kwargs,
        sampling_params=sampling_json(sampling_params),
    )
    options = RunOptions(limit, retry_errors, allow_new_fingerprint, ray, ray_actors, use_tqdm)
    engine = EngineSettings.from_keywords("run_batch", engine_settings)
    return run_job(model, engine, Path(input), Path(output), settings, options)
