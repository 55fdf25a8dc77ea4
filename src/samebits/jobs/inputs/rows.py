"""What a row's columns ask for. Nothing here needs the model."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from samebits.chat.messages import ImagePart, read_messages
from samebits.errors import InvalidRequestError
from samebits.jobs.inputs.conversations import as_messages, without_nulls
from samebits.jobs.inputs.entry import Entry, LostCell, column_key
from samebits.jobs.inputs.image_files import without_image_bytes
from samebits.jobs.inputs.labels import read_labels
from samebits.jobs.results.openai_lines import as_chat
from samebits.jobs.settings import SCHEMA_FIELD, JobSettings
from samebits.params import RANDOM_SEED, SamplingParams, json_schema_of
from samebits.util.validation import brief, check_text

RowId = str | int
_MAX_DEPTH = 100
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.S)


@dataclass
class Row:
    """A request, or the `error` that stands in its way. It can be pickled."""

    id: RowId
    line: int
    input: dict[str, Any] = field(default_factory=dict)  # what the record repeats
    error: InvalidRequestError | None = None
    images: list[Any] = field(default_factory=list)  # sources, and `ImageFile`s once fetched
    raw_prompt: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)  # parts are text, or image indices
    texts: list[str] = field(default_factory=list)  # one or a pair, for a model that only reads
    params: SamplingParams | None = None
    tool_options: dict[str, Any] = field(default_factory=dict)
    url: Any = None  # this and the body are those of an OpenAI line
    body: Any = None
    adapter: str | None = None  # as the row names it


class Cells:
    """A row's fields under any spelling of their names."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields

    def name(self, wanted: str) -> str | None:
        if wanted in self.fields:
            return wanted
        found = [name for name in self.fields if column_key(name) == column_key(wanted)]
        if len(found) > 1:
            raise _fault(f"the row names one column twice, as {found[0]!r} and {found[1]!r}")
        return found[0] if found else None

    def value(self, wanted: str) -> Any:
        name = self.name(wanted)
        if isinstance(value := None if name is None else self.fields[name], LostCell):
            raise _fault(value.cause)
        return value

    def filled(self, wanted: str) -> Any:
        """None for an empty cell, which is all that a table has for a missing value."""
        value = self.value(wanted)
        return (
            None if _is_missing(value) or (isinstance(value, str) and not value.strip()) else value
        )

    def data(self, wanted: str) -> Any:
        """A list or object, which a table holds as JSON text."""
        value = self.filled(wanted)
        try:
            return json.loads(value, strict=False) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise _fault(f"{wanted} is not valid JSON: {brief(value)}") from None


def missing_column(settings: JobSettings, names: Iterable[str]) -> str | None:
    keys = set(map(column_key, names))
    missing = settings.missing_column(keys)
    is_sharegpt = "conversations" in keys and missing not in settings.named_columns
    return None if is_sharegpt and settings.task == "generate" else missing


def given_id(fields: Mapping[str, Any], column: str) -> RowId | None:
    """None where the row has none, or none that can be used; `read_row` then says why."""
    try:
        return _read_id(Cells(fields), column)
    except InvalidRequestError:
        return None


def given_adapter(fields: Mapping[str, Any], column: str) -> str | None:
    """As `given_id`. An adapter may be named by a number, such as its training step."""
    label = given_id(fields, column)
    return None if label is None else str(label)


def asks_for_random_seed(fields: Mapping[str, Any], column: str) -> bool:
    """`column` holds the row's own settings."""
    try:
        own = Cells(fields).data(column)
    except InvalidRequestError:
        return False
    return isinstance(own, Mapping) and own.get("seed") == RANDOM_SEED


def read_row(entry: Entry, row_id: RowId, settings: JobSettings) -> Row:
    row, cells = Row(row_id, entry.line), Cells(entry.fields)
    try:
        if entry.problem:
            raise _fault(entry.problem)
        id_name = cells.name(settings.id_column or "id")
        stored = entry.stored or entry.fields
        row.input = as_json({k: v for k, v in stored.items() if k != id_name})
        _read_id(cells, settings.id_column or "id")
        if settings.task != "generate":
            row.texts = _read_texts(cells, settings)
            return row
        row.params = _read_params(cells, row_id, settings)
        _read_request(row, cells, settings)
        if settings.lora_column and (label := _read_id(cells, settings.lora_column)) is not None:
            row.adapter = str(label)
    except InvalidRequestError as error:
        row.error, row.images = error.with_traceback(None), []
    return row


