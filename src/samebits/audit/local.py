"""The runs of a check on this engine, all over one loaded model."""

import functools
import random
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from samebits.audit.probes import RIVALS, Audit, Outcomes, Probe, Run, Survey, cached_tokens
from samebits.audit.stepping import new_engine, steps
from samebits.chat.templates.renderer import ChatOptions
from samebits.comparison.replies import Failure, Outcome, Reply, Token
from samebits.device.protocol import blocks_for
from samebits.engine.requests.request import Request
from samebits.errors import CapacityError, GenerationError, SamebitsError
from samebits.outputs import PoolingRequestOutput, RequestOutput
from samebits.params import PoolingParams, SamplingParams
from samebits.runtime.variant import Variant
from samebits.util import progress

_QUERY = "Who bakes the bread?"  # for a model that scores pairs
_CHUNK = 13  # shares no factor with a cache block, a vector or a tile


@dataclass(frozen=True)
class _Trace:
    outcomes: Outcomes
    most_at_once: int
    preemptions: int


def audit_engine(variant: Variant, plan: Survey) -> Audit:
    probes = [*plan.probes, *(plan.image_probes if variant.takes_images else ())]
    params = SamplingParams(**plan.sampling, logprobs=RIVALS)
    requests = [(index, _prepare(variant, probe, params)) for index, probe in enumerate(probes)]
    blocks = [blocks_for(len(r.prompt.token_ids) + r.sampling.max_tokens) for _, r in requests]
    # The variant's own cache may hold most of the memory, so further ones stay well below it.
    configured = variant.engine.limits.cache_blocks
    for_one = min(max(blocks), configured)
    for_many = max(for_one, min(sum(blocks), configured // 4))

    alone, run = [], functools.partial(_run, variant)
    plainest = {"sequences": 1, "prefix_caching": False, "draft_tokens": 0}
    for index, outcome in run("alone", requests, cache_blocks=for_one, **plainest).outcomes:
        if isinstance(outcome, Failure):
            raise GenerationError(f"{probes[index].name}: {outcome.message}")
        alone.append(outcome)
    both_ways = variant.engine.model.both_ways  # no cache to warm, and one step for each text
    cold = run("batched", requests)
    runs = [Run("batched", f"{cold.most_at_once} at once", cold.outcomes)]
    if not both_ways:
        warm = run("cache-warm", requests).outcomes
        runs.append(Run("cache-warm", f"{cached_tokens(warm) or 0:,} tokens cached", warm))
    # Requests join others in mid-answer, in a cache so tight that some may be preempted.
    order, tight = random.Random(0).sample(requests, len(requests)), max(for_one, for_many // 3)
    apart = 3 if variant.task == "generate" else 0  # a text that is only read leaves in one step
    shuffled = run("shuffled", order, steps_apart=apart, cache_blocks=tight)
    how = f"staggered, {shuffled.preemptions} preempted" if apart else "in another order"
    runs.append(Run("shuffled", how, shuffled.outcomes))
    if not both_ways:
        chunked = run(
            "chunked", requests, batched_tokens=_CHUNK, cache_blocks=for_many, prefix_caching=False
        )
        runs.append(Run("chunked", f"{_CHUNK} tokens a step", chunked.outcomes))
    return Audit(f"{variant.name} ({variant.fingerprint})", probes, alone, runs)


def _prepare(variant: Variant, probe: Probe, params: SamplingParams) -> Request:
    try:
        if (task := variant.task) != "generate":
            texts = [_QUERY, probe.prompt] if task == "score" else [probe.prompt]
            asked = PoolingParams(truncate_prompt_tokens=-1)
            return variant.pooler(task).plan(task, [texts], [asked]).requests[0]
        if isinstance(probe.prompt, str):
            return variant.prepare_raw(probe.prompt, params)
        return variant.prepare_chat(probe.prompt, params, ChatOptions())
    except SamebitsError as error:
        error.args = (f"{probe.name}: {error}",)
        raise


def _run(
    variant: Variant,
    name: str,
    requests: Sequence[tuple[int, Request]],
    steps_apart: int = 0,
    **limits: int,
) -> _Trace:
    """Without `limits`, on the variant's own engine, with the user's settings."""
    engine = new_engine(variant, **limits) if limits else variant.engine
    tickets = {index: variant.new_ticket(request) for index, request in requests}
    arrivals, most_at_once = [place * steps_apart for place in range(len(tickets))], 1
    with progress.bar(name, len(tickets), unit="prompt", leave=False) as bar:
        done = 0
        for _ in steps(engine, list(tickets.values()), arrivals):
            ended = sum(ticket.future.done() for ticket in tickets.values()) - done
            most_at_once = max(most_at_once, len(engine.scheduler.running) + ended)
            done += ended
            bar.update(ended)
    outcomes = [(index, _outcome(ticket.future)) for index, ticket in tickets.items()]
    return _Trace(outcomes, most_at_once, engine.scheduler.preemptions)


def _outcome(future: Future[RequestOutput | PoolingRequestOutput[Any]]) -> Outcome:
    try:
        result = future.result(timeout=0)
    except CapacityError:
        raise  # too little memory is no difference between runs
    except SamebitsError as error:
        return Failure(str(error))
    if isinstance(result, PoolingRequestOutput):
        values, *_ = vars(result.outputs).values()
        values = values if isinstance(values, list) else [values]
        return Reply("", None, digest=result.digest, fingerprint=result.fingerprint, values=values)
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
