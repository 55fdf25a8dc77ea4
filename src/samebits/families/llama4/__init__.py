"""Llama 4 Scout and Maverick."""

from samebits.checkpoint.gguf.conventions import Splitting
from samebits.checkpoint.splitting import ENDINGS, by_case
from samebits.families.family import Architecture, CallFormat, Family, Published
from samebits.families.llama4.gguf import Llama4Layout, Llama4Projector
from samebits.families.llama4.text import Llama4, Llama4Text
from samebits.families.llama4.tower import Llama4Tiler

_WORDS = by_case(3, f"(?:{ENDINGS})?")

FAMILY = Family(
    architectures={
        "llama4": Architecture(Llama4, Llama4Tiler),
        "llama4_text": Architecture(Llama4Text),
    },
    gguf_layouts={"llama4": Llama4Layout},
    gguf_projectors=[Llama4Projector],
    gguf_splittings=[Splitting("llama4 gpt-4o", (_WORDS,), architecture="llama4")],
    end_tokens=("<|end_of_text|>", "<|eot|>", "<|eom|>"),
    call_formats={
        "<|header_start|>": CallFormat("parameters", "<|python_start|>", "<|python_end|>")
    },
    sampling=[Published("llama4", "", {"temperature": 0.6, "top_p": 0.9})],
)
