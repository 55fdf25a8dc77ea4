"""Qwen3.5 and Qwen3.6."""

from samebits.models.families.qwen3_5.text import Qwen35Text
from samebits.models.family import Architecture, CallFormat, Family

_CALLS = CallFormat("", "<tool_call>", "</tool_call>", needs_marks=True, style="tags")

FAMILY = Family(
    architectures={
        "qwen3_5_text": Architecture(Qwen35Text),
        "qwen3_5_moe_text": Architecture(Qwen35Text),
    },
    call_formats={"<parameter=": _CALLS},
)
