"""Gemma 4."""

from functools import partial

from samebits.checkpoint.gguf.conventions import Splitting
from samebits.families.family import Architecture, Family, Published
from samebits.families.gemma4 import chat
from samebits.families.gemma4.gguf import Gemma4Layout
from samebits.families.gemma4.mmproj import TowerProjector, UnifiedProjector
from samebits.families.gemma4.settings import DEFAULTS, UNIFIED_DEFAULTS
from samebits.families.gemma4.text import Gemma4Text
from samebits.families.gemma4.tiler import Gemma4Tiler, UnifiedTiler
from samebits.families.gemma4.whole import Gemma4
from samebits.util.validation import Json


def _text(defaults: Json) -> Architecture:
    return Architecture(partial(Gemma4Text, defaults=defaults), text_defaults=defaults)


def _with_images(defaults: Json, tiler: type[Gemma4Tiler]) -> Architecture:
    load = partial(Gemma4, defaults=defaults, tiler=tiler)
    return Architecture(load, tiler, text_defaults=defaults)


FAMILY = Family(
    architectures={
        "gemma4": _with_images(DEFAULTS, Gemma4Tiler),
        "gemma4_text": _text(DEFAULTS),
        "gemma4_unified": _with_images(UNIFIED_DEFAULTS, UnifiedTiler),
        "gemma4_unified_text": _text(UNIFIED_DEFAULTS),
    },
    gguf_layouts={"gemma4": Gemma4Layout},
    gguf_projectors=[TowerProjector, UnifiedProjector],
    gguf_splittings=[Splitting("gemma4", (), needs_bos=True)],  # the first files say it has none
    control_tokens=chat.CONTROL_TOKENS,
    end_tokens=chat.END_TOKENS,
    call_formats={"<|tool_call>call:": chat.CALLS},
    thinking_marks=[chat.THINKING],
    sampling=[Published("gemma4", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 64})],
)
