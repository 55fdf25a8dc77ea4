"""What a caller may ask of a job."""

import hashlib
import json
import os
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from samebits.adapters.named import check_name, read_modules
from samebits.chat.templates.jinja import FIXED_DATE
from samebits.chat.templates.renderer import ChatOptions
from samebits.checkpoint.pipeline import Task
from samebits.engine.requests.defaults import SamplingDefaults, checked_params
from samebits.errors import InvalidRequestError
from samebits.jobs.inputs.entry import column_key
from samebits.jobs.inputs.readers.text import detect_encoding, read_text
from samebits.params import RANDOM_SEED, PoolingParams, SamplingParams, json_schema_of
from samebits.util import progress
from samebits.util.validation import Between, brief, check_fields, field_error, setting, take

_Count = Annotated[int, Between(1)]
SCHEMA_FIELD = "schema"
MAX_ADAPTERS = 1000  # that cells name, since each is held in memory
_CHAT_ONLY = ("system", "chat_template", "chat_template_kwargs", "date")
_FOR_ANY_TASK = ("task", "id_column", "prompt_column", "template", "encoding", "sheet")
SETTLED = ("drawn_seed", "detected_encoding")
_FILE_NAME = re.compile(r"[^\s{}]+\.[A-Za-z]\w{0,7}")


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """What a job asks of every row. It is plain JSON, so that a manifest can hold all of it."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}  # when read from a manifest

    id_column: str | None = setting("Instead of id.")
    prompt_column: str | None = setting("Instead of prompt.")
    image_column: str | None = setting("Instead of image or images.")
    template: str | None = setting('Builds each prompt: "Classify: {review}", or a file of that.')
    system: str | None = setting("System message, unless a row's messages have one.")
    raw: bool = setting("Send prompts without the chat template.", False)
    encoding: str | None = setting("Of the input, instead of the one detected.")
    sheet: str | None = setting("Of a workbook, if several fit.")
    chat_template: str | None = setting("Your own, as a Jinja file or text.")
    chat_template_kwargs: Mapping[str, Any] | None = setting("Its variables, as JSON.")
    sampling_params: Mapping[str, Any] = field(default_factory=dict)  # from `sampling_json`
    lora: str | None = setting("An adapter for the rows that name none.")
    lora_modules: Mapping[str, str] | None = setting("Names for adapters: NAME=PATH ...")
    lora_column: str | None = setting("Holds each row's adapter: a name or a path.")
    choices_column: str | None = setting("Holds each row's labels: a list, or yes|no.")
    date: str | None = setting("Today, for the chat template: 2026-12-31.")
    task: Task = "generate"  # the model's; for any other, `sampling_params` are `PoolingParams`
    # A job's first run settles these two, and later runs take them from its manifest.
    drawn_seed: int | None = None  # stands for a seed of -1
    detected_encoding: str | None = None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any], params: object, effort: str | None) -> Self:
        """Removes its own from `keywords`. The effort is one of the chat template's variables."""
        given = take(keywords, JOB_KEYWORDS)
        given["template"] = _template_text(_as_text(given.get("template")))
        if isinstance(params, PoolingParams):
            asked = {name: value for name, value in vars(params).items() if value is not None}
            settings = cls(**given, sampling_params=asked, task="embed")
        else:
            settings = cls(**given, sampling_params=sampling_json(params))
        if effort is None:
            return settings
        variables = {**(settings.chat_template_kwargs or {}), "reasoning_effort": effort}
        return replace(settings, chat_template_kwargs=variables)

    def for_task(self, task: Task) -> Self:
        """Once the model's is known."""
        return self if task == "generate" else replace(self, task=task)

    def __post_init__(self) -> None:
        vars(self).update(lora=_as_text(self.lora), lora_modules=_modules(self.lora_modules))
        check_fields(self)
        for name in self.lora_modules or ():
            check_name("a name in lora_modules", name)
        for name in ("lora", "lora_column"):
            if getattr(self, name) == "":  # as from an unset shell variable
                raise field_error(name, "is empty")
        self.chat_options()
        _as_json("chat_template_kwargs", self.chat_template_kwargs)
        constraint = self.sampling_params.get("structured_outputs") or {"choice": None}
        if self.choices_column and "choice" not in constraint:
            raise field_error("choices_column", "cannot go with another constraint on the answer")
        if self.template_parts and self.prompt_column:
            raise InvalidRequestError(
                f"give a template or a prompt column, not both. A template can use the column, "
                f"as {{{self.prompt_column}}}",
                param="template",
            )
        for name in _CHAT_ONLY if self.raw else ():
            if getattr(self, name) is not None:
                raise InvalidRequestError(f"raw prompts take no {name}", param=name)
        for name in self.given() if self.task != "generate" else ():
            if name not in (*_FOR_ANY_TASK, *PoolingParams.__dataclass_fields__):
                raise field_error(
                    name, f"is only for a model that generates, not one to {self.task}"
                )

    @cached_property
    def template_parts(self) -> list[tuple[str, str | None]]:
        """Pairs of literal text and the name of the column that follows it."""
        advice = "Write a column as {name}, and a literal brace as {{ or }}"
        try:
            parts = list(string.Formatter().parse(self.template or ""))
        except ValueError as error:
            raise InvalidRequestError(f"template: {error}. {advice}", param="template") from None
        for _, name, form, conversion in parts:
            if name == "" or form or conversion:
                message = f"template: {{{name}...}} does not name a column. {advice}"
                raise InvalidRequestError(message, param="template")
        return [(text, name) for text, name, _, _ in parts]

    @cached_property
    def named_columns(self) -> list[str]:
        """Those that the input must have."""
        in_template = [name for _, name in self.template_parts if name != SCHEMA_FIELD]
        names = [self.id_column, self.prompt_column, self.image_column, self.lora_column]
        return [name for name in [*names, self.choices_column, *in_template] if name]

    def given(self) -> dict[str, Any]:
        """The settings that were set, those of sampling among them. An adapter counts by its
        content, which is in its fingerprint, so where it lies is left out."""
        own = {f.name: getattr(self, f.name) for f in JOB_KEYWORDS}
        own |= {"lora": None, "lora_modules": sorted(self.lora_modules or ()) or None}
        own["task"] = None if self.task == "generate" else self.task
        given = {name: value for name, value in own.items() if value not in (None, False)}
        return given | dict(self.sampling_params)

    def missing_column(self, keys: set[str]) -> str | None:
        for name in self.named_columns:
            if column_key(name) not in keys:
                return name
        if self.task != "generate":
            if self.task == "score" and "query" not in keys:
                return "query"
            return (
                None
                if self.template or keys & set(map(column_key, self.text_columns))
                else self.text_columns[0]
            )
        has_prompt = self.template or self.prompt_column or keys & {"prompt", "messages"}
        return None if has_prompt else "prompt"

    @property
    def text_columns(self) -> list[str]:
        """Of a model that does not generate: those of which a row has one, unless a template."""
        usual = ["document"] * (self.task == "score") + ["text", "prompt"]
        return [] if self.template else [self.prompt_column] if self.prompt_column else usual

    @cached_property
    def reads_system_column(self) -> bool:
        """A column named `system` is data if a flag gives that text, or gives it another use."""
        return self.system is None and "system" not in map(column_key, self.named_columns)

    def check_template(self, keys: set[str]) -> None:
        """Refuse one that would not put a row into its prompt. `keys` are those of the columns."""
        if not self.template:
            return
        used = {column_key(name) for _, name in self.template_parts if name}
        text = "".join(text for text, _ in self.template_parts)
        for name in re.findall(r"\{([^{}]+)\}", text):
            if column_key(name) in keys - used:
                problem = f"has {{{{{name}}}}}, which is plain text. Write the column as "
                raise field_error("template", f"{problem}{{{name.strip()}}}")
        beside = {"image", "images", *["system"] * self.reads_system_column}
        if not (used & keys or (beside & keys and self.task == "generate") or self.image_column):
            raise field_error(
                "template",
                f"{brief(self.template)} uses no column, so every row would get the same prompt. "
                "Write a column as {name}",
            )

    def check_modules_are_chosen(self) -> None:
        if self.lora_modules and not self.lora_column:
            message = "no row would use --lora-modules. Name their column with --lora-column"
            raise InvalidRequestError(message, param="lora_column")

    def suits(self, keys: set[str]) -> bool:
        """Whether a row of a table with these cells is its header."""
        if self.template and not self.named_columns:
            return bool(keys & {"id", "image", "images", "sampling_params", SCHEMA_FIELD})
        return self.missing_column(keys) is None

    def chat_options(self, **of_row: Any) -> ChatOptions:
        return ChatOptions(
            chat_template=self.chat_template,
            chat_template_kwargs=self.chat_template_kwargs,
            date=self.date,
            **of_row,
        )

    def in_force(self, defaults: SamplingDefaults) -> dict[str, Any]:
        """For a row without settings of its own: each one's `value` and `source`."""
        if self.task != "generate":
            return {name: {"value": v, "source": "job"} for name, v in self.sampling_params.items()}
        labels = {"structured_outputs": {"choice": [""]}} if self.choices_column else {}
        found = defaults.in_force(SamplingParams(**{**self.sampling_params, **labels}))
        seed = self.sampling_params.get("seed", 0)
        found["seed"] = (seed, "request" if seed else "default")
        if seed == RANDOM_SEED:
            found["seed"] = (self.drawn_seed, "drawn")
        if not self.raw:
            found["date"] = (self.date, "request") if self.date else (FIXED_DATE, "default")
        return {
            name: {"value": value, "source": "job" if source == "request" else source}
            for name, (value, source) in found.items()
        }

    def seed_for(self, row_id: object, job_seed: int | None = None) -> int:
        """Below 2^53. It depends on the id's text, so 7 in JSON and 7 in CSV are the same row."""
        seed = self.sampling_params.get("seed", 0) if job_seed is None else job_seed
        if seed == RANDOM_SEED and self.drawn_seed is not None:
            seed = self.drawn_seed
        key = f"{seed % 2**64}:{row_id}"
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
        return int.from_bytes(digest[:8], "big") >> 11


