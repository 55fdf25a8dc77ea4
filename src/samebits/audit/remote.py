"""The runs of a check on a server, whose batches and chunks a client can only provoke."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable, Sequence

from samebits.audit.client import Client, ServerError, Target
from samebits.audit.probes import (
    Audit,
    Outcomes,
    Probe,
    Run,
    Survey,
    cached_tokens,
    filler_probe,
    picture_probe,
)
from samebits.comparison.replies import Failure, Outcome, Reply
from samebits.util import progress

_FILLERS = 4


async def audit_server(target: Target, plan: Survey) -> Audit:
    client, probes, notes = Client(target, plan.sampling), list(plan.probes), []
    raw = isinstance(probes[0].prompt, str)
    async with client.http:
        if target.embeds:
            return await _audit_vectors(client, probes)
        await client.negotiate(raw)
        if plan.sampling["temperature"] and not client.takes_seed:
            raise ServerError("the server refuses a seed, so only --temperature 0 can be checked")
        if plan.image_probes:
            if await client.accepts(picture_probe("a trial", (256, 64), "green")):
                probes += plan.image_probes
            else:
                notes.append("The server refused an image, so only text was checked.")
        alone = await _alone(client, probes)
        runs = await _runs(client, probes, target.concurrency, raw)
    if cached := cached_tokens(runs[0].outcomes):
        notes.append(
            f"The server took {cached:,} prompt tokens of the batched run from its cache, so they "
            "were not computed in a batch. Turn its prefix cache off to check those too."
        )
    return Audit(f"{client.model!r} at {client.address}", probes, alone, runs, notes)


async def _audit_vectors(client: Client, probes: Sequence[Probe]) -> Audit:
    alone = [(await client.embed([probe]))[0] for probe in probes]
    half = list(range(len(probes)))[::-2]
    apart = await asyncio.gather(*(client.embed([probe]) for probe in probes))
    runs = [
        Run("batched", "in one request", list(enumerate(await client.embed(probes)))),
        Run(
            "shuffled",
            "every other, backwards",
            list(zip(half, await client.embed([probes[i] for i in half]), strict=True)),
        ),
        Run(
            "concurrent",
            f"{len(probes)} requests at once",
            [(i, one) for i, (one,) in enumerate(apart)],
        ),
    ]
    return Audit(f"{client.model!r} at {client.address}", probes, alone, runs)


async def _alone(client: Client, probes: Sequence[Probe]) -> list[Reply]:
    answers = []
    with progress.bar("alone", len(probes), unit="prompt", leave=False) as bar:
        for probe in probes:
            if isinstance(outcome := await client.ask(probe), Failure):
                raise ServerError(f"{probe.name}: {outcome.message}")
            answers.append(outcome)
            bar.update()
    if not any(answer.text or answer.tokens for answer in answers):
        raise ServerError("every answer is empty, so there is nothing to compare")
    return answers


async def _runs(client: Client, probes: Sequence[Probe], concurrency: int, raw: bool) -> list[Run]:
    in_order = list(enumerate(probes))
    # A few prompts are repeated, so that the load is as high as was asked for.
    crowd = [in_order[place % len(probes)] for place in range(max(concurrency, len(probes)))]
    fillers = [filler_probe(secrets.token_hex(8), raw) for _ in range(_FILLERS)]
    served = 0

    async def ask_twice(probe: Probe) -> Outcome:
        await client.ask(probe, cold=False, max_tokens=1)
        return await client.ask(probe, cold=False)

    async def ask_behind_a_filler(probe: Probe) -> Outcome:
        """Long new prompts use up a step's token budget, so ours are cut at other places."""
        nonlocal served
        if not fillers:
            return await client.ask(probe)
        filler = client.ask(fillers.pop(), max_tokens=1)
        filled, outcome = await asyncio.gather(filler, client.ask(probe))
        served += isinstance(filled, Reply)
        return outcome

    batched = await _run("batched", crowd, concurrency, client.ask)
    warm = await _run("cache-warm", in_order, 1, ask_twice)
    cached = cached_tokens(warm)
    # Each request starts as another ends, and so joins the rest in mid-answer.
    order, few = random.Random(0).sample(crowd, len(crowd)), max(2, concurrency // 3)
    shuffled = await _run("shuffled", order, few, client.ask)
    beside_fillers = concurrency - min(_FILLERS, concurrency // 2)
    chunked = await _run("chunked", in_order, beside_fillers, ask_behind_a_filler)
    return [
        Run("batched", f"{concurrency} at once", batched),
        Run(
            "cache-warm", "each sent twice" if cached is None else f"{cached:,} tokens cached", warm
        ),
        Run("shuffled", f"staggered, {few} at once", shuffled),
        Run("chunked", f"beside {served} long prompt{'s' * (served != 1)}", chunked),
    ]


async def _run(
    name: str,
    probes: Sequence[tuple[int, Probe]],
    at_once: int,
    ask: Callable[[Probe], Awaitable[Outcome]],
) -> Outcomes:
    places = asyncio.Semaphore(at_once)

    async def in_turn(index: int, probe: Probe) -> tuple[int, Outcome]:
        async with places:
            outcome = await ask(probe)
        bar.update()
        return index, outcome

    with progress.bar(name, len(probes), unit="prompt", leave=False) as bar:
        return await asyncio.gather(*(in_turn(index, probe) for index, probe in probes))
