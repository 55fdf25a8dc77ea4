"""What a caller may ask of one request."""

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
}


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

    def __new__(cls, *_: Any, **settings: Any) -> Self:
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