JOB_KEYWORDS = [
    f for f in fields(JobSettings) if f.name not in ("sampling_params", "task", *SETTLED)
]


@dataclass(frozen=True)
class RunOptions:
    """What may differ between two runs of one job."""

    limit: _Count | None = setting("Stop after the input's first N rows.")
    update: bool = setting("Follow a changed input or settings, computing only what is new.", False)
    reuse: Sequence[str] = setting("Another job's output, whose answers may be taken.", ())
    gold_column: str | None = setting("Holds the right answers, to report accuracy.")
    retry_errors: bool = setting("Run failed rows again.", False)
    allow_new_fingerprint: bool = setting("Resume although the engine has changed.", False)
    ray: str | None = setting("Run on this Ray cluster: local, auto or HOST:PORT.")
    ray_actors: _Count | None = setting("Engines; by default one a GPU or node.")
    use_tqdm: object = True  # any true value
    allow_image_dir: Sequence[str] = setting("Holds images, as the input's folder may.", ())
    allow_image_host: Sequence[str] = setting("A private HOST[:PORT] that serves images.", ())

    def __post_init__(self) -> None:
        for name in ("reuse", "allow_image_dir", "allow_image_host"):
            given = getattr(self, name) or ()
            several = given if isinstance(given, list | tuple) else [given]
            vars(self)[name] = list(map(_as_text, several))
        check_fields(self)
        if self.ray_actors is not None and self.ray is None:
            raise InvalidRequestError("ray_actors needs ray, such as --ray local", param="ray")

    def note(self, message: str) -> None:
        if self.use_tqdm:
            progress.note(message)


