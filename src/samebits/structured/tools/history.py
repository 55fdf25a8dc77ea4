"""Earlier calls and their results, in a shape that the chat template prints in full."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samebits.errors import InvalidRequestError
from samebits.prompts.chat import ChatOptions, ChatRenderer
from samebits.prompts.messages import as_data, read_messages
from samebits.structured.tools.formats import CallFormat, format_of

RawMessage = Mapping[str, Any]

_RESULT_ROLES = ("tool", "ipython")


@dataclass(frozen=True)
class TemplateSupport:
    """What a template does with tools, found by trying it."""

    format: CallFormat
    shows_tools: bool
    shows_calls: bool
    shows_parallel_calls: bool
    shows_results: bool

    @classmethod
    def of(cls, renderer: ChatRenderer, template: str) -> "TemplateSupport":
        def shows(words: str, *turns: RawMessage) -> bool:
            function = {"name": "probe_tool", "description": "", "parameters": {"properties": {}}}
            tools = [{"type": "function", "function": function}]
            messages = read_messages([{"role": "user", "content": "Hi"}, *turns])
            try:
                text = renderer.render(messages, ChatOptions(tools=tools, chat_template=template))
            except InvalidRequestError:
                return False
            return all(word in text for word in words.split())

        def calling(*names: str) -> RawMessage:
            calls = [{"id": name, "type": "function", "function": {"name": name}} for name in names]
            return {"role": "assistant", "tool_calls": calls}

        result = {"role": "tool", "tool_call_id": "probe_one", "content": "probe_result"}
        return cls(
            format_of(template),
            shows("probe_tool"),
            shows("probe_one", calling("probe_one")),
            shows("probe_one probe_two", calling("probe_one", "probe_two")),
            shows("probe_result", calling("probe_one"), result),
        )


def has_tool_turns(messages: object) -> bool:
    return isinstance(messages, list | tuple) and any(
        isinstance(m, Mapping) and (m.get("tool_calls") or m.get("role") in _RESULT_ROLES)
        for m in map(as_data, messages)
    )


def replayable(messages: Any, support: TemplateSupport) -> list[RawMessage]:
    checked = read_messages(messages)  # first, so that an error names the caller's own index
    turns: list[RawMessage] = [
        {**as_data(raw), **message.other_keys}
        for raw, message in zip(messages, checked, strict=True)
    ]
    if not support.shows_parallel_calls:
        turns = list(_one_call_a_turn(turns))
    if not support.shows_calls:
        turns = [_call_as_text(turn, support.format) for turn in turns]
    if not support.shows_results:
        turns = [{**t, "role": "user"} if t["role"] in _RESULT_ROLES else t for t in turns]
    return turns


def _one_call_a_turn(turns: Sequence[RawMessage]) -> Iterator[RawMessage]:
    """Each call is followed by its own result, found by id or else by order."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        calls = turn.get("tool_calls") or ()
        if len(calls) < 2:
            yield turn
            continue
        results = list(itertools.takewhile(lambda t: t["role"] in _RESULT_ROLES, turns[at:]))
        at += len(results)
        ids = [call.get("id") for call in calls]
        for index, call in enumerate(calls):
            yield {**turn, "content": None if index else turn.get("content"), "tool_calls": [call]}
            own = [r for r in results if r.get("tool_call_id") == ids[index]]
            for result in (own or [r for r in results if r.get("tool_call_id") not in ids])[:1]:
                results.remove(result)
                yield result
        yield from results


def _call_as_text(turn: RawMessage, call_format: CallFormat) -> RawMessage:
    if not turn.get("tool_calls"):
        return turn
    (function,) = (call["function"] for call in turn["tool_calls"])
    call = {"name": function["name"], call_format.key: function["arguments"]}
    try:
        text = json.dumps(call, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        message = f"the arguments of a call to {function['name']} are not JSON: {error}"
        raise InvalidRequestError(message, param="messages") from None
    content = turn.get("content") or []
    parts = [content] if isinstance(content, str) else content
    return {**turn, "content": [*parts, text], "tool_calls": None}
