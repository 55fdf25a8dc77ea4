"""Lines of OpenAI's Batch format, from this engine or another, in the shapes that a job knows."""

import base64
import contextlib
import json
from typing import Any

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from samebits.comparison.responses import Choice, Message, read_error
from samebits.errors import InvalidRequestError
from samebits.openai_api.responses import RESPONSES_URL, ResponsesBody
from samebits.openai_api.responses.translation import Translation
from samebits.util.validation import Json

_COUNTS = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}


class _Choice(Choice):
    def record(self) -> Json:
        message = self.message or Message()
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


class _Part(BaseModel):
    text: str = ""
    refusal: str = ""
    logprobs: list[Json] | None = None


class _Item(BaseModel):
    type: str
    content: list[_Part] | None = None
    summary: list[_Part] = []
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = Field(None, validation_alias=AliasChoices("arguments", "input"))

    def call(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class _Embedding(BaseModel):
    embedding: list[float] | str
    digest: str | None = None
    warnings: list[Any] | None = None

    def record(self) -> Json:
        if isinstance(vector := self.embedding, str):
            vector = np.frombuffer(base64.b64decode(vector), "<f4").tolist()
        return self.model_dump(exclude_none=True) | {"embedding": vector}


class _Body(BaseModel):
    """Of any route. `/v1/responses` has one answer, as the items of `output`."""

    choices: list[_Choice] = []
    output: list[_Item] | None = None
    data: list[_Embedding] = []
    status: str | None = None
    digest: str | None = None
    warnings: list[Any] | None = None
    model: str | None = None
    seed: int | None = None
    system_fingerprint: str | None = None
    usage: Json | None = None

    def answers(self) -> list[_Choice]:
        if self.output is None:
            return sorted(self.choices, key=lambda each: each.index)
        said, thought = (
            [p for item in self.output if item.type == kind for p in item.content or item.summary]
            for kind in ("message", "reasoning")
        )
        message = Message(
            content="".join(part.text or part.refusal for part in said),
            reasoning="".join(part.text for part in thought),
            tool_calls=[item.call() for item in self.output if item.call_id],
        )
        ending = "tool_calls" if message.tool_calls else "stop"
        scored = [token for part in said for token in part.logprobs or ()]
        choice = _Choice(
            message=message,
            finish_reason="length" if self.status == "incomplete" else ending,
            digest=self.digest,
            logprobs={"content": scored} if scored else None,
            warnings=self.warnings,
        )
        return [choice]


class _Response(BaseModel):
    status_code: int = 200
    body: Json | None = None


def as_chat(url: object, body: Any) -> Any:
    """A request to `/v1/responses` as the chat request that means the same. Any other body is
    returned as it is, also a malformed one: its full check comes later, and names the field."""
    if url == RESPONSES_URL and isinstance(body, dict):
        with contextlib.suppress(InvalidRequestError):
            return Translation(ResponsesBody.read(body)).chat
    return body


def as_record(line: Json) -> Json:
    """Any other line is returned as it is. Raises `ValueError` if this one is malformed."""
    if "custom_id" not in line or not line.keys() & {"response", "error"}:
        return line
    response = _Response.model_validate(line.get("response") or {})
    body = _Body.model_validate(response.body or {})
    choices = [each.record() for each in body.data or body.answers()]
    error = _error(line.get("error"), response)
    if not choices and not error:
        raise ValueError("its response has no choices")
    return {
        "id": line["custom_id"],
        **(choices[0] if choices else {"text": None}),
        **({"choices": choices} if len(choices) > 1 else {}),
        "error": error,
        "usage": body.usage and {_COUNTS.get(k, k): v for k, v in body.usage.items()},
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