def is_openai_line(entry: Entry) -> bool:
    """A table of letters may well have the columns `custom_id` and `body`, but not these."""
    fields = {column_key(name): value for name, value in entry.fields.items()}
    has_request = isinstance(fields.get("body"), Mapping) or {"method", "url"} <= fields.keys()
    return "custom_id" in fields and has_request


def read_openai_row(entry: Entry, row_id: RowId, settings: JobSettings) -> Row:
    row, cells = Row(row_id, entry.line), Cells(entry.fields)
    try:
        if entry.problem:
            raise _fault(entry.problem)
        if _read_id(cells, "custom_id") is None:
            raise _fault("the line has no custom_id")
        if str(method := cells.filled("method") or "POST").upper() != "POST":
            raise _fault(f"method must be POST, not {brief(method)}")
        body = cells.data("body")
        as_json(body)  # refuses what is nested too deeply to pickle
        if asks_for_random_seed(entry.fields, "body"):
            body = {**body, "seed": settings.seed_for(row_id, RANDOM_SEED)}
        row.url, row.body = cells.value("url"), body
        row.images = _images_in(as_chat(row.url, body))
        model = body.get("model") if isinstance(body, Mapping) else None
        if settings.lora_modules and isinstance(model, str):  # otherwise it is only a label
            row.adapter = model
    except InvalidRequestError as error:
        row.error = error.with_traceback(None)
    return row


def as_json(value: Any, depth: int = 0, text: Callable[[str], str] = without_image_bytes) -> Any:
    """Strict JSON without bytes. Dates and the like become text, and strings go through `text`."""
    if depth > _MAX_DEPTH:
        raise _fault(f"the row is nested over {_MAX_DEPTH} levels deep")
    match value:
        case str():
            return text(value)
        case int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None
        case bytes() | Image.Image():
            return None
        case Mapping():
            kept = {k: v for k, v in value.items() if not isinstance(v, bytes | Image.Image)}
            return {str(key): as_json(item, depth + 1, text) for key, item in kept.items()}
        case list() | tuple():
            return [as_json(item, depth + 1, text) for item in value]
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _read_id(cells: Cells, column: str) -> RowId | None:
    match value := _whole(cells.filled(column)):
        case None:
            return None
        case bool() | bytes() | list() | Mapping():
            raise _fault(f"{column} must be text or a number, not {brief(value)}")
        case int():
            return value
    return check_text(column, str(value).strip())


def _read_params(cells: Cells, row_id: RowId, settings: JobSettings) -> SamplingParams:
    own = cells.data("sampling_params")
    own = None if own == [] else own  # an empty map, once it has been through NumPy
    if not isinstance(own, Mapping | None):
        raise _fault(f'sampling_params must look like {{"temperature": 0}}, not {brief(own)}')
    given = {**settings.sampling_params, "seed": settings.seed_for(row_id)}
    if column := settings.choices_column:
        cell = cells.filled(column)
        if cell not in (None, []) or "structured_outputs" not in given:
            given["structured_outputs"] = {"choice": read_labels(column, cell)}
    for name, value in without_nulls(own or {}).items():
        given[name] = _whole(value)
    if given["seed"] == RANDOM_SEED:
        given["seed"] = settings.seed_for(row_id, RANDOM_SEED)
    return SamplingParams(**given)


