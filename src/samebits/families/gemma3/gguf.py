"""What Gemma 3's GGUF files hold."""

from typing import Any, ClassVar

from samebits.checkpoint.gguf.layout import NormsWithOne, WantedTensors
from samebits.checkpoint.gguf.projector import Projector
from samebits.checkpoint.gguf.tensors import Header, Wanted


class Gemma3Layout(NormsWithOne):
    model_type, mlp_norm = "gemma3_text", "post_attention_norm"

    @classmethod
    def is_ollamas(cls, header: Header) -> bool:
        """Rope is scaled in every size above the 1B, which has 26 layers."""
        keys = header.keys
        is_unscaled = (
            keys.integer("gemma3.block_count", 0) > 26 and "gemma3.rope.scaling.factor" not in keys
        )
        has_ollamas_key = "tokenizer.ggml.add_padding_token" in keys
        return (is_unscaled and has_ollamas_key) or super().is_ollamas(header)

    def settings(self) -> dict[str, Any]:
        own, window = self.own, self.own.count("attention.sliding_window")
        slides = own.pattern("attention.sliding_window_pattern", self.layers, 6 if window else 1)
        own.one_of("final_logit_softcapping", 0)
        is_27b = self.layers == 62
        return {
            "sliding_window": window or self.config["max_position_embeddings"],
            "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
            "rope_parameters": {
                "full_attention": self.config["rope_parameters"],
                "sliding_attention": {"rope_theta": own.number("rope.freq_base_swa", 10_000.0)},
            },
            "query_pre_attn_scalar": self.width // self.heads if is_27b else self.head_dim,
        }

    def norms(self) -> WantedTensors:
        yield from super().norms()
        yield self.norm("pre_feedforward_layernorm", "ffn_norm", self.width)
        yield self.norm("post_feedforward_layernorm", "post_ffw_norm", self.width)


class Gemma3Projector(Projector):
    kind = "gemma3"
    model_types: ClassVar = {"gemma3_text": "gemma3"}
    needed_tokens = ("<start_of_image>", "<end_of_image>", "<pad>")

    def settings(self) -> dict[str, Any]:
        return {
            "mm_tokens_per_image": (self.side // self.scale_factor(4)) ** 2,
            "vision_config": self.tower_settings() | {"layer_norm_eps": self.eps},
        }

    def image_settings(self) -> dict[str, Any]:
        """Many files end their vocabulary just before the token that holds a feature's place. Its
        embedding is never used, so another serves as well."""
        return {} if "<image_soft_token>" in self.text.control_tokens else {"slot_token": "<pad>"}

    def tensors(self) -> WantedTensors:
        yield from self.siglip("vision_tower")
        ours, width = "multi_modal_projector.mm", self.width
        norm = f"{ours}_soft_emb_norm.weight"
        yield Wanted(norm, "mm.soft_emb_norm.weight", (width,), restore=lambda sums: sums - 1)
        shape = (width, self.text_width)
        yield Wanted(f"{ours}_input_projection_weight", "mm.input_projection.weight", shape)
