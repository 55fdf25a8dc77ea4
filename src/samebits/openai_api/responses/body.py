"""A request to `/v1/responses`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, Field, SkipValidation

from samebits.errors import InvalidRequestError
from samebits.openai_api.translated import TranslatedBody
from samebits.util.validation import Json

NOTHING_IS_STORED = "this server stores nothing. Send the whole conversation in input each time"

_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
_CHAT_ONLY = {
    "messages": "use input",
    "max_tokens": "use max_output_tokens",
    "max_completion_tokens": "use max_output_tokens",
    "response_format": "use text.format",
    "verbosity": "use text.verbosity",
    "reasoning_effort": "use reasoning.effort",
    "logprobs": 'use include: ["message.output_text.logprobs"]',
    **dict.fromkeys(("n", "prompt_logprobs", "return_token_ids"), "use /v1/chat/completions"),
}


def needs_storage(where: str) -> InvalidRequestError:
    message = f"{where} needs stored state, but {NOTHING_IS_STORED}"
    return InvalidRequestError(message, param=where, code="not_stored")


class Text(BaseModel, strict=True, extra="forbid"):
    format: Json | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(BaseModel, strict=True, extra="forbid"):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its older name
    context: str | None = None  # the template decides which thinking is shown again
    mode: Literal["standard"] | None = None


class ResponsesBody(TranslatedBody.without(_CHAT_ONLY)):  # type: ignore[misc]
    neutral: ClassVar[Json] = TranslatedBody.neutral | {"background": False}

    input: SkipValidation[str | list[Json]] = Field(examples=["Name a fruit."])
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"  # too long a prompt is refused either way
    max_tool_calls: int | None = None  # of hosted tools

    @classmethod
    def read(cls, body: Json) -> Self:
        for name, value in body.items():
            if name in _NEED_STORAGE and value:
                raise needs_storage(name)
        read: Self = super().read(body)
        return read
