"""What a check collects."""

from collections.abc import Sequence
from dataclasses import dataclass

from samebits.audit.probes import Probe
from samebits.comparison.replies import Outcome, Reply

RIVALS = 20  # the most alternatives that servers commonly list for a token

Outcomes = Sequence[tuple[int, Outcome]]  # by the index of the probe, which may repeat


@dataclass(frozen=True)
class Run:
    """The prompts under one condition. `how` says what happened, as far as it can be seen."""

    name: str
    how: str
    outcomes: Outcomes


@dataclass(frozen=True)
class Audit:
    subject: str
    probes: Sequence[Probe]
    alone: Sequence[Reply]  # one for each probe; every run is compared with these
    runs: Sequence[Run]
    notes: Sequence[str] = ()


def cached_tokens(outcomes: Outcomes) -> int | None:
    """None if a server does not say."""
    counts = [o.cached_tokens for _, o in outcomes if isinstance(o, Reply)]
    return sum(filter(None, counts)) if any(count is not None for count in counts) else None
