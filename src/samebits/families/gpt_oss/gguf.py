"""What gpt-oss's GGUF files hold."""

from typing import Any

from samebits.checkpoint.gguf.layout import Layout, WantedTensors
from samebits.checkpoint.gguf.tensors import Wanted


class GptOssLayout(Layout):
    model_type, pairs_rows, mlp_norm = "gpt_oss", False, "post_attention_norm"

    def settings(self) -> dict[str, Any]:
        own, rope = self.own, self.config["rope_parameters"]
        slides = own.pattern("attention.sliding_window_pattern", self.layers, 2)
        own.one_of("rope.freq_base_swa", rope["rope_theta"])
        if "truncate" in rope:  # the first files, which are the most used, do not record it
            rope["truncate"] = own.one_of("rope.scaling.yarn_truncate", False, True)
        experts = self.expert_settings()
        return experts | {
            "intermediate_size": experts["moe_intermediate_size"],
            "sliding_window": own.size("attention.sliding_window"),
            "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
            "attention_bias": "blk.0.attn_q.bias" in self.stored,
            "mlp_bias": True,
        }

    def attention(self, layer: int) -> WantedTensors:
        yield from super().attention(layer)
        yield Wanted("self_attn.sinks", "attn_sinks.weight", (self.heads,))

    def feed_forward(self, layer: int) -> WantedTensors:
        yield from self.experts("mlp.router")
        yield Wanted("mlp.router.bias", "ffn_gate_inp.bias", (self.config["num_experts"],))
