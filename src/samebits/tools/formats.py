"""How each family writes a call. All of them wrap `{"name": ..., KEY: {...}}`."""

from dataclasses import dataclass

ARGUMENT_KEYS = ("parameters", "arguments")


@dataclass(frozen=True)
class CallFormat:
    key: str
    opener: str | None = None
    closer: str | None = None
    needs_marks: bool = False  # otherwise the model also writes calls bare


QWEN = CallFormat("arguments", "<tool_call>", "</tool_call>", needs_marks=True)
LLAMA_3 = CallFormat("parameters", "<|python_tag|>")
LLAMA_4 = CallFormat("parameters", "<|python_start|>", "<|python_end|>")
BARE = CallFormat("arguments")

MARKS = tuple(mark for f in (QWEN, LLAMA_3, LLAMA_4) for mark in (f.opener, f.closer) if mark)

_SIGNS = {"<tool_call>": QWEN, "<|header_start|>": LLAMA_4, "<|start_header_id|>": LLAMA_3}


def format_of(template: str) -> CallFormat:
    return next((known for sign, known in _SIGNS.items() if sign in template), BARE)
