"""A line of OpenAI's Batch output, from this engine or another, in the shape of a job's record."""

import json
from typing import Any

from pydantic import BaseModel

from samebits.comparison.responses import read_error
from samebits.util.validation import Json


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None


class _Choice(BaseModel):
    index: int = 0
    text: str | None = None
    message: _Message = _Message()
    finish_reason: str | None = None
    digest: str | None = None
    logprobs: Json | None = None
    warnings: list[Any] | None = None

    def record(self) -> Json:
        message = self.message
        text = self.text or message.content or message.refusal or ""
        optional = {
            "reasoning": message.reasoning or message.reasoning_content,
            "tool_calls": message.tool_calls,
            "logprobs": self.logprobs,
            "warnings": self.warnings,
        }
        return {
            "text": text,
            "finish_reason": self.finish_reason,
            "parsed": json_object(text),
            "digest": self.digest,
            **{name: value for name, value in optional.items() if value},
        }


class _Body(BaseModel):
    choices: list[_Choice] = []
    model: str | None = None
    seed: int | None = None
    system_fingerprint: str | None = None
    usage: Json | None = None


class _Response(BaseModel):
    status_code: int = 200
    body: Json | None = None


def as_record(line: Json) -> Json:
    """Any other line is returned as it is. Raises `ValueError` if this one is malformed."""
    if "custom_id" not in line or not line.keys() & {"response", "error"}:
        return line
    response = _Response.model_validate(line.get("response") or {})
    body = _Body.model_validate(response.body or {})
    choices = [choice.record() for choice in sorted(body.choices, key=lambda each: each.index)]
    error = _error(line.get("error"), response)
    if not choices and not error:
        raise ValueError("its response has no choices")
    return {
        "id": line["custom_id"],
        **(choices[0] if choices else {"text": None}),
        **({"choices": choices} if len(choices) > 1 else {}),
        "error": error,
        "usage": body.usage,
        "seed": body.seed,
        "fingerprint": line.get("fingerprint") or body.system_fingerprint,
        **({"adapter_hash": line["adapter_hash"]} if "adapter_hash" in line else {}),
        "model": body.model,
        "status_code": response.status_code,
    }


def json_object(text: str) -> Json | None:
    try:
        value = json.loads(text) if text.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _error(error: Any, response: _Response) -> Json | None:
    """Engines put it beside the response or inside it, as text or as an object."""
    if not error and response.status_code < 400:
        return None
    message = read_error({"error": error}) or read_error(error) or read_error(response.body)
    code = error.get("code") if isinstance(error, dict) else None
    return {"code": str(code or response.status_code), "message": message or "no reason is given"}
