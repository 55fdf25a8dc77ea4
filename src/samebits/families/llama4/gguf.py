"""What Llama 4's GGUF files hold."""

from typing import Any, ClassVar

from samebits.checkpoint.gguf.layout import Layout, WantedTensors
from samebits.checkpoint.gguf.projector import USUAL_PARTS, Projector
from samebits.checkpoint.gguf.tensors import Wanted, require

_IMAGE_TOKENS = "image patch image_start image_end tile_x_separator tile_y_separator"
_TOWER_PARTS = USUAL_PARTS | {"ln1": "input_layernorm", "attn_out": "self_attn.o_proj"}


class Llama4Layout(Layout):
    model_type, pairs_rows = "llama4_text", False

    def settings(self) -> dict[str, Any]:
        own, experts = self.own, self.own.size("expert_count")
        own.one_of("attention.sliding_window", 8192)
        own.one_of("attention.rope_pattern", [layer % 4 != 3 for layer in range(self.layers)])
        return self.biases("attention_bias") | {
            "num_local_experts": experts,
            "num_experts_per_tok": own.size("expert_used_count"),
            "interleave_moe_layer_step": own.size("interleave_moe_layer_step"),
            "intermediate_size_mlp": self.config["intermediate_size"],
            "intermediate_size": own.size("expert_feed_forward_length"),
            "use_qk_norm": experts != 128,
        }

    def feed_forward(self, layer: int) -> WantedTensors:
        count, inner = self.config["num_local_experts"], self.config["intermediate_size"]
        if (layer + 1) % self.config["interleave_moe_layer_step"]:
            yield from self.mlp("feed_forward", "", self.config["intermediate_size_mlp"])
            return
        yield Wanted("feed_forward.router.weight", "ffn_gate_inp.weight", (count, self.width))
        yield from self.mlp("feed_forward.shared_expert", "_shexp", inner)
        yield from self.mlp("feed_forward.experts.{}", "_exps", inner, count)


class Llama4Projector(Projector):
    kind, body, head = "llama4", "language_model.model.", "language_model.lm_head."
    model_types: ClassVar = {"llama4_text": "llama4"}
    needed_tokens = tuple(f"<|{name}|>" for name in _IMAGE_TOKENS.split())

    def settings(self) -> dict[str, Any]:
        self.check_rope_fits()
        self._block = self.scale_factor(2)
        inner, output = (require(self.header, f"mm.model.mlp.{n}.weight").shape[0] for n in (1, 2))
        own = {
            "norm_eps": self.eps,
            "pixel_shuffle_ratio": 1 / self._block,
            "projector_input_dim": inner,
            "projector_output_dim": output,
        }
        return {"vision_config": self.tower_settings() | own}

    def tensors(self) -> WantedTensors:
        width, tower = self.width, self.config["vision_config"]
        inner, output = tower["projector_input_dim"], tower["projector_output_dim"]
        joined, pixels = width * self._block**2, 3 * self.patch**2
        for ours, theirs, shape in [
            ("patch_embedding.linear.weight", "v.patch_embd.weight", (width, pixels)),
            ("class_embedding", "v.class_embd", (width,)),
            ("positional_embedding_vlm", "v.position_embd.weight", (self.side**2 + 1, width)),
            ("vision_adapter.mlp.fc1.weight", "mm.model.mlp.1.weight", (inner, joined)),
            ("vision_adapter.mlp.fc2.weight", "mm.model.mlp.2.weight", (output, inner)),
        ]:
            yield Wanted(f"vision_model.{ours}", theirs, shape)
        for place in ("pre", "post"):
            yield from self.norm(f"vision_model.layernorm_{place}", f"v.{place}_ln", width)
        # Newer converters name the second norm after Gemma 4's, which checkpoints spell alike.
        second = "ln2" if "v.blk.0.ln2.weight" in self.header.tensors else "attn_post_norm"
        parts = _TOWER_PARTS | {second: "post_attention_layernorm"}
        yield from self.encoder("vision_model.model.layers", parts)
        shape = (self.text_width, output)
        yield Wanted("multi_modal_projector.linear_1.weight", "mm.model.fc.weight", shape)