def _whole(value: Any) -> Any:
    """pandas turns a column of integers into floats as soon as one is missing."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _read_texts(cells: Cells, settings: JobSettings) -> list[str]:
    usual = settings.text_columns
    names = [name for name in usual if cells.name(name)] or usual[:1]
    if names[1:]:
        raise _fault(f"the row has both {names[0]} and {names[1]}. Name one with --prompt-column")
    texts = [_read_text(cells, names[0]) if names else _read_prompt(cells, settings, None, False)]
    if settings.task == "score":
        return [_read_text(cells, "query"), *texts]
    is_pair = settings.task == "classify" and cells.filled("text_pair") is not None
    return [*texts, _read_text(cells, "text_pair")] if is_pair else texts


def _read_text(cells: Cells, column: str, may_be_empty: bool = False) -> str:
    if _is_missing(text := cells.value(column)):
        raise _fault(f"{column} is null" if cells.name(column) else f"the row has no {column}")
    if not check_text(column, text).strip() and not may_be_empty:
        raise _fault(f"{column} is empty")
    return str(text)


def _read_request(row: Row, cells: Cells, settings: JobSettings) -> None:
    images = _column_images(cells, settings)
    messages = _read_conversation(cells, settings)
    system = cells.filled("system") if settings.reads_system_column else None
    if settings.raw and (messages is not None or system is not None):
        raise _fault("a raw prompt takes no messages and no system text")
    if messages is None:
        prompt = _read_prompt(cells, settings, row.params, bool(images))
        if settings.raw:
            row.raw_prompt, row.images = prompt, images
            return
        messages = [{"role": "user", "content": prompt}]
    else:
        choice = cells.filled("tool_choice")
        if isinstance(choice, str) and choice.lstrip().startswith("{"):
            choice = cells.data("tool_choice")
        row.tool_options = without_nulls({"tools": cells.data("tools"), "tool_choice": choice})
    row.messages, row.images = _with_numbered_images(messages, images)
    if system is None and row.messages[0]["role"] != "system":
        system = settings.system
    if system is not None:
        row.messages.insert(0, {"role": "system", "content": [check_text("system", system)]})


def _read_conversation(cells: Cells, settings: JobSettings) -> Any:
    """None if the row has a plain prompt. TRL keeps messages in the column `prompt`."""
    if settings.template:
        return None
    prompt = cells.filled(column := settings.prompt_column or "prompt")
    if not settings.prompt_column and (messages := cells.data("messages")) is not None:
        if prompt is not None:
            raise _fault("the row has both prompt and messages. Drop one, or pass --prompt-column")
        return messages
    if prompt is None:
        return None if settings.prompt_column else cells.data("conversations")
    is_json = isinstance(prompt, str) and not settings.raw and _MESSAGES_AS_TEXT.fullmatch(prompt)
    return cells.data(column) if is_json or isinstance(prompt, list) else None


def _read_prompt(
    cells: Cells, settings: JobSettings, params: SamplingParams | None, has_images: bool
) -> str:
    column = settings.prompt_column or "prompt"
    if settings.template:
        parts = settings.template_parts
        cells = Cells(
            {column: "".join(text + _template_value(name, cells, params) for text, name in parts)}
        )
    return _read_text(cells, column, has_images)


def _template_value(name: str | None, cells: Cells, params: SamplingParams | None) -> str:
    if name is None:
        return ""
    structured = params.structured_outputs if params else None
    value = json_schema_of(structured) if structured and name == SCHEMA_FIELD else None
    if value is None and _is_missing(value := cells.value(name)):
        raise _fault(f"the template uses {{{name}}}, which is null or missing in this row")
    if isinstance(value, bytes):
        raise _fault(f"the template uses {{{name}}}, which holds bytes and not text")
    value = as_json(value, text=str)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _column_images(cells: Cells, settings: JobSettings) -> list[Any]:
    images = []
    for column in [settings.image_column] if settings.image_column else ["image", "images"]:
        value = cells.filled(column)
        if isinstance(value, str) and value.lstrip().startswith(('["', "[]", "[ ")):
            value = cells.data(column)
        images += value if isinstance(value, list) else [] if value is None else [value]
    return images


def _with_numbered_images(messages: Any, of_column: list[Any]) -> tuple[list[Any], list[Any]]:
    """The messages with an index in place of each image, and the images in that order."""
    messages, of_column = as_messages(messages, of_column)
    conversation = read_messages(messages)
    if of_column and [message.role for message in conversation].count("user") != 1:
        raise _fault("with several user turns, or none, an image must stand inside its message")
    numbered: list[Any] = []
    images: list[Any] = []
    for given, message in zip(messages, conversation, strict=True):
        sources = of_column if message.role == "user" else []
        content: list[str | int] = []
        for part in [*(ImagePart(source) for source in sources), *message.parts]:
            if isinstance(part, str):
                content.append(part)
            else:
                content.append(len(images))
                images.append(part.source)
        numbered.append({**given, "role": message.role, "content": content})
    return numbered, images


def _images_in(body: Any) -> list[Any]:
    """None of a body that is malformed: its full check comes later, and names the field."""
    try:
        messages = read_messages(body.get("messages") if isinstance(body, Mapping) else None)
    except InvalidRequestError:
        return []
    return [part.source for message in messages for part in message.images]


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _fault(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="invalid_row")
