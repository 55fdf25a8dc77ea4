"""What a caller may ask of one request."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from samebits.checks import (
    brief,
    check_flag,
    check_integer,
    check_names,
    check_number,
    check_text,
)
from samebits.errors import InvalidRequestError

MAX_CHOICES = 1024
MAX_LOGPROBS = 100

_INTEGER_RANGES: dict[str, tuple[int, ...]] = {
    "n": (1, MAX_CHOICES),
    "top_k": (-1,),
    "seed": (),
    "max_tokens": (0,),
    "min_tokens": (0,),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_NUMBER_RANGES = {
    "temperature": (0, 1_000_000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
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

    json: Mapping[str, Any] | str | type | None = None
    """A JSON Schema, as a dict or as text, or a Pydantic model class."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF syntax."""
    whitespace_pattern: str | None = None
    """A regex for what may stand between two tokens of JSON."""

    def __new__(cls, /, *_: Any, **settings: Any) -> Self:
        known = [field.name for field in fields(cls)]
        check_names("StructuredOutputsParams", settings, known, _FOREIGN_CONSTRAINTS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = check_flag("json_object", self.json_object) or None
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(
                f"structured_outputs takes exactly one of {', '.join(_CONSTRAINTS)}, "
                f"but has {' and '.join(given) or 'none'}",
                param="structured_outputs",
            )
        for name in ("regex", "grammar", "whitespace_pattern"):
            if (value := getattr(self, name)) is not None:
                check_text(name, value)
        if self.choice is not None:
            self.choice = _choices(self.choice)
        if self.json is not None:
            _check_schema_form(self.json)
        if self.whitespace_pattern is not None and self.json is None and not self.json_object:
            raise InvalidRequestError(
                f"whitespace_pattern applies to json and json_object, not to {given[0]}",
                param="whitespace_pattern",
            )


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. A field left as None takes the checkpoint's default, or a neutral one.

    Logits pass through bias, penalties, masks, temperature, top-k, top-p and min-p, in that order.
    Reported log-probabilities are the model's own, before any of these.
    """

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    def __new__(cls, /, *_: Any, **settings: Any) -> Self:
        known = [field.name for field in fields(cls)]
        check_names("SamplingParams", settings, known, _FOREIGN_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, limits in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_integer(name, value, *limits))
        for name, (low, high) in _NUMBER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_number(name, value, low, high))
        check_flag("ignore_eos", self.ignore_eos)
        check_flag("skip_special_tokens", self.skip_special_tokens)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})",
                param="min_tokens",
            )
        if self.stop is not None:
            self.stop = _stop_strings(self.stop)
        if self.stop_token_ids is not None:
            self.stop_token_ids = [
                check_integer("stop_token_ids", token, 0)
                for token in _as_list("stop_token_ids", self.stop_token_ids)
            ]
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        if self.structured_outputs is not None:
            self.structured_outputs = _structured_outputs(self.structured_outputs)
            refuse_length_overrides(self, "structured_outputs")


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
            raise InvalidRequestError(f"json is not valid JSON: {error}", param="json") from None
    return {"type": "object"} if structured.json_object else given


def _structured_outputs(value: object) -> StructuredOutputsParams:
    """Requests that arrive as JSON give a dict of the fields."""
    if isinstance(value, StructuredOutputsParams):
        value = vars(value)  # checks fields that were assigned later
    if not isinstance(value, Mapping):
        raise InvalidRequestError(
            f"structured_outputs must look like StructuredOutputsParams(json=...), "
            f"not {brief(value)}",
            param="structured_outputs",
        )
    return StructuredOutputsParams(**{str(name): field for name, field in value.items()})


def _check_schema_form(schema: object) -> None:
    is_model = isinstance(schema, type) and hasattr(schema, "model_validate_json")
    if not is_model and not isinstance(schema, Mapping | str):
        raise InvalidRequestError(
            "json must be a JSON Schema, as a dict or a string, or a Pydantic model class, "
            f"not {brief(schema)}",
            param="json",
        )


def _choices(choice: object) -> list[str]:
    strings = [check_text("choice", string) for string in _as_list("choice", choice)]
    if not strings:
        raise InvalidRequestError("choice must hold at least one string", param="choice")
    return sorted(strings) if isinstance(choice, set | frozenset) else strings


def _as_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise InvalidRequestError(f"{name} must be a list, not {brief(value)}", param=name)
    return list(value)


def _stop_strings(stop: object) -> list[str]:
    given = [stop] if isinstance(stop, str) else _as_list("stop", stop)
    strings = [check_text("stop", string) for string in given]
    if "" in strings:
        raise InvalidRequestError("stop must not hold an empty string", param="stop")
    return strings


def _logit_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InvalidRequestError(
            f"logit_bias must map token ids to numbers, not {brief(bias)}", param="logit_bias"
        )
    checked = {}
    for key, value in bias.items():
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = check_integer("logit_bias", int(key) if is_json_key else key, 0)
        checked[token] = check_number("logit_bias", value, -100, 100)
    return checked
