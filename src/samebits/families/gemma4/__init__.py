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


def _architecture(defaults: Json, tiler: type[Gemma4Tiler] | None = None) -> Architecture:
    load = partial(Gemma4, tiler=tiler) if tiler else partial(Gemma4Text)
    return Architecture(partial(load, defaults=defaults), tiler, text_defaults=defaults)


FAMILY = Family(
    architectures={
        "gemma4": _architecture(DEFAULTS, Gemma4Tiler),
        "gemma4_text": _architecture(DEFAULTS),
        "gemma4_unified": _architecture(UNIFIED_DEFAULTS, UnifiedTiler),
        "gemma4_unified_text": _architecture(UNIFIED_DEFAULTS),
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
