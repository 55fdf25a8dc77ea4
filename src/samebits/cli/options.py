"""Flags that several commands share.

A command that declares a parameter of type `EngineSettings` or `SamplingParams` gets that group's
flags, and is called with the object that they make.
"""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.checks import brief
from samebits.errors import InvalidRequestError
from samebits.params import SamplingParams, StructuredOutputsParams
from samebits.settings import EngineSettings

Model = Annotated[str, typer.Argument(help="A hub name, or a folder of safetensors.")]


def _engine(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", show_default=False)


def _sampling(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Sampling", show_default=False)


def _engine_settings(
    revision: Annotated[str | None, _engine("Hub revision.")] = None,
    device: Annotated[str, _engine("auto, cpu, cuda, cuda:1, or cuda:0,cuda:1.")] = "auto",
    dtype: Annotated[str, _engine("auto, or float32 for no rounding below it.")] = "auto",
    max_model_len: Annotated[int | None, _engine("Context limit; by default the model's.")] = None,
    mm_processor_kwargs: Annotated[str | None, _engine("Image settings, as JSON.")] = None,
    threads: Annotated[int | None, _engine("CPU threads; by default one for each core.")] = None,
    max_num_seqs: Annotated[int | None, _engine("Most sequences in a step.")] = None,
    max_num_batched_tokens: Annotated[int | None, _engine("Most tokens in a step.")] = None,
    kv_cache_tokens: Annotated[int | None, _engine("Size of the cache.")] = None,
    enable_prefix_caching: Annotated[bool, _engine("Reuse shared prefixes (default).")] = True,
    speculative_tokens: Annotated[int | None, _engine("Longest draft; 0 for none.")] = None,
) -> EngineSettings:
    return EngineSettings(
        revision=revision,
        device=device.split(",") if "," in device else device,
        dtype=dtype,
        max_model_len=max_model_len,
        mm_processor_kwargs=parse_json("--mm-processor-kwargs", mm_processor_kwargs),
        threads=threads,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_tokens=kv_cache_tokens,
        enable_prefix_caching=enable_prefix_caching,
        speculative_tokens=speculative_tokens,
    )


def _sampling_params(
    n: Annotated[int | None, _sampling("Answers to each prompt.", "--n", "-n")] = None,
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this mass.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the best.")] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    max_tokens: Annotated[int | None, _sampling("Longest answer; 4096 by default.")] = None,
    min_tokens: Annotated[int | None, _sampling("Do not stop before this many tokens.")] = None,
    stop: Annotated[list[str] | None, _sampling("Stop at this text. Repeatable.")] = None,
    stop_token_ids: Annotated[list[int] | None, _sampling("Stop at this id. Repeatable.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past end tokens.", "--ignore-eos")] = False,
    presence_penalty: Annotated[float | None, _sampling("For a token already generated.")] = None,
    frequency_penalty: Annotated[float | None, _sampling("For each time it was generated.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Divides seen tokens' logits.")] = None,
    logit_bias: Annotated[str | None, _sampling('As JSON, such as {"198": -100}.')] = None,
    logprobs: Annotated[int | None, _sampling("Report this many alternatives a token.")] = None,
    prompt_logprobs: Annotated[int | None, _sampling("The same, for the prompt.")] = None,
    skip_special_tokens: Annotated[bool, _sampling("Leave them out of text (default).")] = True,
    json_schema: Annotated[Path | None, _sampling("Answer as JSON that fits this file.")] = None,
) -> SamplingParams:
    return SamplingParams(
        n=n,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        seed=seed,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        stop=stop or None,
        stop_token_ids=stop_token_ids or None,
        ignore_eos=ignore_eos,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        repetition_penalty=repetition_penalty,
        logit_bias=parse_json("--logit-bias", logit_bias),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        skip_special_tokens=skip_special_tokens,
        structured_outputs=None if json_schema is None else _read_schema(json_schema),
    )


def _read_schema(path: Path) -> StructuredOutputsParams:
    flag = "--json-schema"
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        message = f"{flag} takes a file, and {brief(str(path))} cannot be read: {reason}"
        raise InvalidRequestError(message, param=flag) from None
    schema = parse_json(flag, text)
    return StructuredOutputsParams(json=schema if isinstance(schema, dict) else text)


_GROUPS: dict[type, Callable[..., object]] = {
    EngineSettings: _engine_settings,
    SamplingParams: _sampling_params,
}


def parse_json(flag: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{flag} is not valid JSON: {error}", param=flag) from None


def template_text(given: str | None) -> str | None:
    """`--chat-template` is Jinja text, or the file that holds it."""
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequestError(f"cannot read the chat template {given}: {reason}") from None


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    declared = inspect.signature(command).parameters.values()
    groups = {p.name: _GROUPS[p.annotation] for p in declared if p.annotation in list(_GROUPS)}
    flags = {name: inspect.signature(build).parameters for name, build in groups.items()}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, build in groups.items():
            values[name] = build(**{flag: values.pop(flag) for flag in flags[name]})
        command(**values)

    parameters = [p for p in declared if p.name not in groups]
    parameters += [flag for group in flags.values() for flag in group.values()]
    keywords = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