def sampling_json(params: object) -> dict[str, Any]:
    """The fields that were set. A Pydantic class becomes its JSON Schema."""
    checked, unset = checked_params(params), vars(SamplingParams())
    given = {name: value for name, value in vars(checked).items() if value != unset[name]}
    if checked.seed == 0:  # a job's default
        del given["seed"]
    if structured := checked.structured_outputs:
        form = {name: value for name, value in vars(structured).items() if value is not None}
        if "json" in form and isinstance(schema := json_schema_of(structured), Mapping):
            form["json"] = schema
        given["structured_outputs"] = form
    return dict(_as_json("sampling_params", given))


def _template_text(given: Any) -> Any:
    """A template is its own text, or names the file that holds it."""
    if not isinstance(given, str):
        return given
    try:
        is_file = (path := Path(given).expanduser()).is_file()
    except (OSError, RuntimeError):  # a text that is too long for a name, or starts with a tilde
        is_file = False
    if not is_file:
        if _FILE_NAME.fullmatch(given):
            raise field_error("template", f"names the file {given}, which does not exist")
        return given
    try:
        return "".join(read_text(path, detect_encoding(path))).removesuffix("\n")
    except OSError as error:
        raise field_error("template", f"cannot be read from {given}: {error.strerror}") from None


def _modules(given: object) -> object:
    if isinstance(given, str | list | tuple):
        given = read_modules([given] if isinstance(given, str) else given)
    if isinstance(given, Mapping):
        return {name: _as_text(place) for name, place in given.items()} or None
    return given


def _as_text(place: object) -> object:
    return os.fspath(place) if isinstance(place, os.PathLike) else place


def _as_json(name: str, value: object) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise field_error(name, f"must be JSON data: {error}") from None
