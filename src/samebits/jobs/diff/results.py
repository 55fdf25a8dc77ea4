"""Result files of every format, as one stream of results."""

import itertools
import json
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator, model_validator

from samebits.jobs.inputs.entry import Entry, bad_input, column_key
from samebits.jobs.inputs.readers import InputFile
from samebits.jobs.inputs.rows import as_json, given_id
from samebits.jobs.results.manifest import Manifest
from samebits.jobs.results.openai_lines import as_record, json_object
from samebits.jobs.results.records import POOLED_FIELDS
from samebits.jobs.results.table import Table
from samebits.jobs.results.table.cells import as_text, unguarded
from samebits.jobs.results.table.columns import OWN_NAMES, flatten
from samebits.util.validation import Json, invalid_request

_JSON_CELLS = ("tool_calls", "logprobs", "image_hashes", "embedding")


class Choice(BaseModel):
    text: str | None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None
    finish_reason: str | None = None
    digest: str | None = None
    logprobs: Any = None  # in a record's shape or in OpenAI's; read only for answers that differ
    values: list[float] = []  # of a model that embeds, scores or classifies

    @field_validator("values")
    @classmethod
    def _as_float32(cls, values: list[float]) -> list[float]:
        """A workbook keeps enough digits for those bits, but not for a float64's."""
        return array("f", values).tolist()

    @model_validator(mode="before")
    @classmethod
    def _as_an_answer(cls, record: Any) -> Any:
        """A label stands for the text."""
        if not (isinstance(record, dict) and record.keys() & POOLED_FIELDS.values()):
            return record
        score = [] if record.get("score") is None else [record["score"]]
        values = record.get("embedding") or score
        return {"text": record.get("label") or "", **record, "values": values}

    @property
    def whole_text(self) -> str:
        """A call's name comes first, whichever order its file has."""
        functions = [call.get("function") for call in self.tool_calls or []]  # ids vary
        calls = [as_text({"name": None} | f if isinstance(f, dict) else f) for f in functions]
        return "\n\n".join(filter(None, [self.reasoning, self.text, *calls]))


class _Error(BaseModel):
    code: str = ""
    message: str = ""


class _Usage(BaseModel):
    prompt_tokens: int | None = None


class Result(Choice):
    """A record, less what a comparison has no use for."""

    choices: list[Choice] = []  # if there are several
    choice: int | None = None  # in a table, where each of several has its own row
    error: _Error | None = None
    usage: _Usage | None = None
    seed: int | None = None
    fingerprint: str | None = None
    adapter_hash: str | None = None
    model: str | None = None
    image_hashes: list[str] | None = None
    input: Json | None = None
    probs: dict[str, float] | None = None

    @property
    def answers(self) -> list[Choice]:
        return self.choices or [self]


def read_result(record: Json) -> Result:
    """Of a job's record or a line of OpenAI's Batch output. Raises `ValueError` with the cause."""
    try:
        return Result.model_validate(as_record(record))
    except ValidationError as error:
        raise ValueError(str(invalid_request(error))) from None


class ResultFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise bad_input(f"cannot read {path}: it is not a file")
        try:
            self._file = InputFile(
                path, None, lambda keys: "id" in keys and bool(keys & {"text", "digest"})
            )
            self._is_table = self._file.format in ("table", "workbook", "Parquet")
            table = Table.named(path) if self._is_table else None
            self.manifest = Manifest.read(table.records if table else path.resolve())
        except OSError as error:
            raise bad_input(f"cannot read {path}: {error.strerror}") from None

    def results(self) -> Iterator[tuple[int, str, Result | str]]:
        """Each row's line, id and result. In place of a result stands why it cannot be read."""
        for number, entry in enumerate(self._file.entries(), 1):
            try:
                record = self._record(entry)
                column = "custom_id" if "custom_id" in record else "id"
                is_printed = record.keys() >= {"prompt", "digest"} and column not in record
                row_id = number if is_printed else given_id(record, column)  # `generate --json`
                if row_id is None:
                    raise ValueError(f"it has no usable {column}")
                yield entry.line, str(row_id), read_result(record)
            except ValueError as error:
                yield entry.line, "", str(error)

    def _record(self, entry: Entry) -> Json:
        if entry.problem:
            raise ValueError(entry.problem)
        if not self._is_table:
            return entry.fields
        cells = entry.fields
        if self._file.format == "table":
            cells = {unguarded(name): unguarded(cell) for name, cell in cells.items()}
        is_openai = cells.keys() >= {"custom_id", "response"} and "text" not in cells
        return cells if is_openai else _from_cells(cells)


def _from_cells(cells: Json) -> Json:
    keyed = {column_key(name): cell for name, cell in cells.items()}
    # A stored table can have an input's column of this name, and inputs stand before `text`.
    before_text = set(itertools.takewhile("text".__ne__, keyed))
    inputs = {"adapter_hash"} & before_text
    names = OWN_NAMES - inputs
    if "text" not in keyed:  # then inputs stand before the last of these
        last = [name for name in keyed if name in POOLED_FIELDS.values()][-1:]
        before_text = set(itertools.takewhile(lambda name: name not in last, keyed))
        names |= {*last, "truncated_tokens"}
    own = {name: cell for name, cell in keyed.items() if name in names}
    record = {name: None if cell == "" else cell for name, cell in own.items()}
    for name in _JSON_CELLS:
        if isinstance(text := record.get(name), str):
            try:
                record[name] = json.loads(text)
            except (ValueError, RecursionError):
                raise ValueError(f"its {name} is not valid JSON") from None
    error = {"code": record.get("error_code") or "", "message": record.get("error") or ""}
    answer = flatten(json_object(str(own.get("text"))))
    others = own.keys() | {column_key(".".join(place)) for place, _ in answer}
    given = {
        re.sub(r"(?i)^input\.", "", name): as_json(cell)
        for name, cell in cells.items()
        if column_key(name) not in others and column_key(name).partition(".")[0] != "parsed"
        if column_key(name) in before_text or column_key(name).partition(".")[0] != "probs"
        if cell not in (None, "")
    }
    return record | {
        "error": error if any(error.values()) else None,
        "usage": {"prompt_tokens": record.get("prompt_tokens")},
        "input": given,
    }
