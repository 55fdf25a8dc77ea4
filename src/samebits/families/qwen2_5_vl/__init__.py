"""Qwen2.5-VL. Its end tokens and calls are Qwen2's."""

from samebits.families.family import Architecture, Family, Published
from samebits.families.qwen2_5_vl.gguf import Qwen2VlLayout, Qwen25VlProjector
from samebits.families.qwen2_5_vl.text import Qwen25Vl
from samebits.families.qwen2_5_vl.tower import Qwen25Tiler

_INSTRUCT = {"temperature": 0.1, "top_p": 0.001, "top_k": 1, "repetition_penalty": 1.05}

FAMILY = Family(
    architectures={"qwen2_5_vl": Architecture(Qwen25Vl, Qwen25Tiler)},
    gguf_layouts={"qwen2vl": Qwen2VlLayout},
    gguf_projectors=[Qwen25VlProjector],
    sampling=[
        Published("qwen2_5_vl", "<|im_start|>", _INSTRUCT),
        Published("qwen2", "<|vision_start|>", _INSTRUCT),  # a GGUF file's text model is a Qwen2
    ],
)
