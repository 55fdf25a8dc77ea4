"""A request to `/v1/responses` as the chat request that means the same."""

from typing import Any

from samebits.openai_api.responses.body import ResponsesBody, needs_storage
from samebits.openai_api.responses.tools import Tools, called_function, chat_tool_choice
from samebits.util.validation import Json, brief, check_text, field_error

_RENAMED = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
}


class Translation:
    """`chat` is the body. `origins` has where each piece came from, so that errors can say."""

    def __init__(self, body: ResponsesBody) -> None:
        self.tools = Tools(body.tools or ())
        self.origins = _RENAMED | self.tools.origins
        self._messages: list[Json] = []
        if body.instructions:
            self._add("instructions", role="system", content=body.instructions)
        if isinstance(body.input, str):
            self._add("input", role="user", content=body.input)
        elif isinstance(body.input, list):
            for index, item in enumerate(body.input):
                self._add_item(item, f"input[{index}]")
        else:
            raise field_error("input", f"must be a string or a list, not {brief(body.input)}")
        self.chat: Json = body.shared() | {
            "messages": self._messages,
            "tools": self.tools.functions,
            "tool_choice": chat_tool_choice(body.tool_choice),
            "response_format": _response_format(body.text.format),
            "verbosity": body.text.verbosity,
            "reasoning_effort": body.reasoning.effort,
            "max_tokens": body.max_output_tokens,
            "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        }

    def _add_item(self, item: Any, where: str) -> None:
        match item:
            case {"role": role, "content": content} if item.get("type") in (None, "message"):
                content = _content(content, f"{where}.content")
                if role == "assistant" and "content" not in self._open_answer():
                    self._answer(where)["content"] = content
                    self._note(".content", f"{where}.content")
                else:
                    self._add(where, role=role, content=content)
            case {"type": "function_call", "call_id": call_id, "name": _, "arguments": _} | {
                "type": "custom_tool_call",
                "call_id": call_id,
                "name": _,
                "input": _,
            }:
                function = called_function(item, where)
                calls = self._answer(where).setdefault("tool_calls", [])
                self._note(f".tool_calls[{len(calls)}].function", where)
                calls.append({"id": call_id, "type": "function", "function": function})
            case {
                "type": "function_call_output" | "custom_tool_call_output",
                "call_id": call_id,
                "output": output,
            }:
                content = _content(output, f"{where}.output")
                self._add(where, role="tool", tool_call_id=call_id, content=content)
                self._note(".content", f"{where}.output")
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary") or []
                if thinking := _thinking(parts, where):
                    self._add(where, role="assistant", reasoning_content=thinking)
            case {"type": "item_reference"}:
                raise needs_storage(where)
            case {"id": _, **rest} if not any(rest.values()):  # a reference needs no type
                raise needs_storage(where)
            case _:
                raise field_error(
                    where,
                    "must be a message (role, content), a function_call (call_id, name, arguments),"
                    " a custom_tool_call (call_id, name, input), the output of either (call_id, "
                    f"output) or reasoning, not {_kind(item)}",
                )

    def _add(self, where: str, **message: object) -> None:
        self._messages.append(message)
        self._note("", where)
        if where in ("input", "instructions"):
            self._note(".content", where)

    def _open_answer(self) -> Json:
        last = self._messages[-1] if self._messages else {}
        return last if last.get("role") == "assistant" else {}

    def _answer(self, where: str) -> Json:
        """The thinking, text and calls of one answer are several items, but one chat message."""
        if not self._open_answer():
            self._add(where, role="assistant")
        return self._messages[-1]

    def _note(self, place: str, origin: str) -> None:
        self.origins[f"messages[{len(self._messages) - 1}]{place}"] = origin


def _content(content: object, where: str) -> object:
    if not isinstance(content, list):
        return content
    return [_part(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _part(part: object, where: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text", "text": text} | {
            "type": "refusal",
            "refusal": text,
        }:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"file_id": str()}:
            raise needs_storage(f"{where}.file_id")
    forms = "an input_text or output_text (text), or an input_image (image_url, a string)"
    raise field_error(where, f"must be {forms}, not {_kind(part)}")


def _thinking(parts: object, where: str) -> str:
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise field_error(where, f"must hold a list of parts with text, not {brief(parts)}")
    return "\n\n".join(check_text(where, part.get("text")) for part in parts)


def _response_format(text_format: Json | None) -> Json | None:
    match text_format:
        case {"type": "json_schema", **schema}:
            return {"type": "json_schema", "json_schema": schema}
    return text_format


def _kind(value: object) -> str:
    if isinstance(value, dict) and "type" in value:
        return f"one of type {brief(value['type'])} with the keys {brief(list(value))}"
    return brief(value)
