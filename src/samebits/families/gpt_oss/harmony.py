"""Harmony, in which thoughts, calls and answers are messages on channels."""

import json
from collections.abc import Mapping
from typing import Any

from samebits.families.family import CallFormat
from samebits.util.validation import Json

_THOUGHT_KEYS = ("thinking", "reasoning_content", "reasoning")


def _text_as_thought(turn: Json) -> list[Json]:
    """Beside a call the template takes a text or a thought, and prints either as a thought."""
    thought = next((turn[key] for key in _THOUGHT_KEYS if turn.get(key)), "")
    texts = [text for text in (thought, turn["content"]) if isinstance(text, str) and text]
    return [turn | {"content": "", "thinking": "\n\n".join(texts)}]


def _with_texts(function: Json) -> Json:
    """The template fails without a description, and on a choice whose default is no string."""

    def shown(schema: Any) -> Any:
        is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(default := schema.get("default", ""), str):
            return {**schema, "default": json.dumps(default, default=str)}
        return schema

    parameters = dict(function.get("parameters") or {})
    if isinstance(properties := parameters.get("properties"), Mapping):
        parameters["properties"] = {name: shown(each) for name, each in properties.items()}
    return function | {"description": function.get("description") or "", "parameters": parameters}


SIGN = "<|channel|>"
CALLS = CallFormat(
    "", "to=functions.", style="channels", declared=_with_texts, replayed=_text_as_thought
)
END_TOKENS = ("<|return|>", "<|call|>")  # <|end|> ends only a message
CONTROL_TOKENS = ("<|start|>", SIGN, "<|constrain|>", "<|message|>", "<|end|>", *END_TOKENS)
EFFORTS = ("low", "medium", "high")
