"""Qwen3-VL. Its end tokens, calls and thinking are Qwen3's."""

from samebits.models.families.qwen3_vl.text import Qwen3Vl, Qwen3VlMoe
from samebits.models.families.qwen3_vl.tiler import QwenTiler
from samebits.models.family import Architecture, Family

FAMILY = Family(
    architectures={
        "qwen3_vl": Architecture(Qwen3Vl, QwenTiler),
        "qwen3_vl_moe": Architecture(Qwen3VlMoe, QwenTiler),
    }
)
