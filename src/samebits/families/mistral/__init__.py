"""Mistral, Ministral, and Mistral 3 with its images."""

from collections.abc import Collection

from samebits.checkpoint.gguf.conventions import Splitting
from samebits.checkpoint.gguf.layout import Layout
from samebits.checkpoint.splitting import LEAD, SPACES, by_case, pre_tokenizer
from samebits.families.family import Architecture, CallFormat, Family, Published, ThinkingMarks
from samebits.families.mistral.mmproj import PixtralProjector
from samebits.families.mistral.templates import NAMED_TEMPLATES
from samebits.families.mistral.text import TEXT_TYPES, Mistral
from samebits.families.mistral.tiler import PixtralTiler
from samebits.families.mistral.tower import Mistral3
from samebits.util.validation import Json

_LISTED_CALLS = CallFormat("arguments", "[TOOL_CALLS]", needs_marks=True, style="list", id_length=9)
_NAMED_CALLS = CallFormat("", "[TOOL_CALLS]", needs_marks=True, style="name_first", id_length=9)
_TOKENIZER = "MistralCommonBackend"


def _tekken(is_byte_level: bool, special: Collection[str]) -> Json:
    """Some were published with Llama's pattern."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    word = rf"{LEAD}{upper}*{lower}+|{LEAD}{upper}+{lower}*"
    pattern = rf"{word}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
    return (
        {"pre_tokenizer": pre_tokenizer(pattern)} if is_byte_level and "[INST]" in special else {}
    )


class Mistral3Layout(Layout):
    """Earlier GGUF files have Llama's layout."""

    model_type = "ministral3"

    def settings(self) -> Json:
        self.expect_plain_layers()
        growth = {"llama_4_scaling_beta": self.own.number("attention.temperature_scale", 0.0)}
        return {"rope_parameters": self.config["rope_parameters"] | growth}


FAMILY = Family(
    architectures={
        **dict.fromkeys(TEXT_TYPES, Architecture(Mistral, tokenizer_class=_TOKENIZER)),
        "mistral3": Architecture(Mistral3, PixtralTiler, tokenizer_class=_TOKENIZER),
    },
    gguf_layouts={"mistral3": Mistral3Layout},
    gguf_projectors=[PixtralProjector],
    gguf_splittings=[Splitting("tekken", (by_case(1, ""),), True, "mistral3", "[INST]")],
    gguf_templates=NAMED_TEMPLATES,
    mendings={_TOKENIZER: _tekken},
    call_formats={"[ARGS]": _NAMED_CALLS, "[TOOL_CALLS]": _LISTED_CALLS},
    thinking_marks=[ThinkingMarks("[THINK]", "[/THINK]")],
    sampling=[Published("", "[THINK]", {"temperature": 0.7, "top_p": 0.95})],
)
