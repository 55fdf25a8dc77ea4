"""The runs of a check on a server, whose batches and chunks a client can only provoke."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable, Sequence

from samebits.audit.client import Client, ServerError, Target
from samebits.audit.probes import Probe, Survey, filler_probe, picture_probe
from samebits.audit.replies import Audit, Failure, Outcome, Reply, Run
from samebits.util import progress

_Outcomes = list[tuple[int, Outcome]]
_FILLERS = 4


def audit_server(target: Target, plan: Survey) -> Audit:
    return asyncio.run(_audit(target, plan))


async def _audit(target: Target, plan: Survey) -> Audit:
    client, probes, notes = Client(target, plan.sampling), list(plan.probes), []
    raw = isinstance(probes[0].prompt, str)
    async with client.http:
        await client.negotiate(raw)
        if plan.sampling["temperature"] and not client.takes_seed:
            raise ServerError("the server refuses a seed, so only --temperature 0 can be checked")
        if plan.image_probes:
            if await client.accepts(picture_probe("a trial", (256, 64), "green")):
                probes += plan.image_probes
            else:
                notes.append("The server refused an image, so only text was checked.")
        runner = _Runner(client, probes, target.concurrency)
        alone = await runner.alone()
        runs = [
            await runner.batched(),
            await runner.warm(),
            await runner.shuffled(),
            await runner.chunked(raw),
        ]
    if cached := _cached_tokens(runs[0].outcomes):
        notes.append(
            f"The server took {cached:,} prompt tokens of the batched run from its cache, so they "
            "were not computed in a batch. Turn its prefix cache off to check those too."
        )
    return Audit(f"{client.model!r} at {client.address}", probes, alone, runs, notes)


class _Runner:
    def __init__(self, client: Client, probes: Sequence[Probe], concurrency: int) -> None:
        self._client = client
        self._probes = probes
        self._concurrency = concurrency
        self._in_order = list(range(len(probes)))
        # A few prompts are repeated, so that the load is as high as was asked for.
        self._crowd = [place % len(probes) for place in range(max(concurrency, len(probes)))]

    async def alone(self) -> list[Reply]:
        answers = []
        with progress.bar("alone", len(self._probes), unit="prompt", leave=False) as bar:
            for probe in self._probes:
                outcome = await self._client.ask(probe)
                if isinstance(outcome, Failure):
                    raise ServerError(f"{probe.name}: {outcome.message}")
                answers.append(outcome)
                bar.update()
        if not any(answer.text or answer.tokens for answer in answers):
            raise ServerError("every answer is empty, so there is nothing to compare")
        return answers

    async def batched(self) -> Run:
        outcomes = await self._run("batched", self._crowd, self._concurrency, self._client.ask)
        return Run("batched", f"{self._concurrency} at once", outcomes)

    async def warm(self) -> Run:
        async def ask_twice(probe: Probe) -> Outcome:
            await self._client.ask(probe, cold=False, max_tokens=1)
            return await self._client.ask(probe, cold=False)

        outcomes = await self._run("cache-warm", self._in_order, 1, ask_twice)
        cached = _cached_tokens(outcomes)
        how = "each sent twice" if cached is None else f"{cached:,} tokens cached"
        return Run("cache-warm", how, outcomes)

    async def shuffled(self) -> Run:
        """Each request starts as another ends, and so joins the rest in mid-answer."""
        order = random.Random(0).sample(self._crowd, len(self._crowd))
        at_once = max(2, self._concurrency // 3)
        outcomes = await self._run("shuffled", order, at_once, self._client.ask)
        return Run("shuffled", f"staggered, {at_once} at once", outcomes)

    async def chunked(self, raw: bool) -> Run:
        """Long new prompts use up a step's token budget, so ours are cut at other places."""
        fillers = [filler_probe(secrets.token_hex(8), raw) for _ in range(_FILLERS)]
        served = 0

        async def ask_behind_a_filler(probe: Probe) -> Outcome:
            nonlocal served
            if not fillers:
                return await self._client.ask(probe)
            filled, outcome = await asyncio.gather(
                self._client.ask(fillers.pop(), max_tokens=1), self._client.ask(probe)
            )
            served += isinstance(filled, Reply)
            return outcome

        at_once = self._concurrency - min(_FILLERS, self._concurrency // 2)
        outcomes = await self._run("chunked", self._in_order, at_once, ask_behind_a_filler)
        return Run("chunked", f"beside {served} long prompt{'s' * (served != 1)}", outcomes)

    async def _run(
        self,
        name: str,
        order: Sequence[int],
        at_once: int,
        ask: Callable[[Probe], Awaitable[Outcome]],
    ) -> _Outcomes:
        places = asyncio.Semaphore(at_once)

        async def in_turn(index: int) -> tuple[int, Outcome]:
            async with places:
                outcome = await ask(self._probes[index])
            bar.update()
            return index, outcome

        with progress.bar(name, len(order), unit="prompt", leave=False) as bar:
            return await asyncio.gather(*map(in_turn, order))


def _cached_tokens(outcomes: Sequence[tuple[int, Outcome]]) -> int | None:
    """None if the server does not say."""
    counts = [o.cached_tokens for _, o in outcomes if isinstance(o, Reply)]
    return sum(filter(None, counts)) if any(count is not None for count in counts) else None
