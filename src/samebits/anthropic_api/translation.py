"""A request to `/v1/messages` as the chat request that means the same."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from samebits.anthropic_api.body import MessagesBody, flag, known_keys
from samebits.anthropic_api.signatures import thought_in
from samebits.anthropic_api.tools import Tools
from samebits.util.validation import Json, brief, check_text, field_error

# Claude Code's. It differs from request to request, and would leave no prefix to be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header\b.*\n*")
_BLOCKS_OF = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "tool": ("text", "image", "tool_reference"),
}
_NEEDS = {
    "text": "text",
    "image": 'a source of type "base64" (media_type, data) or "url" (url)',
    "thinking": "thinking, a string",
    "tool_use": "an id, a name and an object as input",
    "tool_result": "a tool_use_id",
}
_RENAMED = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}

Placed = tuple[Json, str]  # a block or part, and where the client wrote it


class Translation:
    """`chat` is the body. `origins` has where each piece came from, so that errors can say."""

    def __init__(self, body: MessagesBody) -> None:
        self.origins = dict(_RENAMED)
        self.warnings: list[str] = []
        self._tools = Tools(body.tools or ())
        self._messages: list[Json] = []
        self._add_system(body.system)
        if not isinstance(body.messages, list) or not body.messages:
            example = '[{"role": "user", "content": "Hello"}]'
            problem = f"must be a list such as {example}, not {brief(body.messages)}"
            raise field_error("messages", problem)
        roles = [_role(each, f"messages[{index}]") for index, each in enumerate(body.messages)]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        for index, message in enumerate(body.messages):
            self._add_message(message, f"messages[{index}]", is_past=index < last_user)
        tools, origins = self._tools.for_chat(body.tool_choice)
        self.origins |= origins
        self.chat: Json = {
            **body.shared(),
            **tools,
            **_thinking(body),
            "continue_final_message": roles[-1] == "assistant" and self._settle_prefill(),
            "messages": self._messages,
            "stop": body.stop_sequences,
            "response_format": self._response_format(body),
        }

    def _add_system(self, system: object) -> None:
        parts = self._parts(_blocks(system, "system", "system"))
        texts = [(_BILLING_LINE.sub("", part["text"]), where) for part, where in parts]
        if kept := [(_text(text), where) for text, where in texts if text]:
            self._add("system", kept, role="system")

    def _add_message(self, message: Json, where: str, *, is_past: bool) -> None:
        """A system message keeps its place, so that the prompt before it stays as it was."""
        role = message["role"]
        own = ("clear_at",) if role == "system" else ()
        keys = known_keys(message, where, "role", "content", *own)
        blocks = list(_blocks(keys.get("content"), f"{where}.content", role))
        if role == "assistant":
            self._add_answer(blocks, where)
            return
        results = [each for each in blocks if each[0]["type"] == "tool_result"]
        for result in results:
            self._add_result(*result)
        parts = self._parts(each for each in blocks if each[0]["type"] != "tool_result")
        if (clear_at := keys.get("clear_at", "never")) not in ("never", "next_user_message"):
            problem = f'must be "never" or "next_user_message", not {brief(clear_at)}'
            raise field_error(f"{where}.clear_at", problem)
        if (parts or not results) and (clear_at == "never" or not is_past):
            self._add(where, parts, role=role)

    def _add_answer(self, blocks: list[Placed], where: str) -> None:
        texts: list[Placed] = []
        thoughts: list[str | None] = []  # None for one that cannot be read
        calls: list[Json] = []
        for block, place in blocks:
            match block:
                case {"type": "thinking", "thinking": str(shown), **rest}:
                    signature = known_keys(rest, place, "signature").get("signature")
                    thoughts.append(shown or thought_in(signature, f"{place}.signature"))
                case {"type": "redacted_thinking"}:
                    thoughts.append(None)
                case {
                    "type": "tool_use",
                    "id": str(id_),
                    "name": str(name),
                    "input": dict(arguments),
                    **rest,
                }:
                    known_keys(rest, place)
                    function = {"name": name, "arguments": arguments}
                    calls.append({"id": id_, "type": "function", "function": function})
                case _:
                    texts.append((block, place))
        if None in thoughts and not self.warnings:
            self.warnings.append("thinking that another server encrypted was left out")
        others = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
        others = {key: value for key, value in others.items() if value}
        self._add(where, self._parts(texts), role="assistant", **others)

    def _add_result(self, block: Json, where: str) -> None:
        keys = known_keys(block, where, "type", "tool_use_id", "content", "is_error")
        if not isinstance(keys.get("tool_use_id"), str):
            raise _incomplete(block, where)
        parts = self._parts(_blocks(keys.get("content", ""), f"{where}.content", "tool"))
        if flag(keys, "is_error", where):  # a chat has no such key, so the model must read it
            first = parts.pop(0)[0]["text"] if parts and "text" in parts[0][0] else ""
            parts.insert(0, (_text(f"Error: {first}"), where))
        self._add(where, parts, role="tool", tool_call_id=keys["tool_use_id"])

    def _parts(self, blocks: Iterable[Placed]) -> list[Placed]:
        return [(self._part(block, where), where) for block, where in blocks]

    def _part(self, block: Json, where: str) -> Json:
        match block:
            case {"type": "text", "text": text, **rest}:
                part = _text(check_text(f"{where}.text", text))
            case {"type": "image", "source": source, **rest} if url := _url(source):
                part = {"type": "image_url", "image_url": {"url": url}}
            case {"type": "tool_reference", "tool_name": _, **rest}:
                part = _text(self._tools.load(block, where))
            case {"type": "tool_addition", "tool": tool, **rest}:
                part = _text(self._tools.load(tool, f"{where}.tool"))
            case {"type": "tool_removal", "tool": tool, **rest}:
                part = _text(self._tools.remove(tool, f"{where}.tool"))
            case _:
                raise _incomplete(block, where)
        known_keys(rest, where)
        return part

    def _add(self, where: str, parts: list[Placed], **keys: object) -> None:
        place = f"messages[{len(self._messages)}]"
        self.origins[place] = where
        for index, (part, origin) in enumerate(parts):
            if part["type"] != "text":  # which has been checked
                self.origins[f"{place}.content[{index}]"] = origin
        self._messages.append({"content": [part for part, _ in parts] or [_text("")], **keys})

    def _settle_prefill(self) -> bool:
        """Whether the last message, the assistant's, has anything to continue. If not, it goes."""
        last = self._messages[-1]
        if "tool_calls" in last:
            where = self.origins[f"messages[{len(self._messages) - 1}]"]
            raise field_error(where, "has a tool_use, so its tool_result must follow")
        is_empty = last.keys() == {"role", "content"} and last["content"] == [_text("")]
        if is_empty and len(self._messages) > 1:
            self._messages.pop()
            return False
        return True

    def _response_format(self, body: MessagesBody) -> Json | None:
        if body.output_config.format and body.output_format:
            raise field_error("output_format", "cannot be set beside output_config.format")
        if not (form := body.output_config.format or body.output_format):
            return None
        origin = "output_format" if body.output_format else "output_config.format"
        self.origins |= {"structured_outputs": origin, "json": f"{origin}.schema"}
        return {"type": "json_schema", "json_schema": {"schema": form.definition}}


