"""Request bodies. Every field is honoured, known to be harmless, or refused by name.

Ranges and the contents of messages, tools and schemas are checked where Python calls have them
checked, so every way in refuses the same things.
"""

from dataclasses import fields
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError, create_model

from samebits.errors import InvalidRequestError
from samebits.params import SamplingParams, StructuredOutputsParams
from samebits.util.validation import Json, brief, check_names, field_error, invalid_request

MAX_TOP_LOGPROBS = 20
# Stop strings are searched for on the engine's thread, where time is shared with other requests.
MAX_STOPS = 64
MAX_STOP_LENGTH = 512

_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

# Labels and hints about storage, billing or speed: no value of theirs could change an answer.
_HARMLESS = (
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
    "priority",
    "request_id",
)
# Features that are not offered, with the value that asks for nothing.
_NEUTRAL: Json = {
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "include_stop_str_in_output": False,
    "modalities": ["text"],
    "suffix": "",
    "echo": False,
    "bad_words": [],
}
_ADVICE = {
    "best_of": "use n and compare the choices",
    "use_beam_search": "there is no beam search; use n to sample several answers",
    "chat_template": "only the operator can set a template, with --chat-template",
    "mm_processor_kwargs": "only the operator can set it, with --mm-processor-kwargs",
    "truncate_prompt_tokens": "prompts are never cut; shorten the prompt",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "guided_json": 'use structured_outputs: {"json": ...}',
    "guided_regex": 'use structured_outputs: {"regex": ...}',
    "guided_choice": 'use structured_outputs: {"choice": ...}',
    "guided_grammar": 'use structured_outputs: {"grammar": ...}',
    "max_new_tokens": "use max_tokens",
    "do_sample": "use temperature 0 for greedy decoding, or a temperature above 0 to sample",
}
# The fields that a body hands on to `SamplingParams` as they are, for it to check.
_SAMPLING_FIELDS: Json = {
    field.name: (Annotated[field.type, SkipValidation], field.default)
    for field in fields(SamplingParams)
    if field.name not in ("logprobs", "structured_outputs")
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # pads chunks, and changes no content


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    definition: Json = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> StructuredOutputsParams | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise field_error(
                "response_format.json_schema",
                "must be set if, and only if, its type is json_schema",
            )
        if self.json_schema is not None:
            return StructuredOutputsParams(json=self.json_schema.definition)
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None


class Body(_Strict):
    """A null field counts as absent, as it does for OpenAI."""

    neutral: ClassVar[Json] = {}

    model: str | None = None

    @classmethod
    def read(cls, body: object) -> Self:
        if not isinstance(body, dict):
            raise InvalidRequestError(f"the body must be a JSON object, not {brief(body)}")
        given = {
            name: value
            for name, value in body.items()
            if value is not None and name not in _HARMLESS and value != cls.neutral.get(name)
        }
        check_names("the request", given, cls.model_fields, _ADVICE)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise invalid_request(error) from None


_SamplingBody = create_model("_SamplingBody", __base__=Body, **_SAMPLING_FIELDS)


class GenerationBody(_SamplingBody):  # type: ignore[valid-type, misc]
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    prompt_logprobs: _TopCount | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    return_token_ids: bool = False

    def sampling_params(self, default_seed: int | None) -> SamplingParams:
        settings = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        settings["seed"] = default_seed if self.seed is None else self.seed
        settings |= self._logprob_settings()
        params = SamplingParams(**settings, structured_outputs=self._constraint())
        ceilings = [c for c in (params.max_tokens, self.max_completion_tokens) if c is not None]
        params.max_tokens = min(ceilings, default=None)
        stops = params.stop or ()
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise field_error(
                "stop", f"takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters"
            )
        return params

    def _logprob_settings(self) -> dict[str, int | None]:
        raise NotImplementedError

    def _constraint(self) -> StructuredOutputsParams | None:
        from_format = self.response_format.constraint() if self.response_format else None
        if self.structured_outputs is None:
            return from_format
        if from_format is not None:
            raise InvalidRequestError(
                "set either response_format or structured_outputs, not both",
                param="structured_outputs",
            )
        given = {k: v for k, v in self.structured_outputs.items() if v is not None}
        return StructuredOutputsParams(**given)


class ConversationBody(Body):
    messages: SkipValidation[list[Json]] = Field(
        examples=[[{"role": "user", "content": "Name a fruit."}]]
    )
    tools: list[Json] | None = None
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | Json | None] = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None  # a variable for the template
    verbosity: Literal["low", "medium", "high"] | None = None  # another
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatBody(GenerationBody, ConversationBody):
    neutral: ClassVar[Json] = _NEUTRAL | {"add_special_tokens": False}

    logprobs: bool = False
    top_logprobs: _TopCount | None = None

    def _logprob_settings(self) -> dict[str, int | None]:
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "needs logprobs: true")
        return {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}


class CompletionBody(GenerationBody):
    neutral: ClassVar[Json] = _NEUTRAL | {"add_special_tokens": True}

    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]] = Field(
        examples=["The capital of Portugal is"]
    )
    echo: bool = False
    logprobs: _TopCount | None = None

    def _logprob_settings(self) -> dict[str, int | None]:
        if self.echo and self.prompt_logprobs is None:
            return {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs}
        return {"logprobs": self.logprobs}


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[int]
