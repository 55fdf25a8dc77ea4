"""The runs of a check on this engine, all over one loaded model."""

import random
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from samebits.audit.probes import Probe, Survey
from samebits.audit.replies import RIVALS, Audit, Failure, Outcome, Reply, Run, Token
from samebits.audit.stepping import new_engine, steps
from samebits.engine.core import Engine
from samebits.engine.request import Request
from samebits.errors import CapacityError, GenerationError, SamebitsError
from samebits.models.vision import blocks_for
from samebits.outputs import RequestOutput
from samebits.params import SamplingParams
from samebits.prompts.chat import ChatOptions
from samebits.runtime.pipeline import Pipeline
from samebits.util import progress

_CHUNK = 13  # shares no factor with a cache block, a vector or a tile


def audit_engine(pipeline: Pipeline, plan: Survey) -> Audit:
    probes = [*plan.probes, *(plan.image_probes if pipeline.takes_images else ())]
    params = SamplingParams(**plan.sampling, logprobs=RIVALS)
    runner = _Runner(pipeline, [_prepare(pipeline, probe, params) for probe in probes])
    alone = []
    for probe, outcome in zip(probes, runner.alone(), strict=True):
        if isinstance(outcome, Failure):
            raise GenerationError(f"{probe.name}: {outcome.message}")
        alone.append(outcome)
    runs = [*runner.batched_then_warm(), runner.shuffled(), runner.chunked()]
    return Audit(f"{pipeline.name} ({pipeline.fingerprint})", probes, alone, runs)


def _prepare(pipeline: Pipeline, probe: Probe, params: SamplingParams) -> Request:
    try:
        if isinstance(probe.prompt, str):
            return pipeline.prepare_raw(probe.prompt, params)
        return pipeline.prepare_chat(probe.prompt, params, ChatOptions())
    except SamebitsError as error:
        error.args = (f"{probe.name}: {error}",)
        raise


@dataclass(frozen=True)
class _Trace:
    outcomes: list[tuple[int, Outcome]]
    most_at_once: int


class _Runner:
    def __init__(self, pipeline: Pipeline, requests: Sequence[Request]) -> None:
        self._pipeline = pipeline
        self._requests = requests
        self._in_order = list(range(len(requests)))
        blocks = [blocks_for(len(r.prompt.token_ids) + r.sampling.max_tokens) for r in requests]
        # The pipeline's own cache may hold most of the memory, so further ones stay well below it.
        configured = pipeline.engine.limits.cache_blocks
        self._blocks_for_one = min(max(blocks), configured)
        self._blocks_for_many = max(self._blocks_for_one, min(sum(blocks), configured // 4))

    def alone(self) -> list[Outcome]:
        engine = new_engine(
            self._pipeline,
            sequences=1,
            cache_blocks=self._blocks_for_one,
            prefix_caching=False,
            draft_tokens=0,
        )
        return [outcome for _, outcome in self._run("alone", engine, self._in_order).outcomes]

    def batched_then_warm(self) -> list[Run]:
        """On the pipeline's own engine, with the user's settings."""
        engine = self._pipeline.engine
        cold = self._run("batched", engine, self._in_order)
        warm = self._run("cache-warm", engine, self._in_order)
        cached = sum(o.cached_tokens or 0 for _, o in warm.outcomes if isinstance(o, Reply))
        return [
            Run("batched", f"{cold.most_at_once} at once", cold.outcomes),
            Run("cache-warm", f"{cached:,} tokens cached", warm.outcomes),
        ]

    def shuffled(self) -> Run:
        """Requests join others in mid-answer, in a cache so tight that some may be preempted."""
        order = random.Random(0).sample(self._in_order, len(self._in_order))
        blocks = max(self._blocks_for_one, self._blocks_for_many // 3)
        engine = new_engine(self._pipeline, cache_blocks=blocks)
        trace = self._run("shuffled", engine, order, steps_apart=3)
        return Run(
            "shuffled", f"staggered, {engine.scheduler.preemptions} preempted", trace.outcomes
        )

    def chunked(self) -> Run:
        engine = new_engine(
            self._pipeline,
            batched_tokens=_CHUNK,
            cache_blocks=self._blocks_for_many,
            prefix_caching=False,
        )
        trace = self._run("chunked", engine, self._in_order)
        return Run("chunked", f"{_CHUNK} tokens a step", trace.outcomes)

    def _run(self, name: str, engine: Engine, order: Sequence[int], steps_apart: int = 0) -> _Trace:
        tickets = [self._pipeline.new_ticket(self._requests[index]) for index in order]
        arrivals, most_at_once = [place * steps_apart for place in range(len(tickets))], 1
        with progress.bar(name, len(tickets), unit="prompt", leave=False) as bar:
            for _ in steps(engine, tickets, arrivals):
                most_at_once = max(most_at_once, len(engine.scheduler.running))
                bar.update(sum(ticket.future.done() for ticket in tickets) - bar.n)
        outcomes = [_outcome(ticket.future) for ticket in tickets]
        return _Trace(list(zip(order, outcomes, strict=True)), most_at_once)


def _outcome(future: Future[RequestOutput]) -> Outcome:
    try:
        result = future.result(timeout=0)
    except CapacityError:
        raise  # too little memory is no difference between runs
    except SamebitsError as error:
        return Failure(str(error))
    (output,) = result.outputs
    tokens = [
        Token(key, entry[key].decoded_token, {k: value.logprob for k, value in entry.items()})
        for key, entry in zip(output.token_ids, output.logprobs or [], strict=True)
    ]
    return Reply(
        output.text,
        tokens,
        output.finish_reason,
        output.digest,
        result.fingerprint,
        result.num_cached_tokens,
    )
