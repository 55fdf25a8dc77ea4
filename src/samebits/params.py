"""What a caller may ask of one request."""

import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from samebits.errors import InvalidRequestError
from samebits.util.validation import (
    Between,
    brief,
    check_fields,
    check_integer,
    check_names,
    field_error,
    plain,
    setting,
)

MAX_CHOICES = 1024
MAX_LOGPROBS = 100

_Count = Annotated[int, Between(0)]
_TokenId = Annotated[int, Between(0)]
_Share = Annotated[float, Between(0, 1)]
_Penalty = Annotated[float, Between(-2, 2)]
_Rivals = Annotated[int, Between(0, MAX_LOGPROBS)]

_FOREIGN_NAMES = {
    "do_sample": "use temperature=0 for greedy decoding, or a temperature above 0 to sample",
    "max_new_tokens": "use max_tokens",
    "max_completion_tokens": "use max_tokens",
    "max_length": "use max_tokens, which counts generated tokens only",
    "min_new_tokens": "use min_tokens",
    "num_return_sequences": "use n",
    "best_of": "use n and compare cumulative_logprob",
    "num_beams": "there is no beam search; use n to sample several answers",
    "eos_token_id": "use stop_token_ids",
    "stop_strings": "use stop",
    "pad_token_id": "nothing is ever padded, so leave it out",
    "guided_decoding": "use structured_outputs",
    "response_format": "use structured_outputs=StructuredOutputsParams(json=...)",
}
_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
_FOREIGN_CONSTRAINTS = {
    "schema": "use json",
    "json_schema": "use json",
    "disable_any_whitespace": 'use whitespace_pattern=""',
    "disable_additional_properties": 'put "additionalProperties": false in the schema',
    "structural_tag": "use tools, or grammar",
}


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that an answer must take. It constrains the output and adds nothing to the prompt.

    Set exactly one of the first five fields.
    """

    json: Mapping[Any, Any] | str | type | None = None
    """A JSON Schema, as a dict or as text, or a Pydantic model class."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF syntax."""
    whitespace_pattern: str | None = None
    """A regex for what may stand between two tokens of JSON."""

    def __new__(cls, /, *_: Any, **settings: Any) -> Self:
        check_names(
            "StructuredOutputsParams", settings, cls.__dataclass_fields__, _FOREIGN_CONSTRAINTS
        )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        _check_schema_form(self.json)
        check_fields(self)
        self.json_object = self.json_object or None
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) != 1:
            raise field_error(
                "structured_outputs",
                f"takes exactly one of {', '.join(_CONSTRAINTS)}, "
                f"but has {' and '.join(given) or 'none'}",
            )
        if self.choice == []:
            raise field_error("choice", "must hold at least one string")
        if self.whitespace_pattern is not None and self.json is None and not self.json_object:
            raise field_error(
                "whitespace_pattern", f"applies to json and json_object, not to {given[0]}"
            )


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. A field left as None takes the checkpoint's default, or a neutral one."""

    n: Annotated[int, Between(1, MAX_CHOICES)] | None = setting(
        "Choices. Choice i is the same whatever `n` is."
    )
    temperature: Annotated[float, Between(0, 1_000_000)] | None = setting(
        "0 is greedy. Unset, it is 0 if the checkpoint has no `do_sample` and the request sets "
        "none of `n`, `top_p`, `top_k` and `min_p`."
    )
    top_p: _Share | None = setting("Keep the likeliest tokens, up to this mass.")
    top_k: Annotated[int, Between(-1)] | None = setting("Keep this many of them; 0 or -1 for all.")
    min_p: _Share | None = setting("Drop tokens below this share of the likeliest.")
    seed: int | None = setting("Modulo 2^64. Unset, one below 2^53 is drawn and reported.")
    max_tokens: _Count | None = setting(
        "Cut to the room left in the context; 4,096 by default. 0 only scores the prompt."
    )
    min_tokens: _Count | None = setting("No end token or stop string before this many.")
    stop: str | Sequence[str] | None = setting("Stop at any of these texts, and leave it out.")
    stop_token_ids: Sequence[_TokenId] | None = setting("End tokens besides the model's own.")
    ignore_eos: bool = setting("Go on past the model's end tokens.", False)
    presence_penalty: _Penalty | None = setting("For a token that has been generated.")
    frequency_penalty: _Penalty | None = setting("For each time that it was.")
    repetition_penalty: Annotated[float, Between(0.001, 1000)] | None = setting(
        "Divides the logits of seen tokens, the prompt's too."
    )
    logit_bias: Mapping[_TokenId, Annotated[float, Between(-100, 100)]] | None = setting(
        'What to add, by token id, as in `{"198": -100}`.'
    )
    logprobs: _Rivals | None = setting(
        "Alternatives to report for each token; 0 gives only its own value. They are the "
        "model's, before bias, penalties, masks and temperature."
    )
    prompt_logprobs: _Rivals | None = setting("The same, for the prompt.")
    skip_special_tokens: bool = setting("Leave special tokens out of the text.", True)
    structured_outputs: StructuredOutputsParams | None = setting(
        "JSON, a regex, a choice or a grammar that the answer must fit."
    )

    def __new__(cls, /, *_: Any, **settings: Any) -> Self:
        check_names("SamplingParams", settings, cls.__dataclass_fields__, _FOREIGN_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        if self.structured_outputs is not None:
            self.structured_outputs = _structured_outputs(self.structured_outputs)
        check_fields(self)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise field_error(
                "min_tokens", f"({self.min_tokens}) is above max_tokens ({self.max_tokens})"
            )
        if self.stop and "" in self.stop:
            raise field_error("stop", "must not hold an empty string")
        if self.structured_outputs is not None:
            refuse_length_overrides(self, "structured_outputs")
        if self.seed == -1:
            _warn_of_fixed_seed()


def refuse_length_overrides(params: SamplingParams, constraint: str) -> None:
    for name in ("ignore_eos", "min_tokens"):
        if getattr(params, name):
            raise InvalidRequestError(
                f"{name} cannot be used with {constraint}, which decides where the answer ends",
                param=name,
            )


def json_schema_of(structured: StructuredOutputsParams) -> Any:
    """The JSON Schema that `structured` asks for, or None if it does not ask for JSON."""
    given: Any = structured.json
    if isinstance(given, type):
        try:
            return given.model_json_schema()  # type: ignore[attr-defined]
        except Exception as error:  # a model's own hooks can raise anything
            message = f"{given.__name__} has no JSON Schema: {error}"
            raise InvalidRequestError(message, param="json") from None
    if isinstance(given, str):
        try:
            return json.loads(given)
        except (ValueError, RecursionError) as error:
            raise field_error("json", f"is not valid JSON: {error}") from None
    return {"type": "object"} if structured.json_object else given


def _structured_outputs(value: object) -> StructuredOutputsParams:
    """Requests that arrive as JSON give a dict of the fields."""
    if isinstance(value, StructuredOutputsParams):
        value = vars(value)  # checks fields that were assigned later
    if not isinstance(value, Mapping):
        raise field_error(
            "structured_outputs",
            f"must look like StructuredOutputsParams(json=...), not {brief(value)}",
        )
    return StructuredOutputsParams(**{str(name): field for name, field in value.items()})


def _check_schema_form(schema: object) -> None:
    is_model = isinstance(schema, type) and hasattr(schema, "model_validate_json")
    if not is_model and not isinstance(schema, Mapping | str | None):
        raise field_error(
            "json",
            "must be a JSON Schema, as a dict or a string, or a Pydantic model class, "
            f"not {brief(schema)}",
        )


def _logit_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise field_error("logit_bias", f"must map token ids to numbers, not {brief(bias)}")
    checked = {}
    for key, value in bias.items():
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = check_integer("logit_bias", int(key) if is_json_key else key)
        checked[token] = plain("logit_bias", value)
    return checked


@functools.cache  # once in a process, however many rows or requests have it
def _warn_of_fixed_seed() -> None:
    warnings.warn(
        "seed=-1 is one fixed seed here, though vLLM and llama.cpp take it to mean a random one. "
        "For a random seed, leave seed out or pass None (null in JSON)",
        stacklevel=4,
    )
