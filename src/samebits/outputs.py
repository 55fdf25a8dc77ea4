"""What a request returns."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of choice `index`: of its answer, of the thinking before it, or of both."""

    index: int
    text: str
    reasoning: str = ""


@dataclass(kw_only=True)
class CompletionOutput:
    """One answer. Two answers are the same, bit for bit, if their digests are."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float
    finish_reason: str
    digest: str
    parsed: Any = None
    """The value of structured output that finished and validates."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's shape, ready to go back into an assistant message. `text` leaves them out."""
    reasoning: str | None = None
    """What the model thought before it answered, if anything. `text` leaves it out."""
    reasoning_tokens: int = 0
    """How many of `token_ids`, from the first, went into the thinking and its marks."""
    stop_reason: int | str | None = field(default=None, compare=False)
    """The token id or the string, among the request's own stops, that ended the answer."""
    probs: dict[str, float] | None = None
    """Under a `choice`, each label's probability among the labels."""
    label_logprobs: dict[str, float] | None = None
    """And each one's log-likelihood."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(kw_only=True)
class RequestOutput:
    """The answers to one prompt, with what it takes to get them again."""

    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    seed: int
    fingerprint: str
    date: str | None = None
    """What a chat's template took for today. With `seed`, it repeats the answer."""
    request_id: str = field(default="", compare=False)
    """Tells requests apart. It is no part of the result, so equal results may differ in it."""
    warnings: list[str] = field(default_factory=list, compare=False)
    """What the request asked for and did not get, such as tools that the model was never shown."""
    finished: bool = True
    """False only while `AsyncLLM.generate` is under way, when answers have just text and ids."""
    metrics: ClassVar[None] = None  # vLLM's timings


@dataclass(frozen=True, kw_only=True)
class LabelOutput:
    """What `LLM.choose` found for one conversation."""

    label: str
    probs: dict[str, float]
    """Each label's probability among the labels. They sum to 1."""
    logprobs: dict[str, float]
    """Each label's log-likelihood."""
    mass: float
    """The probability that the model, left free, would have begun its answer with a label."""
    digest: str
    reasoning: str | None
    seed: int = field(compare=False)
    fingerprint: str
    warnings: list[str] = field(compare=False)


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]
    digest: str


@dataclass(frozen=True)
class ScoringOutput:
    score: float
    digest: str


@dataclass(frozen=True)
class ClassificationOutput:
    probs: list[float]
    digest: str
    labels: list[str]
    """The name of each of `probs`."""

    @property
    def label(self) -> str:
        """The likeliest."""
        return self.labels[self.probs.index(max(self.probs))]


Pooled = TypeVar("Pooled", EmbeddingOutput, ScoringOutput, ClassificationOutput)


@dataclass(frozen=True, kw_only=True)
class PoolingRequestOutput(Generic[Pooled]):
    """What `LLM.embed`, `score` or `classify` made of one text or pair."""

    outputs: Pooled
    prompt_token_ids: list[int]
    truncated_tokens: int
    """How many were cut off, as `truncate_prompt_tokens` allows."""
    fingerprint: str
    request_id: str = field(default="", compare=False)
    finished: ClassVar[bool] = True

    @property
    def digest(self) -> str:
        return self.outputs.digest

    @property
    def warnings(self) -> list[str]:
        cut, kept = self.truncated_tokens, len(self.prompt_token_ids)
        return [f"the text was cut from {kept + cut:,} tokens to {kept:,}"] if cut else []


def vector_digest(values: Sequence[float]) -> str:
    return _digest(b"samebits-vector-1", [struct.pack(f"<{len(values)}f", *values)])


def label_digest(answer_digest: str, logprobs: Mapping[str, float]) -> str:
    parts = [answer_digest.encode()]
    for label in sorted(logprobs):
        parts += [label.encode(), struct.pack("<d", logprobs[label])]
    return _digest(b"samebits-labels-1", parts)


def result_digest(
    token_ids: Sequence[int],
    logprobs: Sequence[float],
    text: str,
    finish_reason: str,
    prompt_logprobs: Sequence[float] | None,
) -> str:
    """The digest that docs/promise.md specifies. Stored results rely on this exact layout."""
    parts = [
        struct.pack(f"<{len(token_ids)}I", *token_ids),
        struct.pack(f"<{len(logprobs)}f", *logprobs),
        text.encode(),
        finish_reason.encode(),
    ]
    if prompt_logprobs is not None:
        parts.append(struct.pack(f"<{len(prompt_logprobs)}f", *prompt_logprobs))
    return _digest(b"samebits-1", parts)


def _digest(kind: bytes, parts: Sequence[bytes]) -> str:
    framed = b"".join(struct.pack("<Q", len(part)) + part for part in parts)
    return hashlib.sha256(kind + framed).hexdigest()
