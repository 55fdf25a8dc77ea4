"""From what a caller set, and what the checkpoint suggests, to a full `Sampling`."""

import hashlib
import secrets
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from samebits.checkpoint.config import Config
from samebits.engine.requests.request import Prompt, Request, Sampling
from samebits.engine.requests.token_rules import TokenRules, read_stop_strings
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.params import RANDOM_SEED, SamplingParams
from samebits.util.validation import brief, check_integer, field_error

DEFAULT_MAX_TOKENS = 4096

_UNSET = {  # what applies where neither the request nor the checkpoint says anything
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "max_tokens": DEFAULT_MAX_TOKENS,
    "min_tokens": 0,
}
_CHECKPOINT_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
# The fields of transformers' GenerationConfig that choose tokens in a way that the sampler lacks,
# and their idle values.
_NOT_APPLIED: dict[str, object] = {
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"], 0),
    **dict.fromkeys(["force_words_ids", "constraints", "dola_layers"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}
_NOT_APPLIED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def end_tokens(configs: Iterable[Config]) -> set[int]:
    """Configs often disagree, and a missed end token means a run-on answer, so all count."""
    values = [config.values.get("eos_token_id") for config in configs]
    listed = [token for v in values for token in (v if isinstance(v, list) else [v])]
    return {token for token in listed if isinstance(token, int)}


def context_exceeded(
    tokens: int | str, context: int, in_images: int = 0, ending: str = ""
) -> InvalidRequestError:
    images = f", {in_images} of them for images," if in_images else ""
    return InvalidRequestError(
        f"the prompt has {tokens} tokens{images} and the context holds {context}{ending}",
        param="prompt",
        code="context_length_exceeded",
    )


def checked_params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        problem = f"must be a samebits.SamplingParams, not {brief(params)}"
        raise field_error("sampling_params", problem)
    return replace(params or SamplingParams())  # checks fields that were assigned later


def with_own_seeds(requests: Iterable[Request]) -> list[Request]:
    """The requests of one call. Where the engine's seed gave equal prompts one seed, each repeat
    gets another, so that they are independent samples."""
    seen: Counter[object] = Counter()
    seeded = []
    for request in requests:
        sampling = request.sampling
        if sampling.seed_is_the_engines:
            if repeat := seen[key := (sampling.seed, request.variant)]:
                sampling = replace(sampling, seed=_hashed(f"{sampling.seed}:{repeat}".encode()))
                request = replace(request, sampling=sampling)
            seen[key] += 1
        seeded.append(request)
    return seeded


def _hashed(key: bytes) -> int:
    """A seed below 2^53, which JavaScript can hold."""
    return int.from_bytes(hashlib.sha256(key).digest()[:8], "big") >> 11


class SamplingDefaults:
    def __init__(
        self,
        generation: Config,
        end_tokens: Iterable[int],
        vocabulary: int,
        context: int,
        seed: int | None = None,
        special_ids: Mapping[str, int] | None = None,
    ) -> None:
        self._seed = seed
        self._stops = read_stop_strings(generation)
        # A special token has no text that a stop string could meet.
        ends = [*end_tokens, *((special_ids or {}).get(stop, -1) for stop in self._stops)]
        self.end_tokens = frozenset(token for token in ends if 0 <= token < vocabulary)
        self._vocabulary = vocabulary
        self._context = context
        self._samples = generation.flag("do_sample", False)
        suggested: dict[str, Any] = {
            name: generation.values.get(_CHECKPOINT_NAMES.get(name, name))
            for name in (*_UNSET, "repeat_last_n")
        }
        try:
            self._suggested = SamplingParams(**suggested)
        except InvalidRequestError as error:
            raise CheckpointError(f"{generation.where}: {error}") from None
        self._min_length = generation.integer("min_length", 0)
        self._rules = TokenRules.of(generation, vocabulary, self.end_tokens)
        _warn_of_unapplied_fields(generation, self._samples)

    def in_force(self, asked: SamplingParams | None) -> dict[str, tuple[Any, str]]:
        """Each setting's value, and its source: "request", "checkpoint" or "default"."""
        asked = asked or SamplingParams()
        is_label = getattr(asked.structured_outputs, "choice", None) is not None
        settings = {name: (value, "default") for name, value in _UNSET.items()}
        for source, params in (("checkpoint", self._suggested), ("request", asked)):
            for name in _UNSET:
                # A checkpoint's penalties would count against the labels that the prompt names.
                is_unfit = is_label and source == "checkpoint" and name.endswith("penalty")
                if (value := getattr(params, name)) is not None and not is_unfit:
                    settings[name] = (value, source)
        # Clients send neutral values by habit, so only one that narrows asks for sampling.
        narrows = asked.top_p not in (None, 1) or (asked.top_k or 0) > 0 or asked.min_p
        if asked.temperature is None and not narrows and (is_label or not self._samples):
            if (asked.n or 1) > 1:  # copies of the greedy answer would be of no use
                settings["temperature_after_first_choice"] = settings["temperature"]
            settings["temperature"] = (0.0, "default")
        return settings

    def is_repeatable(self, asked: SamplingParams) -> bool:
        """Whether the same request gets the same first choice every time."""
        is_seeded = asked.seed not in (None, RANDOM_SEED) or self._seed is not None
        return is_seeded or not self.in_force(asked)["temperature"][0]

    def resolve(
        self, asked: SamplingParams, prompt: Prompt, encode: Callable[[str], list[int]]
    ) -> Sampling:
        """`asked` comes from `checked_params`. `encode` gives the tokens of a bad word."""
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            for token in getattr(asked, name) or ():
                check_integer(name, token, 0, self._vocabulary - 1)
        values = {name: value for name, (value, _) in self.in_force(asked).items()}
        values["top_k"] = min(max(values["top_k"], 0), self._vocabulary)
        values["max_tokens"] = self._cut_to_fit(values["max_tokens"], asked, prompt)
        if asked.min_tokens is None and not values["min_tokens"]:
            values["min_tokens"] = max(self._min_length - len(prompt.token_ids), 0)
        is_prose = not asked.ignore_eos and asked.structured_outputs is None
        seed = None if asked.seed == RANDOM_SEED else asked.seed
        last_n = (self._suggested if asked.repeat_last_n is None else asked).repeat_last_n
        stop_tokens = frozenset(asked.stop_token_ids or ())
        return Sampling(
            **values,
            n=asked.n or 1,
            seed=self._seed_for(prompt) if seed is None else seed % 2**64,
            seed_is_the_engines=seed is None and self._seed is not None,
            stop=[*(asked.stop or ()), *(self._stops if is_prose else ())],
            end_tokens=stop_tokens if asked.ignore_eos else stop_tokens | self.end_tokens,
            logit_bias=asked.logit_bias or {},
            penalised_tokens=None if last_n == -1 else last_n,
            rules=self._rules,
            logprobs=asked.logprobs,
            prompt_logprobs=asked.prompt_logprobs,
            skip_special_tokens=asked.skip_special_tokens,
            bad_words=self._spellings(asked.bad_words or (), encode),
            allowed_tokens=asked.allowed_token_ids,
            keeps_stop=asked.include_stop_str_in_output,
            stop_tokens=stop_tokens if asked.ignore_eos else stop_tokens - self.end_tokens,
        )

    def tokens_to_keep(self, asked: SamplingParams) -> int | None:
        """Of the prompt, if the request lets it be cut."""
        if asked.truncate_prompt_tokens != -1:
            return asked.truncate_prompt_tokens
        answer = (asked.min_tokens or 1) if asked.max_tokens is None else asked.max_tokens
        if answer >= self._context:
            raise field_error(
                "truncate_prompt_tokens",
                f"of -1 would keep none of the prompt: the answer may take {answer} tokens, "
                f"and the context holds {self._context}",
            )
        return self._context - answer

    def _seed_for(self, prompt: Prompt) -> int:
        """A count of requests would make it depend on the other requests."""
        if self._seed is None:
            return secrets.randbits(53)
        images = b"".join(span.key for span in prompt.spans)
        return _hashed(f"{self._seed % 2**64}:{list(prompt.token_ids)}".encode() + images)

    def _spellings(
        self, words: Iterable[str], encode: Callable[[str], list[int]]
    ) -> list[list[int]]:
        """A word has other tokens after a space."""
        texts = [space + word.lstrip(" ") for word in words for space in ("", " ")]
        return [run for run in map(encode, texts) if run and max(run) < self._vocabulary]

    def _cut_to_fit(self, max_tokens: int, asked: SamplingParams, prompt: Prompt) -> int:
        length = len(prompt.token_ids)
        room = self._context - length
        only_scores = max_tokens == 0 or asked.prompt_logprobs is not None
        if room < (asked.min_tokens or (0 if only_scores else 1)):
            ending = ", which leaves too little room for the answer" if room >= 0 else ""
            raise context_exceeded(
                length, self._context, len(prompt.placeholder_positions()), ending
            )
        return min(max_tokens, room)


def _warn_of_unapplied_fields(generation: Config, samples: bool) -> None:
    fields, values = _NOT_APPLIED | (_NOT_APPLIED_IN_SAMPLING if samples else {}), generation.values
    if names := [name for name, idle in fields.items() if values.get(name) not in (None, [], idle)]:
        warnings.warn(
            f"{generation.where} sets {', '.join(names)}, which samebits cannot apply, so answers "
            "differ from transformers'. To accept that, remove it in a copy of the model's folder",
            stacklevel=1,
        )
