"""Flags that several commands share.

A command that declares a parameter of a class in `_PANELS` gets a flag for each of its settings,
and is called with the object that they make.
"""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from samebits.errors import InvalidRequestError
from samebits.params import SamplingParams, StructuredOutputsParams
from samebits.settings import ROUND_COUNTS
from samebits.util.validation import brief

MODEL_HELP = (
    "A hub name, a folder, a GGUF file or a model that Ollama has stored. NAME:Q4_K_M picks a GGUF "
    "file."
)
ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP)]
DownloadDirOption = Annotated[
    str | None, typer.Option(help="The folder of hub files, if it is not the hub's own cache.")
]

_COUNTS = re.compile(r"\w+=\d{1,9}(, ?\w+=\d{1,9})*")  # as in image=4,video=0
_PANELS = {
    "EngineSettings": "Engine",
    "SamplingParams": "Sampling",
    "PoolingParams": "Vectors",
    **dict.fromkeys(["JobSettings", "TextColumns"], "Rows"),
    **dict.fromkeys(["RunOptions", "ReplayOptions"], "This run"),
    "CheckFlags": "Prompts",
    "Target": "Server",
    "ServerSettings": "Serving",
    "ChatFlags": "Conversation",
}
_NAMES = {"n": ("--n", "-n"), "input": ("--input", "-i"), "structured_outputs": ("--json-schema",)}
EFFORT_HELP = "none switches thinking off; low, medium or high switch it on."
# The forms of `structured_outputs` besides a schema.
_FORMS = {
    "choice": (list[str], "Answer with exactly one of these."),
    "regex": (str, "Answer with text that matches this regular expression."),
}


def _flag(field: dataclasses.Field[Any], panel: str) -> inspect.Parameter:
    meaning, kind = field.metadata["help"].replace("`", ""), _as_typed(field.type)
    if kind is Path:
        meaning = "Answer as JSON that fits the schema in this file."
    if kind is Mapping or field.name in ROUND_COUNTS:
        kind = list[str] if field.name == "lora_modules" else str
    return _option(field.name, kind, meaning, panel, None if field.default == () else field.default)


def _option(name: str, kind: Any, text: str, panel: str, default: Any = None) -> inspect.Parameter:
    names = ["--" + name.replace("_", "-")] if default is False else _NAMES.get(name, ())
    variable = "SAMEBITS_API_KEY" if name == "api_key" and panel == "Serving" else None
    text += " Repeatable." * (get_origin(kind) is list)
    option = typer.Option(*names, help=text, rich_help_panel=panel, envvar=variable)
    flag = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=flag)


def _as_typed(kind: Any) -> Any:
    """What a value of this annotation is on a command line. `Mapping` stands for JSON."""
    origin, inner = get_origin(kind), [each for each in get_args(kind) if each is not NoneType]
    if origin in (Annotated, Union, UnionType):
        return _as_typed(inner[0 if origin is Annotated else -1])
    if origin is Sequence:
        return list[_as_typed(inner[0])]  # type: ignore[misc]
    if kind is StructuredOutputsParams:
        return Path
    return Mapping if origin is Mapping else kind if kind in (int, float, bool) else str


def _value(field: dataclasses.Field[Any], typed: Any) -> Any:
    if field.name == "limit_mm_per_prompt" and _COUNTS.fullmatch(typed or ""):
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", typed)}
    if field.name == "chat_template":
        return _template_text(typed)
    if typed is None or isinstance(typed, list):
        return typed or field.default
    if _as_typed(field.type) is Mapping:
        return parse_json("--" + field.name.replace("_", "-"), typed)
    if isinstance(typed, Path):
        return _read_schema(typed)
    if field.name == "device" and "," in typed:
        return typed.split(",")
    return typed


def _constraint(
    schema: StructuredOutputsParams | None, choice: list[str] | None, regex: str | None
) -> StructuredOutputsParams | None:
    flags = {"--json-schema": schema, "--choice": choice or None, "--regex": regex}
    if len(given := [flag for flag, value in flags.items() if value is not None]) > 1:
        raise InvalidRequestError(f"give only one of {' and '.join(given)}", param=given[-1])
    if regex == "":  # as from an unset shell variable
        raise InvalidRequestError("--regex is empty", param="--regex")
    if choice and len(choice) == 1:  # in `--choice yes no`, the second word would be a prompt
        message = f"--choice {choice[0]} leaves nothing to choose. Repeat --choice for each answer"
        raise InvalidRequestError(message, param="--choice")
    if choice or regex is not None:
        return StructuredOutputsParams(choice=choice or None, regex=regex)
    return schema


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


def parse_json(flag: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{flag} is not valid JSON: {error}", param=flag) from None


def _template_text(given: str | None) -> str | None:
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
    groups = {
        p.name: p.annotation for p in declared if getattr(p.annotation, "__name__", "") in _PANELS
    }
    settings = {g: [f for f in dataclasses.fields(g) if f.metadata] for g in groups.values()}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            own = {f.name: _value(f, values.pop(f.name)) for f in settings[group]}
            if group is SamplingParams:
                forms = {form: values.pop(form) for form in _FORMS}
                own["structured_outputs"] = _constraint(own["structured_outputs"], **forms)
            values[name] = group(**own)
        command(**values)

    parameters = [p for p in declared if p.name not in groups]
    parameters += [_flag(f, _PANELS[g.__name__]) for g, own in settings.items() for f in own]
    if SamplingParams in groups.values():
        parameters += [_option(name, *form, "Sampling") for name, form in _FORMS.items()]
    keywords = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
