"""How two answers to one request differ, and what that says about the cause.

Up to and including the first token that differs, both runs had the same context, so only there can
their log-probabilities be compared. After it even a sound engine goes its own way.
"""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from samebits.comparison.replies import Failure, Outcome, Reply, Token, TokenKey

# Rounding to bfloat16 moves a likely token's log-probability by tenths. Attending to a few tokens
# of padding already moves it by more than 1.
_GROSS_GAP = 1.0
# Drift flips only close calls, though a penalty can make them look less close than they were.
_GROSS_LEAD = 4.0
# Of a vector's length. Eight-bit activations that are scaled by batch move it by up to a fifth.
_GROSS_SHARE = 0.3
_LIKELY = math.log(0.02)
_LEAST_CHANCE = 1e-7  # what float32 can leave unseen beside a token that looks certain
_BEFORE, _AFTER = 20, 36  # characters of an excerpt, around the first that differs


class Kind(enum.IntEnum):
    """From best to worst."""

    SAME = enum.auto()
    DRIFT = enum.auto()
    SAMPLING = enum.auto()  # equal log-probabilities, and yet another token
    UNEXPLAINED = enum.auto()  # another answer, without the log-probabilities to say why
    FAILED = enum.auto()
    GROSS = enum.auto()


@dataclass(frozen=True)
class Difference:
    kind: Kind
    token: int | None = None  # the index of the first that differs
    gap: float | None = None  # the largest in any log-probability, or a lower bound on it


def compare(alone: Reply, other: Outcome, greedy: bool) -> Difference:
    if isinstance(other, Failure):
        return Difference(Kind.FAILED)
    if alone.values:
        return _compare_values(alone.values, other.values)
    same_text = (alone.text, alone.finish_reason) == (other.text, other.finish_reason)
    same_digest = alone.digest == other.digest
    if alone.tokens is None or other.tokens is None:
        if not same_text:
            return Difference(Kind.UNEXPLAINED)
        return Difference(Kind.SAME if same_digest else Kind.DRIFT)

    fork = first_difference([t.key for t in alone.tokens], [t.key for t in other.tokens])
    stop = None if fork is None else fork + 1
    pairs = list(zip(alone.tokens, other.tokens, strict=False))[:stop]
    gap = max((_gap(a, b, {*a.logprobs, *b.logprobs}) for a, b in pairs), default=0.0)
    shifts = (_gap(a, b, [*_likely(a), *_likely(b)]) for a, b in pairs)
    if gap == math.inf or max(shifts, default=0.0) > _GROSS_GAP:
        kind = Kind.GROSS
    elif fork is not None:
        kind = _cause_of_fork(alone.tokens[fork:], other.tokens[fork:], gap, greedy)
    elif alone.text != other.text:  # the same tokens cannot spell another text
        kind = Kind.GROSS
    elif not same_text:  # one ended on a token that it does not list
        kind = Kind.DRIFT if gap else Kind.UNEXPLAINED
    else:
        kind = Kind.SAME if same_digest and not gap else Kind.DRIFT
    return Difference(kind, fork, gap)


def _compare_values(a: Sequence[float], b: Sequence[float]) -> Difference:
    if len(a) != len(b):
        return Difference(Kind.GROSS, gap=math.inf)
    is_near = math.dist(a, b) <= _GROSS_SHARE * max(math.hypot(*a), 1.0)
    kind = Kind.SAME if list(a) == list(b) else Kind.DRIFT if is_near else Kind.GROSS
    return Difference(kind, gap=largest_gap(a, b))


def largest_gap(a: Sequence[float], b: Sequence[float]) -> float:
    return max(abs(x - y) for x, y in zip(a, b, strict=True))


def first_difference(first: Iterable[object], second: Iterable[object]) -> int | None:
    pairs = enumerate(itertools.zip_longest(first, second))
    return next((index for index, (a, b) in pairs if a != b), None)


def excerpt(text: str, at: int) -> str:
    start, stop = max(at - _BEFORE, 0), at + _AFTER
    return "..." * (start > 0) + repr(text[start:stop]) + "..." * (stop < len(text))


def _cause_of_fork(
    first: Sequence[Token], second: Sequence[Token], gap: float, greedy: bool
) -> Kind:
    """The answers from the fork on. One may be empty, since some servers leave end tokens out."""
    picks = [*first[:1], *second[:1]]
    if len(picks) == 2:
        a, b = picks
        lead = max(_own(a) - _at_most(a, b.key), _own(b) - _at_most(b, a.key))
    else:
        (pick,) = picks
        rivals = [_at_most(pick, key) for key in pick.logprobs if key != pick.key]
        lead = _own(pick) - max(rivals, default=_unlisted_at_most(pick))
    if greedy and lead > _GROSS_LEAD:
        return Kind.GROSS
    if all(len(pick.logprobs) == 1 for pick in picks):
        return Kind.UNEXPLAINED
    if gap:
        return Kind.DRIFT
    return Kind.SAMPLING if len(picks) == 2 else Kind.UNEXPLAINED


def _gap(a: Token, b: Token, keys: Iterable[TokenKey]) -> float:
    """A token that only one side lists has moved at least to below the other side's list."""
    gaps = [0.0]
    for key in keys:
        for listing, opposite in ((a, b), (b, a)):
            if key not in listing.logprobs:
                continue
            here, there = listing.logprobs[key], _at_most(opposite, key)
            if math.isnan(here) != math.isnan(there):
                return math.inf
            if here > there:
                gaps.append(here - there)
    return max(gaps)


def _own(token: Token) -> float:
    return token.logprobs[token.key]


def _likely(token: Token) -> list[TokenKey]:
    """The best one at least, however flat the distribution is."""
    least = min(_LIKELY, max(token.logprobs.values()))
    return [key for key, value in token.logprobs.items() if value >= least]


def _at_most(token: Token, key: TokenKey) -> float:
    """The log-probability of `key` at this token's position, or a bound if it is not listed."""
    return token.logprobs[key] if key in token.logprobs else _unlisted_at_most(token)


def _unlisted_at_most(token: Token) -> float:
    # A sampled token may itself lie far below the list of the likeliest, so it sets no bound.
    if rivals := [value for key, value in token.logprobs.items() if key != token.key]:
        return min(rivals)
    return math.log(max(-math.expm1(min(_own(token), 0.0)), _LEAST_CHANCE))
