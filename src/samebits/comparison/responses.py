"""Responses of OpenAI-compatible servers, which agree on little beyond the text."""

import json
from typing import Any

from pydantic import AliasPath, BaseModel, Field

from samebits.comparison.replies import Reply, Token, TokenKey
from samebits.util.validation import Json

_NO_VALUE = -9999.0  # OpenAI's mark for a token too unlikely to be scored


class _Scored(BaseModel):
    token: str = ""
    logprob: float | None = None  # JSON has no minus infinity
    spelling: list[int] | None = Field(default=None, alias="bytes")
    top_logprobs: list["_Scored"] | None = None

    @property
    def key(self) -> bytes:
        """Parts of characters can share a text, but not their bytes."""
        return bytes(self.spelling) if self.spelling else self.token.encode(errors="replace")

    @property
    def value(self) -> float:
        return _NO_VALUE if self.logprob is None else max(self.logprob, _NO_VALUE)


class _Logprobs(BaseModel):
    content: list[_Scored] | None = None
    # The older form, which /completions uses.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self) -> list[_Scored]:
        if self.content or not self.tokens or not self.token_logprobs:
            return self.content or []
        tops = self.top_logprobs or [None] * len(self.tokens)
        return [
            _Scored(
                token=token,
                logprob=logprob,
                top_logprobs=[_Scored(token=t, logprob=value) for t, value in (top or {}).items()],
            )
            for token, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=True)
        ]


class Message(BaseModel):
    reasoning: str | None = None
    reasoning_content: str | None = None
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[Json] | None = None

    def whole_text(self) -> str:
        """A reasoning model may spend all its tokens before `content` begins."""
        parts = [self.reasoning or self.reasoning_content, self.content, self.refusal]
        calls = [json.dumps(call.get("function")) for call in self.tool_calls or []]  # ids vary
        return "".join(filter(None, [*parts, *calls]))


class Choice(BaseModel):
    index: int = 0
    warnings: list[Any] | None = None
    text: str | None = None
    message: Message | None = None
    logprobs: Json | None = None
    finish_reason: str | None = None
    digest: str | None = None


class _Completion(BaseModel):
    choice: Choice = Field(validation_alias=AliasPath("choices", 0))
    system_fingerprint: str | None = None
    cached_tokens: int | None = Field(
        None, validation_alias=AliasPath("usage", "prompt_tokens_details", "cached_tokens")
    )


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model]


def read_model_ids(body: object) -> list[str]:
    """Raises `ValueError` if the body has another shape, as `read_answer` does."""
    return [model.id for model in _Models.model_validate(body).data]


def read_answer(body: object) -> Reply:
    completion = _Completion.model_validate(body)
    choice = completion.choice
    text = choice.message.whole_text() if choice.message else choice.text or ""
    return Reply(
        text,
        read_tokens(choice.logprobs or {}, text),
        choice.finish_reason,
        choice.digest,
        completion.system_fingerprint,
        completion.cached_tokens,
    )


def read_tokens(logprobs: object, text: str) -> list[Token] | None:
    """Those of a choice with this text. None if they say nothing about it."""
    tokens = [_token(entry) for entry in _Logprobs.model_validate(logprobs).entries()]
    # Some servers score after applying the temperature, which at 0 leaves only certainties.
    informative = any(v not in (0, _NO_VALUE) for t in tokens for v in t.logprobs.values())
    return tokens if informative or not (tokens or text) else None


def read_error(body: object) -> str | None:
    match body:
        case (
            {"error": {"message": str(message)} | str(message)}
            | {"message": str(message)}
            | {"detail": str(message)}
        ):
            return message
    return None


def _token(entry: _Scored) -> Token:
    logprobs: dict[TokenKey, float] = {entry.key: entry.value}
    for rival in entry.top_logprobs or []:
        if rival.value != _NO_VALUE:
            logprobs.setdefault(rival.key, rival.value)
    return Token(entry.key, entry.token, logprobs)


class _Vector(BaseModel):
    index: int
    embedding: list[float] = Field(min_length=1)


class _Vectors(BaseModel):
    data: list[_Vector]


def read_vectors(body: object, count: int) -> list[Reply]:
    """Raises `ValueError` unless it has one for each of `count` texts."""
    vectors = sorted(_Vectors.model_validate(body).data, key=lambda each: each.index)
    return [
        Reply("", None, values=each.embedding)
        for each, _ in zip(vectors, range(count), strict=True)
    ]
