"""Conversations as people write them, checked and put into one form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits.util.validation import brief, check_text, field_error

RawMessage = Mapping[str, Any]

RESULT_ROLES = ("tool", "ipython")
_ROLES = ("system", "user", "assistant", *RESULT_ROLES)
_UNREAD_ANSWERS = {"audio", "function_call"}  # a turn with only these would be lost
_IMAGE_FORM = '{"type": "image_url", "image_url": {"url": "photo.jpg"}}'


@dataclass(frozen=True)
class ImagePart:
    source: object  # a path, URL, data URL, bytes or PIL image


class Thought(str):
    """A thinking part of a system message. It is plain text to a template that takes none."""


Part = str | ImagePart


@dataclass(frozen=True)
class Message:
    role: str
    parts: Sequence[Part]
    other_keys: Mapping[str, Any] = field(default_factory=dict)  # handed on to the template

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        example = '[{"role": "user", "content": "Hello"}]'
        raise field_error("messages", f"must be a list such as {example}, not {brief(messages)}")
    return [_read_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def as_data(value: Any) -> Any:
    """An object of the openai package as its client would send it. Anything else as it is."""
    if isinstance(value, type) or not hasattr(value, "model_dump"):
        return value
    return value.model_dump(mode="json", exclude_unset=True, warnings=False)


def _read_message(message: object, where: str) -> Message:
    message = as_data(message)
    if not isinstance(message, Mapping):
        raise field_error(where, f"must be a dict with a role and content, not {brief(message)}")
    other_keys = {key: value for key, value in message.items() if value is not None}
    role, content = other_keys.pop("role", None), other_keys.pop("content", None)
    role = "system" if role == "developer" else role
    if role not in _ROLES:
        raise field_error(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {brief(role)}")
    for key in ("image", "images"):
        if other_keys.get(key):
            raise field_error(
                f"{where}.{key}", f"is not read: put images in content, as {_IMAGE_FORM}"
            )
    if calls := other_keys.pop("tool_calls", None):
        other_keys["tool_calls"] = _read_tool_calls(calls, f"{where}.tool_calls")
        content = content or ""
    if content is None and role == "assistant" and not other_keys.keys() & _UNREAD_ANSWERS:
        content = other_keys.pop("refusal", "")
    where += ".content"
    if isinstance(content, str):
        return Message(role, [check_text(where, content)], other_keys)
    if not isinstance(content, list | tuple):
        raise field_error(where, f"must be a string or a list of parts, not {brief(content)}")
    parts = [_read_part(part, f"{where}[{index}]") for index, part in enumerate(content)]
    if role == "assistant" and (thoughts := [p for p in parts if isinstance(p, Thought)]):
        other_keys["reasoning_content"] = "".join(thoughts)
        parts = [part for part in parts if not isinstance(part, Thought)]
    return Message(role, parts, other_keys)


def _read_part(part: object, where: str) -> Part:
    match part:
        case str(text) | {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return check_text(f"{where}.text", text)
        case {"type": "thinking", "thinking": thought}:  # Mistral's, a text or a list of text parts
            pieces = thought if isinstance(thought, list) else [thought]
            texts = (each.get("text") if isinstance(each, Mapping) else each for each in pieces)
            return Thought("".join(check_text(f"{where}.thinking", text) for text in texts))
        case (
            {"type": "image_url", "image_url": {"url": source} | source}
            | {"type": "image_pil", "image_pil": source}
            | {"type": "image", "image": source}
            | {"type": "image", "url": source}
            | {"type": "image", "path": source}
        ):
            return ImagePart(source)
        case {"type": "video" | "video_url"}:
            raise field_error(
                where, "is a video, which is not supported. Send its frames as images"
            )
        case {"type": "audio" | "audio_url" | "input_audio"}:
            raise field_error(where, "is audio, which is not supported. Send a transcript")
        case {"type": "image" | "image_url" | "image_pil"}:
            raise field_error(
                where, f"holds no image. An image goes inside its part: {_IMAGE_FORM}"
            )
    raise field_error(where, f"must be a text part or an image part, not {brief(part)}")


def _read_tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    """Templates encode arguments themselves, so those that arrive as JSON text are decoded."""
    if not isinstance(calls, list | tuple):
        raise field_error(where, f"must be a list, not {brief(calls)}")
    read = []
    for index, call in enumerate(map(as_data, calls)):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise field_error(f"{where}[{index}]", "must hold a function with a name and arguments")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise field_error(
                f"{where}[{index}].function.arguments", f"is not JSON: {error}"
            ) from None
        read.append({**call, "function": {**function, "arguments": arguments}})
    return read
