"""Other limits and arrival times over a model that is already loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from samebits.engine.core import Engine
from samebits.engine.job import Job
from samebits.pipeline import Pipeline


def new_engine(pipeline: Pipeline, **limits: Any) -> Engine:
    """It has an empty cache of its own. Use it only while the pipeline is idle."""
    engine = pipeline.engine
    return Engine(engine.model, replace(engine.limits, **limits), pipeline.tokenizer.size)


def steps(engine: Engine, jobs: Sequence[Job], arrivals: Sequence[int]) -> Iterator[None]:
    """Run the jobs on this thread, each arriving at exactly its step. Yields after every step."""
    step, last = 0, max(arrivals)
    while step <= last or engine.is_busy:
        for job, arrival in zip(jobs, arrivals, strict=True):
            if arrival == step:
                engine.add(job)
        if engine.is_busy:
            engine.step()
            yield
        step += 1
