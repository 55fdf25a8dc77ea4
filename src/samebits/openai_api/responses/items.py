"""A chat choice as a response's output items, and the events that build them up."""

from collections.abc import Iterator
from dataclasses import dataclass

from samebits.openai_api.responses.tools import Tools
from samebits.util.validation import Json


@dataclass(frozen=True)
class _Kind:
    """An item that holds one text, and what the API calls its pieces."""

    item: str
    holder: str  # the item's list of parts
    part: str
    part_event: str
    text_event: str


_ANSWER = _Kind("message", "content", "output_text", "content_part", "output_text")
_THINKING = _Kind("reasoning", "content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _Kind(
    "reasoning", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text"
)
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}


class Items:
    """Some clients show thinking only as a summary, so one that asks for that gets it there."""

    def __init__(self, response_id: str, tools: Tools, *, as_summary: bool) -> None:
        self.done: list[Json] = []
        self._tools = tools
        self._tag = response_id.partition("_")[2]
        self._thinking = _SUMMARY if as_summary else _THINKING
        self._open: _Kind | None = None
        self._texts: list[str] = []  # of the open item
        self._logprobs: list[Json] = []  # of all tokens, as in a chat
        self._logprobs_sent = 0
        self._calls: list[Json] = []

    def add(self, piece: Json, logprobs: Json | None) -> Iterator[Json]:
        """`piece` is a chat's message or delta."""
        self._logprobs += logprobs["content"] if logprobs else []
        self._calls += piece.get("tool_calls", [])  # they wait, since text may yet follow
        if thinking := piece.get("reasoning"):
            yield from self._write(self._thinking, thinking)
        if text := piece.get("content"):
            yield from self._write(_ANSWER, text)

    def finish(self, status: str, marks: Json) -> Iterator[Json]:
        """`marks` go on the last item."""
        ends_in_thought = self._open is self._thinking and status == "incomplete"
        if not self._calls and not ends_in_thought:
            yield from self._begin(_ANSWER)  # which may be empty
        ending = {"status": status} | marks
        yield from self._end({} if self._calls else ending)
        for count, call in enumerate(self._calls, 1):
            yield from self._call(call, ending if count == len(self._calls) else {})

    def _write(self, kind: _Kind, text: str) -> Iterator[Json]:
        yield from self._begin(kind)
        self._texts.append(text)
        delta: Json = {"delta": text}
        if kind is _ANSWER:
            delta["logprobs"] = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent = len(self._logprobs)
        yield self._about_part(kind, f"{kind.text_event}.delta", delta)

    def _begin(self, kind: _Kind) -> Iterator[Json]:
        if kind is not self._open:
            yield from self._end({})
            self._open, self._texts = kind, []
            yield self._event("output_item.added", item=self._text_item(kind, []))
            empty = {"part": self._part(kind, "", [])}
            yield self._about_part(kind, f"{kind.part_event}.added", empty)

    def _end(self, ending: Json) -> Iterator[Json]:
        if kind := self._open:
            self._open, text = None, "".join(self._texts)
            part = self._part(kind, text, self._logprobs)
            whole: Json = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._about_part(kind, f"{kind.text_event}.done", whole)
            yield self._about_part(kind, f"{kind.part_event}.done", {"part": part})
            yield self._keep(self._text_item(kind, [part]) | ending)

    def _call(self, call: Json, ending: Json) -> Iterator[Json]:
        own = self._tools.item_of(call["function"])
        kind, key = own["type"], _CALL_TEXTS[own["type"]]
        item = self._item(kind) | {"call_id": call["id"]} | own
        yield self._event("output_item.added", item=item | {key: ""})
        yield self._event(f"{kind}_{key}.delta", item_id=item["id"], delta=own[key])
        whole = {"item_id": item["id"], "name": own["name"], key: own[key]}
        yield self._event(f"{kind}_{key}.done", **whole)
        yield self._keep(item | ending | {"status": "completed"})

    def _keep(self, item: Json) -> Json:
        if item["status"] == "in_progress":
            item["status"] = "completed"
        event = self._event("output_item.done", item=item)
        self.done.append(item)
        return event

    def _item(self, kind: str) -> Json:
        identifier = f"{_ID_PREFIXES[kind]}_{self._tag}_{len(self.done)}"
        return {"id": identifier, "type": kind, "status": "in_progress"}

    def _text_item(self, kind: _Kind, parts: list[Json]) -> Json:
        own: Json = {"role": "assistant"} if kind is _ANSWER else {"summary": []}
        return self._item(kind.item) | own | {kind.holder: parts}

    def _part(self, kind: _Kind, text: str, logprobs: list[Json]) -> Json:
        part = {"type": kind.part, "text": text}
        return part | {"annotations": [], "logprobs": logprobs} if kind is _ANSWER else part

    def _about_part(self, kind: _Kind, name: str, details: Json) -> Json:
        place = {"item_id": self._item(kind.item)["id"], f"{kind.holder}_index": 0}
        return self._event(name, **place, **details)

    def _event(self, name: str, /, **details: object) -> Json:
        return {"type": f"response.{name}", "output_index": len(self.done), **details}
