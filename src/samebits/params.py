"""What a caller may ask of one request."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from samebits import foreign
from samebits.errors import InvalidRequestError
from samebits.util import validation
from samebits.util.validation import Between, brief, check_fields, field_error, setting

MAX_CHOICES = 1024
MAX_LOGPROBS = 100
RANDOM_SEED = -1  # as in vLLM and llama.cpp

PromptType = str | Sequence[int] | Mapping[str, Any]

_Count = Annotated[int, Between(0)]
_TokenId = Annotated[int, Between(0)]
_Share = Annotated[float, Between(0, 1)]
_Penalty = Annotated[float, Between(-2, 2)]
_Rivals = Annotated[int, Between(0, MAX_LOGPROBS)]

_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
_Class = TypeVar("_Class", bound=type)


def _takes_foreign(
    table: foreign.Table, translate: Callable[[dict[str, Any]], None]
) -> Callable[[_Class], _Class]:
    """For a dataclass. `translate` rewrites, in place, the keywords that have a form of ours."""

    def decorate(cls: Any) -> Any:
        own_init = cls.__init__

        def ours(keywords: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
            translate(keywords)
            return foreign.keep_known(cls.__name__, keywords, known, table)

        @functools.wraps(own_init)
        def init(self: object, /, *positional: object, **keywords: Any) -> None:
            own_init(self, *positional, **ours(keywords, cls.__dataclass_fields__))

        def assign(self: Any, name: str, value: object) -> None:
            """Scripts also set these names one by one."""
            if hasattr(type(self), name) or name in self.__dataclass_fields__:
                object.__setattr__(self, name, value)
            else:
                vars(self).update(ours({**vars(self), name: value}, self.__dataclass_fields__))

        cls.__init__, cls.__setattr__ = init, assign
        return cls

    return decorate


def _translate_constraint(keywords: dict[str, Any]) -> None:
    is_json = keywords.get("json") is not None or keywords.get("json_object")
    has_pattern = keywords.get("whitespace_pattern") is not None
    if not has_pattern and keywords.pop("disable_any_whitespace", None) and is_json:
        keywords["whitespace_pattern"] = ""


def _translate_sampling(keywords: dict[str, Any]) -> None:
    if keywords.get("best_of") == keywords.get("n"):
        keywords.pop("best_of", None)
    for form in ("decoding", "json", "regex", "choice", "grammar"):
        if (guided := keywords.pop(f"guided_{form}", None)) is not None:
            if keywords.get("structured_outputs") is not None:
                raise field_error(f"guided_{form}", "is a form of structured_outputs: set one")
            keywords["structured_outputs"] = guided if form == "decoding" else {form: guided}


@_takes_foreign(foreign.CONSTRAINT, _translate_constraint)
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


@_takes_foreign(foreign.SAMPLING, _translate_sampling)
@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. A field left as None takes the checkpoint's default, or a neutral one."""

    n: Annotated[int, Between(1, MAX_CHOICES)] | None = setting(
        "Choices. Choice i is the same whatever `n` is."
    )
    temperature: Annotated[float, Between(0, 1_000_000)] | None = setting(
        "0 is greedy. Unset, a request samples if it narrows `top_p`, `top_k` or `min_p`, or if "
        "the checkpoint has `do_sample` and the answer is no `choice`. Otherwise its first choice "
        "is greedy, and any further ones are samples."
    )
    top_p: _Share | None = setting("Keep the likeliest tokens, up to this mass.")
    top_k: Annotated[int, Between(-1)] | None = setting("Keep this many of them; 0 or -1 for all.")
    min_p: _Share | None = setting("Drop tokens below this share of the likeliest.")
    seed: int | None = setting("Modulo 2^64. Unset or -1, one below 2^53 is drawn and reported.")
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
        "model's own, unless `logprobs_mode` says otherwise."
    )
    prompt_logprobs: _Rivals | None = setting("The same, for the prompt.")
    skip_special_tokens: bool = setting("Leave special tokens out of the text.", True)
    structured_outputs: StructuredOutputsParams | None = setting(
        "JSON, a regex, a choice or a grammar that the answer must fit."
    )
    bad_words: Sequence[str] | None = setting(
        "Never complete the tokens of any of these, with or without a space before it."
    )
    allowed_token_ids: Sequence[_TokenId] | None = setting(
        "Generate only these. List an end token too, if the answer may end early."
    )
    include_stop_str_in_output: bool = setting("Keep the stop string in the text.", False)
    truncate_prompt_tokens: Annotated[int, Between(-1)] | None = setting(
        "Cut the prompt's start, apart from BOS, to leave this many tokens; -1 for as many as "
        "leave room for `max_tokens`. Unset, a prompt is never cut."
    )
    repeat_last_n: Annotated[int, Between(-1)] | None = setting(
        "The three penalties look back over only this many tokens; -1 for all."
    )
    thinking_token_budget: _Count | None = setting(
        "In a chat, close the model's thought after this many tokens, so that it answers."
    )
    cache_salt: str | None = setting(
        "Share cached work only with requests that have this salt. It changes no result."
    )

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
        self.bad_words = self.bad_words or None
        if not all(word.strip(" ") for word in self.bad_words or ()):
            raise field_error("bad_words", "must not hold a string that is empty or only spaces")
        if self.allowed_token_ids == []:
            raise field_error("allowed_token_ids", "must hold at least one token id")
        if self.truncate_prompt_tokens == 0:
            raise field_error("truncate_prompt_tokens", "must be -1, or at least 1")
        if self.cache_salt == "":
            raise field_error("cache_salt", "must not be empty")
        if self.structured_outputs is not None:
            refuse_length_overrides(self, "structured_outputs")

    @property
    def guided_decoding(self) -> StructuredOutputsParams | None:
        """vLLM's older name, which scripts also assign to."""
        return self.structured_outputs

    @guided_decoding.setter
    def guided_decoding(self, value: StructuredOutputsParams | None) -> None:
        self.structured_outputs = value


def refuse_length_overrides(params: SamplingParams, constraint: str) -> None:
    for name in ("ignore_eos", "min_tokens"):
        if getattr(params, name):
            problem = f"cannot be used with {constraint}, which decides where the answer ends"
            raise field_error(name, problem)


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
        token = validation.check_integer("logit_bias", int(key) if is_json_key else key)
        checked[token] = validation.plain("logit_bias", value)
    return checked


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to embed, score or classify. What is left unset follows the checkpoint."""

    dimensions: Annotated[int, Between(1)] | None = setting(
        "Keep only the first so many values of an embedding."
    )
    normalize: bool | None = setting("Whether to scale an embedding to length 1.")
    use_activation: bool | None = setting(
        "False gives logits, or an embedding that is not normalised."
    )
    prompt_name: str | None = setting(
        "Put the checkpoint's prompt of this name, such as `query`, before each text."
    )
    prefix: str | None = setting("Put this before each text, in place of the checkpoint's prompt.")
    truncate_prompt_tokens: Annotated[int, Between(-1)] | None = setting(
        "Cut a text's end to leave this many tokens; -1 for the model's limit. Unset, a text "
        "that is too long is refused."
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.truncate_prompt_tokens == 0:
            raise field_error("truncate_prompt_tokens", "must be -1, or at least 1")
        if self.prompt_name is not None and self.prefix is not None:
            raise field_error("prefix", "cannot go with prompt_name")
