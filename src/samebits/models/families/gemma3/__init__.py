"""Gemma 3."""

from samebits.models.families.gemma3.text import DEFAULTS, Gemma3Text
from samebits.models.family import Architecture, CallFormat, Family

_CALLS = CallFormat(
    "arguments", "<tool_call>", "</tool_call>", needs_marks=True, describes_tools=True
)

FAMILY = Family(
    architectures={"gemma3_text": Architecture(Gemma3Text, text_defaults=DEFAULTS)},
    end_tokens=("<eos>", "<end_of_turn>"),
    call_formats={"<start_of_turn>": _CALLS},
)
