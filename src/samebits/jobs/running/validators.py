"""A Pydantic class's own validators. They run where the class is, since engines get only JSON."""

import copy
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.records import encode_record
from samebits.jobs.running.answers import Answer
from samebits.params import SamplingParams, json_schema_of
from samebits.util.validation import Json

Validate = Callable[[Row, Answer], Answer]
_FAILED = "failed_validation"
_MARK = "validated_by"  # names the class, in a record that it changed


def validator_for(params: object) -> Validate | None:
    """None unless the job's schema is a class."""
    structured = replace(params).structured_outputs if isinstance(params, SamplingParams) else None
    if structured is None or not isinstance(structured.json, type):
        return None
    model, schema = structured.json, json.loads(json.dumps(json_schema_of(structured)))

    def validate(row: Row, answer: Answer) -> Answer:
        asked = row.params and row.params.structured_outputs
        if answer.error or not asked or asked.json != schema:  # a row may have its own schema
            return answer
        record = json.loads(answer.line)
        for choice in _parsed_choices(record):
            choice["parsed"], fault = _validated(model, choice["text"])
            if fault and not record["error"]:
                record["error"] = {"code": _FAILED, "message": fault, "line": row.line}
        if "choices" in record:
            record["parsed"] = record["choices"][0]["parsed"]
        if encode_record(record) == answer.line:
            return answer
        line = encode_record(record | {_MARK: model.__name__})
        return replace(answer, line=line, error=record["error"])

    return validate


def before_validation(record: Json) -> Json:
    """The record that the engine gave, which is all that can be replayed without the class."""
    if _MARK not in record:
        return record
    record = copy.deepcopy(record)
    del record[_MARK]
    for choice in [record, *record.get("choices", ())]:
        if not choice.get("tool_calls"):
            choice["parsed"] = json.loads(choice["text"])
    return record | {"error": None}


def _parsed_choices(record: Json) -> list[Json]:
    return [each for each in record.get("choices") or [record] if not each.get("tool_calls")]


def _validated(model: Any, text: str) -> tuple[Any, str | None]:
    """The value as JSON, or else the fault. Pydantic's own text would name its version."""
    try:
        return json.loads(model.model_validate_json(text).model_dump_json(by_alias=True)), None
    except ValidationError as error:
        first = error.errors()[0]
        fault = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
    except Exception as error:  # a validator can raise anything
        fault = f"{type(error).__name__}: {error}"
    return None, f"{model.__name__} refuses the answer: {fault}"
