"""What Gemma 4's GGUF files hold."""

from typing import Any

from samebits.checkpoint.gguf.layout import Layout, WantedTensors, linear
from samebits.checkpoint.gguf.tensors import Wanted
from samebits.families.gemma4.settings import FULL, SLIDING


class Gemma4Layout(Layout):
    """`head_dim` and `kv_heads` are those of global layers. The config's are the sliding ones'."""

    model_type, mlp_norm = "gemma4_text", "post_attention_norm"

    def read_kv_heads(self) -> int:
        return self.own.per_layer("attention.head_count_kv", self.layers)[-1]

    def inner_width(self) -> int:
        return self.own.per_layer("feed_forward_length", self.layers)[0]

    def settings(self) -> dict[str, Any]:
        own, layers = self.own, self.layers
        self._slides = own.pattern("attention.sliding_window_pattern", layers, 6)
        self._kv_heads = own.per_layer("attention.head_count_kv", layers)
        self._inner = own.per_layer("feed_forward_length", layers)
        self._sliding_dim = own.few("attention.key_length_swa")
        own.one_of("attention.value_length_swa", self._sliding_dim)
        own.one_of("rope.dimension_count_swa", self._sliding_dim)
        self._own_input = own.count("embedding_length_per_layer_input")
        shared = own.count("attention.shared_kv_layers")
        self._first_shared, has_experts = layers - shared, bool(own.count("expert_count"))
        full = [index for index, slides in enumerate(self._slides) if not slides]
        if layers - 1 not in full:
            raise own.fault("attention.sliding_window_pattern", "the last layer must not slide")
        self._has_values = f"blk.{full[0]}.attn_v.weight" in self.stored
        experts = self.expert_settings() if has_experts else {}
        return experts | {
            "head_dim": self._sliding_dim,
            "num_key_value_heads": self._kv_heads[0],
            "per_layer_config": {
                str(index): {"head_dim": self.head_dim, "num_key_value_heads": self.kv_heads}
                for index in full
            },
            "sliding_window": own.size("attention.sliding_window"),
            "layer_types": [SLIDING if each else FULL for each in self._slides],
            "rope_parameters": {
                FULL: self.config["rope_parameters"],  # with huge divisors for pairs that rest
                SLIDING: {"rope_theta": own.number("rope.freq_base_swa", 10_000.0)},
            },
            "final_logit_softcapping": own.number("final_logit_softcapping", 0.0),
            "attention_k_eq_v": not self._has_values,
            "num_kv_shared_layers": shared,
            "use_double_wide_mlp": self._inner[-1] != self._inner[0],
            "hidden_size_per_layer_input": self._own_input,
            "vocab_size_per_layer_input": self.config["vocab_size"],
            # No key records it. The models with per-layer inputs are causal throughout.
            "use_bidirectional_attention": None if self._own_input else "vision",
            "enable_moe_block": has_experts,
            "top_k_experts": experts.get("num_experts_per_tok"),
        }

    def tensors(self) -> WantedTensors:
        yield from super().tensors()
        if whole := self.layers * self._own_input:
            table = self.config["vocab_size"], whole
            yield from linear("model.embed_tokens_per_layer", "per_layer_token_embd", table)
            shape = whole, self.width
            yield from linear("model.per_layer_model_projection", "per_layer_model_proj", shape)
            ours = "model.per_layer_projection_norm"
            yield self.norm(ours, "per_layer_proj_norm", self._own_input)

    def norms(self) -> WantedTensors:
        yield from super().norms()
        yield self.norm("pre_feedforward_layernorm", "ffn_norm", self.width)
        yield self.norm("post_feedforward_layernorm", "post_ffw_norm", self.width)

    def attention(self, layer: int) -> WantedTensors:
        slides = self._slides[layer]
        size = self._sliding_dim if slides else self.head_dim
        queries, keys = self.heads * size, self._kv_heads[layer] * size
        yield from linear("self_attn.q_proj", "attn_q", (queries, self.width))
        yield from linear("self_attn.o_proj", "attn_output", (self.width, queries))
        yield self.norm("self_attn.q_norm", "attn_q_norm", size)
        of_keys = [self.norm("self_attn.k_norm", "attn_k_norm", size)]
        for part in "kv" if slides or self._has_values else "k":
            of_keys += linear(f"self_attn.{part}_proj", f"attn_{part}", (keys, self.width))
        for each in of_keys:  # a layer that borrows its keys may hold them, unused
            if layer < self._first_shared or f"blk.{layer}.{each.theirs}" in self.stored:
                yield each

    def feed_forward(self, layer: int) -> WantedTensors:
        yield from self.mlp("mlp", "", self._inner[layer])
        if f"blk.{layer}.layer_output_scale.weight" in self.stored:
            yield Wanted("layer_scalar", "layer_output_scale.weight", (1,))
        if own := self._own_input:
            yield from linear("per_layer_input_gate", "inp_gate", (own, self.width))
            yield from linear("per_layer_projection", "proj", (self.width, own))
            yield self.norm("post_per_layer_input_norm", "post_norm", self.width)
        if self.config["enable_moe_block"]:
            yield from self.experts("router.proj", "experts")
            yield Wanted("router.scale", "ffn_gate_inp.scale", (self.width,))
            count = (self.config["num_experts"],)
            yield Wanted("router.per_expert_scale", "ffn_down_exps.scale", count)
            for side, number in [("pre", 2), ("post", 1), ("post", 2)]:
                ours = f"{side}_feedforward_layernorm_{number}"
                yield self.norm(ours, f"{side}_ffw_norm_{number}", self.width)
