"""Other limits and arrival times over a model that is already loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from samebits.engine.core import Engine
from samebits.engine.requests.ticket import Ticket
from samebits.runtime.variant import Variant


def new_engine(variant: Variant, **limits: Any) -> Engine:
    """It has an empty cache of its own. Use it only while the variant is idle."""
    engine = variant.engine
    own = replace(engine.limits, **limits)
    return Engine(engine.version, own, engine.share, lambda work: work(), engine.draft_model)


def steps(engine: Engine, tickets: Sequence[Ticket], arrivals: Sequence[int]) -> Iterator[None]:
    """Run them on this thread, each arriving at exactly its step. Yields after every step."""
    step, last = 0, max(arrivals)
    while step <= last or engine.is_busy:
        for ticket, arrival in zip(tickets, arrivals, strict=True):
            if arrival == step:
                engine.add(ticket)
        if engine.is_busy:
            engine.step()
            yield
        step += 1