def _thinking(body: MessagesBody) -> Json:
    """An effort would switch thinking on, so `disabled` outranks it."""
    effort, thinking = body.output_config.effort, body.thinking
    if thinking is None:
        return {"reasoning_effort": effort}
    if thinking.type == "disabled":
        return {"enable_thinking": False}
    budget = thinking.budget_tokens
    return {"enable_thinking": True, "reasoning_effort": effort, "thinking_token_budget": budget}


def _role(message: object, where: str) -> str:
    match message:
        case {"role": "user" | "assistant" | "system" as role}:
            return str(role)
        case dict():
            problem = f"must be user, assistant or system, not {brief(message.get('role'))}"
            raise field_error(f"{where}.role", problem)
    raise field_error(where, f"must be an object with a role and content, not {brief(message)}")


def _blocks(content: Any, where: str, role: str) -> Iterator[Placed]:
    if isinstance(content, str):
        content = [_text(check_text(where, content))]
    if not isinstance(content, list):
        raise field_error(where, f"must be a string or a list of blocks, not {brief(content)}")
    for index, block in enumerate(content):
        kind = block.get("type") if isinstance(block, dict) else None
        if kind not in _BLOCKS_OF[role]:
            given = brief(block) if kind is None else f"one of type {brief(kind)}"
            problem = f"must be a block of type {', '.join(_BLOCKS_OF[role])}, not {given}"
            raise field_error(f"{where}[{index}]", problem)
        yield block, f"{where}[{index}]"


def _url(source: object) -> str | None:
    match source:
        case {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            return f"data:{media_type};base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    return None


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _incomplete(block: Json, where: str) -> Exception:
    kind = block["type"]
    return field_error(where, f"has the type {kind}, so it needs {_NEEDS.get(kind, 'a tool')}")
