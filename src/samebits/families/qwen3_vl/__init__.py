"""Qwen3-VL. Its end tokens, calls, thinking and sampling are Qwen3's."""

from functools import partial
from typing import Any

from samebits.families.family import Architecture, Family
from samebits.families.qwen3 import Qwen3Layout, Qwen3MoeLayout
from samebits.families.qwen3_vl.mmproj import Qwen3VlProjector
from samebits.families.qwen3_vl.text import Qwen3Vl
from samebits.families.qwen3_vl.tiler import QwenTiler


class Qwen3VlLayout(Qwen3Layout):
    """Without images it is Qwen3, since a text token has the same position on all three axes."""

    def settings(self) -> dict[str, Any]:
        self.own.items("rope.dimension_sections")
        self.own.count("n_deepstack_layers")
        return super().settings()


class Qwen3VlMoeLayout(Qwen3VlLayout, Qwen3MoeLayout):
    pass


FAMILY = Family(
    architectures={
        "qwen3_vl": Architecture(Qwen3Vl, QwenTiler),
        "qwen3_vl_moe": Architecture(partial(Qwen3Vl, has_experts=True), QwenTiler),
    },
    gguf_layouts={"qwen3vl": Qwen3VlLayout, "qwen3vlmoe": Qwen3VlMoeLayout},
    gguf_projectors=[Qwen3VlProjector],
)
