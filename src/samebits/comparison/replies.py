"""An answer, in one form for this engine and for any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
    values: Sequence[float] = ()  # in place of text, from a model that embeds, scores or classifies


@dataclass(frozen=True)
class Failure:
    message: str


Outcome = Reply | Failure
