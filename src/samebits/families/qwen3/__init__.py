"""Qwen3, dense or with experts. Its end tokens and calls are Qwen2's."""

from functools import partial
from typing import Any

from samebits.checkpoint.gguf.layout import Layout, WantedTensors
from samebits.families.family import Architecture, Family, Published, ThinkingMarks
from samebits.families.qwen3.text import Qwen3


class Qwen3Layout(Layout):
    model_type, pairs_rows, has_head_norms = "qwen3", False, True

    def settings(self) -> dict[str, Any]:
        self.expect_plain_layers()
        return self.biases("attention_bias")


class Qwen3MoeLayout(Qwen3Layout):
    model_type = "qwen3_moe"

    def settings(self) -> dict[str, Any]:
        self.own.one_of("expert_shared_feed_forward_length", 0)
        return self.biases("attention_bias") | self.expert_settings() | {"norm_topk_prob": True}

    def feed_forward(self, layer: int) -> WantedTensors:
        return self.experts()


FAMILY = Family(
    architectures={
        "qwen3": Architecture(Qwen3),
        "qwen3_moe": Architecture(partial(Qwen3, has_experts=True)),
    },
    gguf_layouts={"qwen3": Qwen3Layout, "qwen3moe": Qwen3MoeLayout},
    thinking_marks=[ThinkingMarks("<think>", "</think>")],
    sampling=[
        Published("qwen3", "<think>", {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        Published("qwen3", "", {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
    ],
)
