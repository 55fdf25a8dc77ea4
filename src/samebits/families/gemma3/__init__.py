"""Gemma 3."""

from samebits.families.family import TOOL_CALL_TAGS, Architecture, Family, Published
from samebits.families.gemma3.gguf import Gemma3Layout, Gemma3Projector
from samebits.families.gemma3.text import DEFAULTS, Gemma3Text
from samebits.families.gemma3.tower import Gemma3, Gemma3Tiler

FAMILY = Family(
    architectures={
        "gemma3": Architecture(Gemma3, Gemma3Tiler, text_defaults=DEFAULTS),
        "gemma3_text": Architecture(Gemma3Text, text_defaults=DEFAULTS),
    },
    gguf_layouts={"gemma3": Gemma3Layout},
    gguf_projectors=[Gemma3Projector],
    end_tokens=("<eos>", "<end_of_turn>"),
    call_formats={"<start_of_turn>": TOOL_CALL_TAGS},
    sampling=[Published("gemma3", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 64})],
)
