"""A job's input, checked as a whole before any model loads."""

import contextlib
import hashlib
import json
import secrets
from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from samebits.jobs.inputs import rows
from samebits.jobs.inputs.entry import Entry, bad_input, column_key
from samebits.jobs.inputs.rows import Row, RowId, given_id
from samebits.jobs.inputs.sources import open_source
from samebits.jobs.settings import MAX_ADAPTERS, SCHEMA_FIELD, JobSettings
from samebits.params import RANDOM_SEED
from samebits.util.validation import brief

_MAX_COLUMNS = 10_000
_SHOWN_CHARACTERS = 400  # of the first prompt


class Dataset:
    """Streams its rows. All that it keeps for one is an 8-byte hash of the id.

    Its `settings` are those that it was given, with the encoding and any drawn seed filled in.
    """

    def __init__(self, given: object, settings: JobSettings) -> None:
        self._source = source = open_source(given, settings)
        self.name, self.folder, self.settings = source.name, source.folder, settings
        if source.encoding and not (settings.encoding or settings.detected_encoding):
            self.settings = replace(settings, detected_encoding=source.encoding)
        first = next((entry for entry in self._source.entries() if entry.fields), Entry(0))
        self.is_openai = rows.is_openai_line(first)
        self._id_column = "custom_id" if self.is_openai else settings.id_column or "id"

        self.count = 0
        self._columns: dict[str, str] = {}  # each key's first spelling
        self.adapters: list[str] = []  # those that its cells name
        hashes, content = array("q"), hashlib.sha256()
        encoder = json.JSONEncoder(default=_content, skipkeys=True)
        is_random = settings.sampling_params.get("seed") == RANDOM_SEED
        own_settings = "body" if self.is_openai else "sampling_params"
        for entry in self._source.entries():
            self.count += 1
            with contextlib.suppress(RecursionError, ValueError):  # such a row fails later
                content.update(encoder.encode([entry.line, entry.problem, entry.fields]).encode())
            if len(self._columns) < _MAX_COLUMNS:
                for name in entry.fields:
                    self._columns.setdefault(column_key(name), name)
            if (row_id := given_id(entry.fields, self._id_column)) is not None:
                hashes.append(_hash(row_id))
            if settings.lora_column:
                self._note_adapter(rows.given_adapter(entry.fields, settings.lora_column))
            is_random = is_random or rows.asks_for_random_seed(entry.fields, own_settings)
        self.rows_sha256 = content.hexdigest()  # whatever the encoding and the line ends
        self.sha256, self.has_ids = source.sha256 or self.rows_sha256, len(hashes) == self.count
        if is_random and settings.drawn_seed is None:
            self.settings = replace(self.settings, drawn_seed=secrets.randbits(53))
        self._id_hashes = np.frombuffer(hashes, np.int64)
        self._id_hashes.sort()
        self._check_columns()
        self._check_ids_differ()

    def entries(self) -> Iterator[tuple[RowId, Entry]]:
        for number, entry in enumerate(self._source.entries(), 1):
            row_id = given_id(entry.fields, self._id_column)
            yield self._default_id(entry, number) if row_id is None else row_id, entry

    def row(self, row_id: RowId, entry: Entry) -> Row:
        if self.is_openai:
            return rows.read_openai_row(entry, row_id, self.settings)
        return rows.read_row(entry, row_id, self.settings)

    def check_has(self, column: str) -> None:
        if column_key(column) not in self._columns:
            found = _listed(list(self._columns.values()))
            raise bad_input(f"{self.name} has no column {column!r}, only {found}")

    def describe(self) -> str:
        size = f"{self.name} has {self.count:,} row{'s' * (self.count != 1)}"
        if self.is_openai:
            return f"{size} in OpenAI's Batch format ({self._source.description})"
        settings, columns = self.settings, self._columns
        in_template = [name for _, name in settings.template_parts if name]
        chats = [key for key in ("messages", "conversations") if key in columns]
        prompts = [settings.prompt_column] if settings.prompt_column else ["prompt", *chats]
        is_chat = chats and not settings.template and not settings.prompt_column
        roles = {
            "id": [self._id_column],
            "prompt": in_template if settings.template else prompts,
            "system": ["system"] if settings.reads_system_column else [],
            "images": [settings.image_column] if settings.image_column else ["image", "images"],
            "tools": ["tools", "tool_choice"] if is_chat else [],
            "settings": ["sampling_params"],
            "labels": [settings.choices_column] if settings.choices_column else [],
            "adapter": [settings.lora_column] if settings.lora_column else [],
        }
        if settings.task != "generate":
            other = {"score": ["query"], "classify": ["text_pair"]}.get(settings.task, [])
            roles = {"id": roles["id"], "text": [*in_template, *settings.text_columns, *other]}
        uses, unused = [], dict(columns)
        for role, names in roles.items():
            if keys := [key for key in dict.fromkeys(map(column_key, names)) if key in columns]:
                uses.append(f"{role} from {', '.join(repr(columns[key]) for key in keys)}")
                unused = {key: name for key, name in unused.items() if key not in keys}
        uses += [f"only copied: {_listed(list(unused.values()))}"] if unused else []
        return f"{size} ({self._source.description}). {'; '.join(uses) or 'No column is used'}"

    def first_prompt(self) -> str | None:
        """Of the first row that has one, before the chat template. A long one is cut."""
        read = (self.row(*pair) for pair in self.entries())
        if self.is_openai or not (row := next((row for row in read if not row.error), None)):
            return None
        turns = [(turn["role"], turn["content"]) for turn in row.messages]
        turns += [("text", [text]) for text in row.texts]
        shown = []
        for role, parts in turns or [("raw", [row.raw_prompt])]:
            text = "".join(part if isinstance(part, str) else "<image>" for part in parts)
            shown.append(f"{role} {text!r}")
        whole, half = ", ".join(shown), _SHOWN_CHARACTERS // 2
        return whole if len(whole) <= 2 * half else f"{whole[:half]} ... {whole[-half:]}"

    def _note_adapter(self, label: str | None) -> None:
        if label is not None and label not in self.adapters:
            self.adapters.append(label)
        if len(self.adapters) > MAX_ADAPTERS:
            raise bad_input(
                f"the column {self.settings.lora_column!r} of {self.name} names over "
                f"{MAX_ADAPTERS:,} adapters. Check --lora-column, or split the input"
            )

    def _default_id(self, entry: Entry, number: int) -> RowId:
        """What can be read of a broken row's id, or the row's number, but never another's id."""
        row_id = given_id(entry.legible, self._id_column)
        if row_id is None or self._is_taken(row_id):
            row_id = number
        while self._is_taken(row_id):
            row_id = f"row-{row_id}"
        return row_id

    def _is_taken(self, row_id: RowId) -> bool:
        hashes = self._id_hashes
        if not len(hashes):
            return False
        place = min(int(hashes.searchsorted(wanted := _hash(row_id))), len(hashes) - 1)
        return bool(hashes[place] == wanted)

    def _check_columns(self) -> None:
        name, settings = self.name, self.settings
        if not self._columns:
            for entry in self._source.entries():
                if entry.problem:
                    raise bad_input(
                        f"no row of {name} can be read. Line {entry.line}: {entry.problem}"
                    )
            raise bad_input(f"{name} has no rows")
        if self.is_openai:
            self._check_has_no_settings()
        elif missing := rows.missing_column(settings, self._columns):
            advice = ". Name it with --prompt-column, or build prompts with --template"
            found = _listed(list(self._columns.values()))
            problem = f"{name} has no column {missing!r}, only {found}"
            is_named = missing in (*settings.named_columns, "query")
            raise bad_input(problem if is_named else problem + advice)
        elif (
            len(both := [n for n in settings.text_columns if n in self._columns]) > 1
            and settings.task != "generate"
        ):
            raise bad_input(
                f"{name} has both {both[0]!r} and {both[1]!r}. Name one with --prompt-column"
            )
        elif SCHEMA_FIELD in (name for _, name in settings.template_parts) and not (
            "structured_outputs" in settings.sampling_params
            or self._columns.keys() & {SCHEMA_FIELD, "sampling_params"}
        ):
            raise bad_input("the template uses {schema}, but there is none. Pass --json-schema")
        else:
            settings.check_template(set(self._columns))
            settings.check_modules_are_chosen()

    def _check_has_no_settings(self) -> None:
        for name in self.settings.given():
            if name not in ("task", "encoding", "seed", "chat_template", "lora_modules"):
                raise bad_input(
                    f"{self.name} is in OpenAI's Batch format, where each body holds its own "
                    f"settings, so the job cannot set {name}"
                )

    def _check_ids_differ(self) -> None:
        hashes = self._id_hashes
        repeated = hashes[1:][hashes[1:] == hashes[:-1]]
        suspects = set(repeated[:1000].tolist())
        lines: dict[str, int] = {}
        for entry in self._source.entries() if suspects else ():
            row_id = given_id(entry.fields, self._id_column)
            if row_id is None or _hash(row_id) not in suspects:
                continue
            if str(row_id) in lines:
                raise bad_input(
                    f"{self.name} has the id {brief(row_id)} on line {lines[str(row_id)]} and "
                    f"again on line {entry.line} (duplicate ids in all: {len(repeated):,}). Make "
                    "the ids differ, or name another column with --id-column"
                )
            lines[str(row_id)] = entry.line


def _content(value: object) -> str:
    """What stands for a cell that is not JSON, in a hash."""
    if isinstance(value, Image.Image):
        return f"{value.mode} {value.size} {_content(value.tobytes())}"
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _hash(row_id: RowId) -> int:
    digest = hashlib.blake2b(str(row_id).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _listed(names: list[str]) -> str:
    return ", ".join(map(brief, names[:12])) + (", ..." if len(names) > 12 else "")
