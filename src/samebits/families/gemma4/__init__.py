"""Gemma 4."""

from functools import partial

from samebits.checkpoint.gguf.conventions import Splitting
from samebits.families.family import Architecture, Family, Published
from samebits.families.gemma4 import chat
from samebits.families.gemma4.gguf import Gemma4Layout
from samebits.families.gemma4.settings import DEFAULTS, UNIFIED_DEFAULTS
from samebits.families.gemma4.text import Gemma4Text

_TEXT = Architecture(partial(Gemma4Text, defaults=DEFAULTS), text_defaults=DEFAULTS)
_UNIFIED = Architecture(
    partial(Gemma4Text, defaults=UNIFIED_DEFAULTS), text_defaults=UNIFIED_DEFAULTS
)

FAMILY = Family(
    architectures={
        "gemma4": _TEXT,
        "gemma4_text": _TEXT,
        "gemma4_unified": _UNIFIED,
        "gemma4_unified_text": _UNIFIED,
    },
    gguf_layouts={"gemma4": Gemma4Layout},
    gguf_splittings=[Splitting("gemma4", ())],
    control_tokens=chat.CONTROL_TOKENS,
    end_tokens=chat.END_TOKENS,
    call_formats={"<|tool_call>call:": chat.CALLS},
    thinking_marks=[chat.THINKING],
    sampling=[Published("gemma4", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 64})],
)
