"""What the engine is asked to do, with every default filled in and every value checked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from samebits.models.batch import TiledImage
from samebits.outputs import RequestOutput
from samebits.util.arrays import IntArray

# What a result's Python objects take, in bytes.
_PER_TOKEN = 100
_PER_RANKING = 250
_PER_LOGPROB = 170


@dataclass(frozen=True)
class ImageSpan:
    """Images that are encoded together, and the tokens that depend on them directly."""

    images: tuple[TiledImage, ...]
    positions: IntArray  # of their placeholder tokens, ascending
    end: int | None  # no token from here on needs the encoding; None if all later ones do
    cross_attended: bool = False  # seen by every token up to `end`, not only by the placeholders

    @property
    def key(self) -> bytes:
        return b"".join(image.digest for image in self.images)

    def marks(self) -> dict[int, bytes]:
        """Each image's digest, by the position of its first token."""
        starts = self.positions[: len(self.images)].tolist()
        return {start: image.digest for start, image in zip(starts, self.images, strict=True)}

    def uses(self, start: int, stop: int) -> tuple[IntArray, IntArray]:
        """The positions in a range that use the encoding, and which part of it each one uses."""
        if self.cross_attended:
            stop = stop if self.end is None else min(stop, self.end)
            positions = np.arange(max(start, int(self.positions[0])), stop)
            return positions, np.searchsorted(self.positions, positions, side="right") - 1
        first, last = np.searchsorted(self.positions, [start, stop])
        return self.positions[first:last], np.arange(first, last)


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: Sequence[int]
    spans: Sequence[ImageSpan] = ()

    def spans_from(self, position: int) -> list[ImageSpan]:
        """Those that a token from here on needs."""
        return [span for span in self.spans if span.end is None or span.end > position]

    def placeholder_positions(self) -> set[int]:
        return {position for span in self.spans for position in span.positions.tolist()}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    max_tokens: int
    min_tokens: int
    stop: Sequence[str]
    end_tokens: frozenset[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    logprobs: int | None
    prompt_logprobs: int | None
    skip_special_tokens: bool
    suppressed: frozenset[int] = frozenset()  # never generated
    suppressed_first: frozenset[int] = frozenset()  # never an answer's first token


class Spelling(Protocol):
    """What the engine needs of a tokenizer."""

    def token_bytes(self, token_id: int) -> bytes: ...

    def is_special(self, token_id: int) -> bool: ...

    def decode(self, token_ids: Iterable[int]) -> str: ...


class Matcher(Protocol):
    """One choice's place in a grammar. A `SamebitsError` from it fails only its own request."""

    def allowed(self) -> IntArray:
        """The tokens that may come next, as `Draw.allowed`. End tokens, once the text is whole."""

    def advance(self, token: int) -> None: ...

    def forced(self) -> list[int]:
        """Tokens that the grammar is likely to force next. They are only ever used as a draft."""


class Grammar(Protocol):
    def start(self) -> Matcher:
        """Runs on the engine's thread, so anything slow must have been done before."""


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling
    grammar: Grammar | None = None

    @property
    def result_bytes(self) -> int:
        """The most memory that the result can take."""
        return self.bytes_for(self.sampling.max_tokens)

    def bytes_for(self, tokens: int) -> int:
        """The memory of a result whose choices have this many tokens each."""

        def per_token(rivals: int | None) -> int:
            return _PER_TOKEN + (
                0 if rivals is None else _PER_RANKING + _PER_LOGPROB * (rivals + 1)
            )

        asked = self.sampling
        prompt = len(self.prompt.token_ids) * per_token(asked.prompt_logprobs)
        return prompt + asked.n * tokens * per_token(asked.logprobs)

    def read(self, result: RequestOutput) -> RequestOutput:
        """What the caller gets. A request with a grammar parses its answers here."""
        return result
