"""Qwen3.5 and Qwen3.6."""

from samebits.checkpoint.gguf.conventions import Splitting
from samebits.checkpoint.splitting import LEAD, SPACES, by_words, pre_tokenizer
from samebits.families.family import Architecture, CallFormat, Family, Published
from samebits.families.qwen3_5.gguf import Qwen35Layout, Qwen35MoeLayout, Qwen35Projector
from samebits.families.qwen3_5.text import Qwen35, Qwen35Text
from samebits.families.qwen3_vl.tiler import QwenTiler

_TOKENIZER = "Qwen3_5Tokenizer"
_WITH_IMAGES = Architecture(Qwen35, QwenTiler, tokenizer_class=_TOKENIZER)
_TEXT = Architecture(Qwen35Text, tokenizer_class=_TOKENIZER)
_CALLS = CallFormat("", "<tool_call>", "</tool_call>", needs_marks=True, style="tags")
_WORDS = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{LEAD}[\p{{L}}\p{{M}}]+"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)
# Copies that were saved again have Qwen2's pattern.
_MENDED = {"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer(_WORDS)}

FAMILY = Family(
    architectures=dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _WITH_IMAGES)
    | dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _TEXT),
    gguf_layouts={"qwen35": Qwen35Layout, "qwen35moe": Qwen35MoeLayout},
    gguf_projectors=[Qwen35Projector],
    gguf_splittings=[Splitting("qwen35", (by_words(1, r"\p{M}"),), architecture="qwen35")],
    mendings={_TOKENIZER: lambda *_: _MENDED},
    call_formats={"<parameter=": _CALLS},
    sampling=[Published("qwen3_5", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 20})],
)
