"""A request to `/v1/messages`. Its messages and tools are checked as they are translated."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, SkipValidation

from samebits import foreign
from samebits.errors import InvalidRequestError
from samebits.openai_api.translated import TranslatedBody
from samebits.util.validation import Json, brief, field_error

# On this error, the anthropic package sends its request again with the whole conversation.
THREADS_ARE_NOT_KEPT = "thread_unsupported_request"

_CHAT_ONLY = {
    "stop": "use stop_sequences",
    "response_format": "use output_config.format",
    "reasoning_effort": "use output_config.effort",
    "parallel_tool_calls": "use tool_choice.disable_parallel_tool_use",
    "stream_options": "a stream always has its usage",
    **dict.fromkeys(("enable_thinking", "thinking_token_budget"), "use thinking"),
    **dict.fromkeys(("max_completion_tokens", "n_predict"), "use max_tokens"),
    **dict.fromkeys(
        ("add_generation_prompt", "continue_final_message"),
        "a last message from the assistant is continued",
    ),
    **dict.fromkeys(
        ("n", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"),
        "use /v1/chat/completions",
    ),
}
# Of messages, blocks and tools.
_IDLE_KEYS: foreign.Table = {
    **dict.fromkeys(("cache_control", "eager_input_streaming"), foreign.Ignored()),
    **dict.fromkeys(("citations", "parsed_output"), foreign.Ignored()),  # notes on an earlier text
    "status": foreign.IdleOnly("completed", advice="use is_error"),
    "caller": foreign.IdleOnly({"type": "direct"}),
    "allowed_callers": foreign.IdleOnly(["direct"], advice="no code runs in this server"),
    "transformations": foreign.IdleOnly({}, {"oversized_image": "downsize"}),
    "output_config": foreign.IdleOnly({}, advice="set it on the request"),
}


class Thinking(BaseModel, strict=True, extra="forbid"):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class Format(BaseModel, strict=True, extra="forbid"):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(BaseModel, strict=True, extra="forbid"):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class ToolChoice(BaseModel, strict=True, extra="forbid"):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesBody(TranslatedBody.without(_CHAT_ONLY)):  # type: ignore[misc]
    neutral: ClassVar[Json] = TranslatedBody.neutral | {
        "mcp_servers": [],
        # Claude Code's way to say that nothing is to be edited.
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }

    system: SkipValidation[str | list[Json]] = ""
    stop_sequences: list[str] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of `output_config.format`
    # About Anthropic's caches and machines. They change no answer.
    cache_control: Json | None = None
    diagnostics: Json | None = None
    inference_geo: str | None = None
    speed: str | None = None

    @classmethod
    def read(cls, body: Json) -> Self:
        if body.get("thread") is not None:
            raise InvalidRequestError(
                "thread needs stored state, but this server stores nothing. "
                "Send the whole conversation in messages each time",
                param="thread",
                code=THREADS_ARE_NOT_KEPT,
            )
        read: Self = super().read(body)
        return read


def known_keys(given: dict[Any, Any], where: str, *known: str) -> Json:
    """Those that are not null. Any other key is refused, unless it asks for nothing."""
    given = {key: value for key, value in given.items() if value is not None}
    try:
        return foreign.keep_known(where, given, known, _IDLE_KEYS)
    except InvalidRequestError as error:
        error.param = f"{where}.{error.param}"
        raise


def flag(keys: Json, name: str, where: str) -> bool:
    if not isinstance(value := keys.get(name, False), bool):
        raise field_error(f"{where}.{name}", f"must be true or false, not {brief(value)}")
    return value
