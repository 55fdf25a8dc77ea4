"""Earlier calls and their results, in a shape that the chat template prints in full."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samebits.chat.messages import RESULT_ROLES, RawMessage, as_data, read_messages
from samebits.chat.templates.renderer import REASONING_KEYS, ChatOptions, ChatRenderer
from samebits.chat.tools.description import results_as_user_turns
from samebits.chat.tools.formats import DESCRIBED, CallFormat, as_json, between_marks
from samebits.errors import InvalidRequestError

_SHORT_ID = 9  # characters, which Mistral's templates insist on


@dataclass(frozen=True)
class TemplateSupport:
    """What a template does with tools, found by trying it."""

    format: CallFormat
    shows_tools: bool
    shows_calls: bool
    shows_parallel_calls: bool
    shows_results: bool
    takes_any_id: bool

    @classmethod
    def of(
        cls, renderer: ChatRenderer, template: str, call_format: CallFormat
    ) -> "TemplateSupport":
        def shows(words: str, *turns: RawMessage) -> bool:
            function = {"name": "probe_tool", "description": "", "parameters": {"properties": {}}}
            tools = [{"type": "function", "function": function}]
            messages = read_messages([{"role": "user", "content": "Hi"}, *turns])
            options = under_own_name(ChatOptions(tools=tools, chat_template=template), call_format)
            try:
                text = renderer.render(messages, options)
            except InvalidRequestError:
                return False
            return all(word in text for word in words.split())

        def calling(*names: str) -> RawMessage:
            calls = [{"id": name, "type": "function", "function": {"name": name}} for name in names]
            return {"role": "assistant", "tool_calls": calls}

        if not shows("probe_tool"):
            return cls(DESCRIBED, False, False, False, False, True)
        result = {"role": "tool", "tool_call_id": "probe_one", "content": "probe_result"}
        return cls(
            call_format,
            True,
            shows("probe_one", calling("probe_one")),
            shows("probe_one probe_two", calling("probe_one", "probe_two")),
            shows("probe_result", calling("probe_one"), result),
            shows("probe_long_id", calling("probe_long_id")),
        )


def under_own_name(options: ChatOptions, call_format: CallFormat) -> ChatOptions:
    if call_format.tools_variable is None:
        return options
    variables = {call_format.tools_variable: options.tools, **(options.chat_template_kwargs or {})}
    return replace(options, chat_template_kwargs=variables)


def has_tool_turns(messages: object) -> bool:
    return isinstance(messages, list | tuple) and any(
        isinstance(m, Mapping) and (m.get("tool_calls") or m.get("role") in RESULT_ROLES)
        for m in map(as_data, messages)
    )


def replayable(messages: Any, support: TemplateSupport) -> list[RawMessage]:
    checked = read_messages(messages)  # first, so that an error names the caller's own index
    turns: list[RawMessage] = [
        {**as_data(raw), **message.other_keys}
        for raw, message in zip(messages, checked, strict=True)
    ]
    if replayed := support.format.replayed:
        turns = [
            each
            for turn, message in zip(turns, checked, strict=True)
            for each in (
                replayed({**turn, "content": "\n".join(map(str, message.parts))})
                if turn.get("tool_calls") and not message.images
                else [turn]
            )
        ]
    if support.shows_calls and not support.takes_any_id:
        turns = list(_with_short_ids(turns))
    if not support.shows_parallel_calls:
        turns = list(_one_call_a_turn(turns))
    if not support.shows_calls:
        turns = [_call_as_text(turn, support.format) for turn in turns]
    if not support.shows_tools:
        turns = results_as_user_turns(turns)
    elif not support.shows_results:
        turns = [{**t, "role": "user"} if t["role"] in RESULT_ROLES else t for t in turns]
    return turns


def _with_short_ids(turns: Sequence[RawMessage]) -> Iterator[RawMessage]:
    """Where a call and its result have no ids, they are paired by their order."""
    calls, results = itertools.count(), itertools.count()

    def short(given: object, number: int) -> str:
        if isinstance(given, str) and len(given) == _SHORT_ID:
            return given
        return hashlib.sha256(ascii(given or number).encode()).hexdigest()[:_SHORT_ID]

    for turn in turns:
        if turn["role"] in RESULT_ROLES:
            yield {**turn, "tool_call_id": short(turn.get("tool_call_id"), next(results))}
        elif own := turn.get("tool_calls"):
            yield {
                **turn,
                "tool_calls": [{**c, "id": short(c.get("id"), next(calls))} for c in own],
            }
        else:
            yield turn


def _one_call_a_turn(turns: Sequence[RawMessage]) -> Iterator[RawMessage]:
    """Each call is followed by its own result, found by id or else by order."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        calls = turn.get("tool_calls") or ()
        if len(calls) < 2:
            yield turn
            continue
        results = list(itertools.takewhile(lambda t: t["role"] in RESULT_ROLES, turns[at:]))
        at += len(results)
        ids = [call.get("id") for call in calls]
        said = dict.fromkeys(["content", "thinking", *REASONING_KEYS])  # only before the first
        for index, call in enumerate(calls):
            yield {**turn, **(said if index else {}), "tool_calls": [call]}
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
    text = as_json(call, f"the arguments of a call to {function['name']}", "messages")
    if call_format.style == "object" and call_format.needs_marks:
        text = between_marks(text, call_format)
    content = turn.get("content") or []
    parts = [content] if isinstance(content, str) else content
    return {**turn, "content": [*parts, text], "tool_calls": None}
