"""What a check collects, in one form for this engine and for any server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samebits.audit.probes import Probe

RIVALS = 20  # the most alternatives that servers commonly list for a token

TokenKey = int | bytes  # an id, or the token's bytes where a server gives no ids


@dataclass(frozen=True)
class Token:
    key: TokenKey
    text: str
    logprobs: Mapping[TokenKey, float]  # its own, and those of the likeliest tokens if known


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: Sequence[Token] | None  # None if no log-probabilities came with it
    finish_reason: str | None = None
    digest: str | None = None
    fingerprint: str | None = None
    cached_tokens: int | None = None


@dataclass(frozen=True)
class Failure:
    message: str


Outcome = Reply | Failure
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
