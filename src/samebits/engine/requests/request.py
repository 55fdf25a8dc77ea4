"""What the engine is asked to do, with every default filled in and every value checked."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from samebits.adapters.reading import Adapter
from samebits.checkpoint.fingerprint import Fingerprint
from samebits.engine.requests.token_rules import TokenRules
from samebits.layers.batch import TiledImage
from samebits.outputs import RequestOutput
from samebits.util.arrays import FloatArray, IntArray

# What a result's Python objects take, in bytes.
_PER_TOKEN = 100
_PER_RANKING = 250
_PER_LOGPROB = 170

Tokens = tuple[int, ...]
LONGEST_LABEL = 256  # tokens, which are computed in one step


@dataclass(frozen=True)
class ImageSpan:
    """Images that are encoded together, and the tokens that depend on them directly."""

    images: tuple[TiledImage, ...]
    positions: IntArray  # of their placeholder tokens, ascending
    end: int | None  # no token from here on needs the encoding; None if all later ones do
    cross_attended: bool = False  # seen by every token up to `end`, not only by the placeholders
    both_ways: bool = False  # each run of placeholders attends to all of itself
    salt: bytes = b""  # its request's

    @property
    def key(self) -> bytes:
        return self.salt + b"".join(image.digest for image in self.images)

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

    def runs(self) -> list[range]:
        """Of consecutive placeholders."""
        pieces = np.split(self.positions, np.flatnonzero(np.diff(self.positions) > 1) + 1)
        return [range(piece[0], piece[-1] + 1) for piece in pieces]


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: Sequence[int]
    spans: Sequence[ImageSpan] = ()
    axes: IntArray | None = None  # [tokens, 3]: each one's time, row and column, for rope
    warnings: Sequence[str] = ()  # about what the prompt leaves out
    is_whole: bool = False  # all its tokens attend to each other
    second_text: int | None = None  # where that of a pair starts, if the model is told
    truncated_tokens: int = 0

    @functools.cached_property
    def unbroken(self) -> list[range]:
        """Tokens that attend to later ones, and so must be computed in one step with them."""
        return [run for span in self.spans if span.both_ways for run in span.runs()]

    def next_break(self, position: int) -> int:
        if self.is_whole:
            return len(self.token_ids)
        return next((run.stop for run in self.unbroken if position in run[1:]), position)

    def axes_between(self, start: int, stop: int) -> IntArray:
        """[positions, 3]. Tokens after the prompt count on from its largest place."""
        known = np.empty((0, 3), np.int64) if self.axes is None else self.axes
        later = np.arange(max(start, len(known)), stop) + self._shift
        return np.concatenate([known[start:stop], np.repeat(later[:, None], 3, axis=1)])

    @functools.cached_property
    def _shift(self) -> int:
        return 0 if self.axes is None else int(self.axes.max()) + 1 - len(self.axes)

    def spans_from(self, position: int) -> list[ImageSpan]:
        """Those that a token from here on needs."""
        return [span for span in self.spans if span.end is None or span.end > position]

    def placeholder_positions(self) -> set[int]:
        return {position for span in self.spans for position in span.positions.tolist()}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """By default, nothing is generated."""

    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    max_tokens: int = 0
    min_tokens: int = 0
    stop: Sequence[str] = ()
    end_tokens: frozenset[int] = frozenset()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    temperature_after_first_choice: float | None = None  # where it is another
    penalised_tokens: int | None = None  # the last tokens that penalties count; None for all
    seed_is_the_engines: bool = False  # made of the engine's seed and the prompt
    rules: TokenRules = field(default_factory=TokenRules)  # the checkpoint's
    bad_words: Sequence[Sequence[int]] = ()  # runs of tokens that the answer may not complete
    allowed_tokens: Sequence[int] | None = None  # the only ones that may be generated
    keeps_stop: bool = False  # the text ends with what stopped it
    reports_processed: bool = False  # the log-probabilities that tokens were drawn with
    stop_tokens: frozenset[int] = frozenset()  # those of `end_tokens` that only the request named

    @property
    def draws(self) -> bool:
        """Whether the seed has any effect."""
        return bool(self.temperature or (self.n > 1 and self.temperature_after_first_choice))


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

    def is_answer(self, token: int) -> bool:
        """False if this token, coming next, would be part of the thinking before the answer."""


class Grammar(Protocol):
    def start(self) -> Matcher:
        """Runs on the engine's thread, so anything slow must have been done before."""


@dataclass(frozen=True)
class Labels:
    """The answer is one of these, whole."""

    spellings: Sequence[Mapping[str, Tokens]]  # of all the labels: bare, and perhaps after a space
    end_tokens: Sequence[int]

    @functools.cached_property
    def first_tokens(self) -> list[int]:
        return sorted({run[0] for spelling in self.spellings for run in spelling.values()})


class Pooling(NamedTuple):
    """The model's readout makes one vector of the final states at these positions."""

    positions: range
    finish: Callable[[FloatArray], Any]  # makes a result's `outputs` of that vector


@dataclass(eq=False)
class VariantSpec:
    """What the engine needs of a `Variant`: the base model or one adapter, with its tokenizer."""

    tokenizer: Spelling
    vocabulary: int  # the head's width
    known_tokens: int  # ids from here up only pad the head, and are never generated
    adapter: Adapter | None
    parts: Mapping[str, str]  # of its fingerprint, but for the weights, which can change
    _fingerprints: dict[str, Fingerprint] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tokenizer = self.tokenizer
        self.spell: Callable[[int], str] = functools.cache(lambda t: tokenizer.decode([t]))
        # Requests that share a prefix must also share a pass, which stores it before it is read.
        self.salt = f"{self.adapter.digest}:{self.known_tokens}:".encode() if self.adapter else b""

    def salt_for(self, cache_salt: str | None) -> bytes:
        return self.salt + (hashlib.sha256(cache_salt.encode()).digest() if cache_salt else b"")

    def fingerprint(self, weights: str) -> Fingerprint:
        if (known := self._fingerprints.get(weights)) is None:
            known = Fingerprint.of({"weights": weights, **self.parts})
            self._fingerprints = {weights: known}
        return known


@dataclass(frozen=True)
class Request:
    variant: VariantSpec
    prompt: Prompt
    sampling: Sampling
    grammar: Grammar | None = None
    salt: bytes = b""  # only requests with the same one share cached work
    date: str | None = None  # what a chat's template took for today
    pooling: Pooling | None = None
    labels: Labels | None = None  # its grammar then allows only their first tokens as an answer

    @property
    def task(self) -> Literal["generate", "logprobs", "pool"]:
        """One that generates may also ask for its prompt's log-probabilities."""
        return "pool" if self.pooling else "generate" if self.sampling.max_tokens else "logprobs"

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

    def prelude(self) -> Callable[[int], bool]:
        """Told each token of one choice, it says whether that comes before the answer, as thinking
        does. Stop strings are not looked for there."""
        return lambda _: False

    def read(self, result: RequestOutput) -> RequestOutput:
        """What the caller gets. A request with a grammar parses its answers here."""
        return result
