"""A chat call that answers in the form of `/v1/responses`, whole or as a stream of events."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from samebits.openai_api.call import Call, usage
from samebits.openai_api.errors import error_body
from samebits.openai_api.request_limits import RequestLimits
from samebits.openai_api.responses.body import ResponsesBody
from samebits.openai_api.responses.items import Items
from samebits.openai_api.responses.tools import Tools
from samebits.openai_api.responses.translation import Translation
from samebits.openai_api.translated import TranslatedChunks, naming
from samebits.outputs import RequestOutput
from samebits.util.validation import Json, field_error

RESPONSES_URL = "/v1/responses"


@dataclass(frozen=True, kw_only=True)
class ResponsesCall(Call):
    echo: Json  # what a response repeats of its request
    tools: Tools

    @classmethod
    def prepare(
        cls, body: Json, prepare_chat: Callable[[Json], Call], limits: RequestLimits
    ) -> Self:
        read = ResponsesBody.read(body)
        translation = Translation(read)
        with naming(translation.origins):
            call = prepare_chat(translation.chat)
        sampling = call.requests[0].sampling
        echo = {
            "instructions": read.instructions,
            "tools": read.tools or [],
            "tool_choice": read.tool_choice or "auto",
            "parallel_tool_calls": read.parallel_tool_calls,
            "text": {"format": {"type": "text"}} | read.text.model_dump(exclude_none=True),
            "reasoning": read.reasoning.model_dump(exclude_none=True),
            "max_output_tokens": read.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "metadata": body.get("metadata") or {},
        }
        if not isinstance(echo["metadata"], dict):
            raise field_error("metadata", "must be an object")
        for name, value in echo.items():
            limits.check_text(name, value)
            try:
                json.dumps(value, allow_nan=False)
            except ValueError:
                raise field_error(name, "holds a number that is too large") from None
        warnings = [*translation.tools.warnings, *call.warnings]
        return cls(**vars(replace(call, warnings=warnings)), echo=echo, tools=translation.tools)

    @property
    def id_prefix(self) -> str:
        return "resp_"

    def response(self, outputs: Sequence[RequestOutput], *, id: str, created: int) -> Json:
        (choice,) = super().lazy_response(outputs, id=id, created=created)["choices"]
        events = Events(self, id=id, created=created)
        *_, last = *events.of_choice(choice), *events.closing(outputs)
        response: Json = last["response"]
        return response

    lazy_response = response


class Events(TranslatedChunks):
    def __init__(self, call: ResponsesCall, *, id: str, created: int) -> None:
        super().__init__(call, id=id, created=created)
        reasoning = call.echo["reasoning"]
        wants_summary = "summary" in reasoning or "generate_summary" in reasoning
        self._items = Items(id, call.tools, as_summary=wants_summary)
        self._numbers = itertools.count()
        self._response = {
            "id": id,
            "object": "response",
            "created_at": created,
            "model": call.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "truncation": "disabled",
            "system_fingerprint": call.fingerprint,
            "seed": call.requests[0].sampling.seed,
            "date": call.requests[0].date,
            **call.echo,
        }

    def opening(self) -> Iterator[Json]:
        names = ("response.created", "response.in_progress")
        return self._numbered({"type": name, "response": self._response} for name in names)

    def heartbeat(self) -> Iterator[Json]:
        return self._numbered([{"type": "response.in_progress", "response": self._response}])

    def closing(self, results: Sequence[RequestOutput]) -> Iterator[Json]:
        (result,) = results
        (output,), counts = result.outputs, usage(results)
        status = _status(output.finish_reason)
        # Of all that a response says about itself, this is what LangChain passes on.
        labels = {"digest": output.digest, "seed": result.seed, "date": result.date}
        labels["fingerprint"] = self._call.fingerprint
        response = self._response | {
            "status": status,
            "output": self._items.done,
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": counts["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
                "total_tokens": counts["total_tokens"],
            },
            "digest": output.digest,
            "metadata": self._response["metadata"]
            | {f"samebits_{name}": str(value) for name, value in labels.items()},
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if warnings := [*self._call.warnings, *result.warnings]:
            response["warnings"] = warnings
        return self._numbered([{"type": f"response.{status}", "response": response}])

    def failure(self, error: Exception) -> Iterator[Json]:
        """The openai package raises only if the details also stand under `error`."""
        body = error_body(error)
        return self._numbered([body["error"] | body | {"type": "error"}])

    def of_choice(self, choice: Json) -> Iterator[Json]:
        piece = choice.get("message") or choice["delta"]
        yield from self._numbered(self._items.add(piece, choice["logprobs"]))
        if reason := choice["finish_reason"]:
            # The Agents SDK keeps a response's items, and little else.
            marks = {"digest": choice["digest"]} | {n: self._response[n] for n in ("seed", "date")}
            yield from self._numbered(self._items.finish(_status(reason), marks))

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        return (event | {"sequence_number": next(self._numbers)} for event in events)


def _status(finish_reason: str) -> str:
    return "incomplete" if finish_reason == "length" else "completed"
