"""A chat call that answers in the form of `/v1/messages`, whole or as a stream of events."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from samebits.anthropic_api.body import MessagesBody
from samebits.anthropic_api.shapes import anthropic_error
from samebits.anthropic_api.signatures import signature_with
from samebits.anthropic_api.translation import Translation
from samebits.openai_api.bodies import ConversationBody
from samebits.openai_api.call import Call
from samebits.openai_api.translated import TranslatedChunks, naming
from samebits.outputs import RequestOutput
from samebits.util.validation import Json

MESSAGES_URL = "/v1/messages"
COUNT_TOKENS_URL = "/v1/messages/count_tokens"


def count_tokens(
    tokenize: Callable[..., Json], variant: object, body: Json, *others: object
) -> Json:
    """`tokenize` answers a body of `/tokenize`, which may be longer than the context."""
    translation = Translation(MessagesBody.read(body))
    chat = {k: v for k, v in translation.chat.items() if k in ConversationBody.model_fields}
    with naming(translation.origins):
        return {"input_tokens": tokenize(variant, chat, *others)["count"]}


@dataclass(frozen=True, kw_only=True)
class MessagesCall(Call):
    hides_thinking: bool

    @classmethod
    def prepare(cls, body: Json, prepare_chat: Callable[[Json], Call]) -> Self:
        read = MessagesBody.read(body)
        translation = Translation(read)
        with naming(translation.origins):
            call = prepare_chat(translation.chat)
        call = replace(call, warnings=[*translation.warnings, *call.warnings])
        hides_thinking = read.thinking is not None and read.thinking.display == "omitted"
        return cls(**vars(call), hides_thinking=hides_thinking)

    @property
    def id_prefix(self) -> str:
        return "msg_"

    def response(self, outputs: Sequence[RequestOutput], *, id: str, created: int) -> Json:
        (choice,) = super().lazy_response(outputs, id=id, created=created)["choices"]
        events = MessageEvents(self, id=id, created=created)
        start, *_, end, _ = *events.opening(), *events.of_choice(choice), *events.closing(outputs)
        ending = {key: value for key, value in end.items() if key not in ("type", "delta")}
        return {**start["message"], "content": events.blocks, **end["delta"], **ending}


class MessageEvents(TranslatedChunks):
    _call: MessagesCall

    def __init__(self, call: MessagesCall, *, id: str, created: int) -> None:
        super().__init__(call, id=id, created=created)
        self.blocks: list[Json] = []  # those that are finished
        self._open: str | None = None  # a block's type, which is also the key of its text
        self._texts: list[str] = []  # of the open block
        self._calls: list[Json] = []

    def opening(self) -> Iterator[Json]:
        """How much of the prompt is cached is known only at the end."""
        labels = ("id", "model", "system_fingerprint", "seed", "date")
        message: Json = {name: self._head[name] for name in labels} | {
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(len(self._call.requests[0].prompt.token_ids), 0, 0),
        }
        yield {"type": "message_start", "message": message}

    def of_choice(self, choice: Json) -> Iterator[Json]:
        piece = choice.get("message") or choice["delta"]
        self._calls += piece.get("tool_calls", [])  # they wait, since text may yet follow
        if thinking := piece.get("reasoning"):
            yield from self._write("thinking", thinking)
        if text := piece.get("content"):
            yield from self._write("text", text)
        if choice["finish_reason"]:
            if not self._open and not self._calls:  # programs count on a first block
                yield from self._write("text", "")
            yield from self._end_text()
            for call in self._calls:
                yield from self._tool_use(call["id"], **call["function"])

    def closing(self, results: Sequence[RequestOutput]) -> Iterator[Json]:
        (result,) = results
        (output,), prompt = result.outputs, len(result.prompt_token_ids)
        usage = _usage(prompt, result.num_cached_tokens, len(output.token_ids))
        usage["output_tokens_details"] = {"thinking_tokens": output.reasoning_tokens}
        end = {"delta": self._stop(result), "usage": usage, "digest": output.digest}
        if warnings := [*self._call.warnings, *result.warnings]:
            end["warnings"] = warnings
        yield {"type": "message_delta", **end}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def failure(self, error: Exception) -> Iterator[Json]:
        yield anthropic_error(error)

    def _stop(self, result: RequestOutput) -> Json:
        (output,), body = result.outputs, self._call.body
        reason, sequence, written = "end_turn", None, len(output.token_ids)
        if output.tool_calls:
            reason = "tool_use"
        elif output.finish_reason == "length":
            is_full = len(result.prompt_token_ids) + written >= self._call.variant.max_model_len
            is_cut_short = is_full and written != body.max_tokens
            reason = "model_context_window_exceeded" if is_cut_short else "max_tokens"
        elif output.stop_reason in body.stop:
            reason, sequence = "stop_sequence", output.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        """A hidden thought still has its deltas, empty, so that no client gives up waiting."""
        if kind != self._open:
            yield from self._end_text()
            self._open, self._texts = kind, []
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield self._event("start", content_block={"type": kind, kind: "", **unsigned})
        self._texts.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: self._shown(text)})

    def _end_text(self) -> Iterator[Json]:
        if kind := self._open:
            text = "".join(self._texts)
            block = {"type": kind, kind: self._shown(text)}
            if kind == "thinking":
                signed = {"signature": signature_with("" if block[kind] else text)}
                yield self._event("delta", delta={"type": "signature_delta", **signed})
                block |= signed
            self._open = None
            yield self._keep(block)

    def _shown(self, text: str) -> str:
        return "" if self._open == "thinking" and self._call.hides_thinking else text

    def _tool_use(self, id: str, name: str, arguments: str) -> Iterator[Json]:
        block = {"type": "tool_use", "id": id, "name": name}
        yield self._event("start", content_block={**block, "input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        yield self._keep({**block, "input": json.loads(arguments)})

    def _keep(self, block: Json) -> Json:
        event = self._event("stop")
        self.blocks.append(block)
        return event

    def _event(self, name: str, **details: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self.blocks), **details}


def _usage(prompt: int, cached: int, answer: int) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": answer,
    }
