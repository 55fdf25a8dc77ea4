"""Qwen3.5: three recurrent layers to one of gated attention, dense or with experts."""

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Cache, Tensor
from samebits.families.qwen3_5.delta import GatedDeltaNet, read_recurrence
from samebits.families.qwen3_vl.tower import Tower
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import DecoderLayer, FeedForward, GatedMlp, Mixer, split_columns
from samebits.layers.decoder import Decoder, RmsNorm, TextShape, text_section
from samebits.layers.experts import ExpertShape, RoutedExperts, experts_per_token
from samebits.layers.linear import Linear, Slots
from samebits.layers.rope import turning_channels
from samebits.layers.sliding import layer_types
from samebits.layers.step import Step
from samebits.layers.weights import Weights
from samebits.util.arrays import IntArray


class Qwen35Text(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        config = config.with_defaults({"head_dim": 256})
        config.choice("attn_output_gate", [True])
        config.choice("output_gate_type", ["silu", "swish"])  # of the recurrent layers
        shape = TextShape.read(
            config, eps=1e-6, theta=10_000.0, norm_offset=1.0, partial=0.25, sections=(11, 11, 10)
        )
        kinds = layer_types(config, "linear_attention", config.size("full_attention_interval", 4))
        recurrence, bias = read_recurrence(config), config.flag("attention_bias", False)
        has_experts = "moe" in config.text("model_type", "") or "num_experts" in config

        def load_layer(index: int, layer: Weights) -> DecoderLayer:
            mixer: Mixer
            mlp: FeedForward
            if kinds[index] == "full_attention":
                mixer = _GatedAttention(layer["self_attn"], shape, bias)
            else:
                mixer = GatedDeltaNet(layer["linear_attn"], shape, recurrence)
            if has_experts:
                mlp = _Experts(config, shape.width, layer["mlp"])
            else:
                mlp = GatedMlp(layer["mlp"], shape.width, config.size("intermediate_size"))
            return DecoderLayer(layer, shape, mixer, mlp)

        body = weights.first_of("model.language_model", "model")
        super().__init__(shape, body, weights["lm_head"], load_layer)


class Qwen35(Qwen35Text):
    """With Qwen3-VL's tower, of which only the last layer's features are used."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(text_section(config), weights)
        tower = config.section("vision_config")
        self.vision = Tower(tower, weights["model.visual"], self.shape.width)


class _GatedAttention(SelfAttention):
    """`q_proj` gives each head a query and then a gate, whose sigmoid scales the head's result."""

    def __init__(self, weights: Weights, shape: TextShape, bias: bool) -> None:
        self._order = _turning_pairs_first(shape)
        query, key = (
            RmsNorm(weights, shape, RmsNorm.factors(weights[n], shape, shape.head_dim)[self._order])
            for n in ("q_norm", "k_norm")
        )
        super().__init__(weights, shape, bias=bias, head_norms=(query, key))

    def load_qkv(self, weights: Weights, bias: bool) -> Linear:
        """All gates, then queries, keys and values."""
        shape = self.shape
        queries, gates = np.arange(2 * self.query_width).reshape(shape.heads, 2, -1).swapaxes(0, 1)
        orders = {
            "q_proj": np.concatenate([gates, queries[:, self._order]]).ravel(),
            "k_proj": np.arange(self.key_width).reshape(shape.kv_heads, -1)[:, self._order].ravel(),
        }
        widths = {name: len(order) for name, order in orders.items()} | {"v_proj": self.key_width}
        return weights.linear(widths, shape.width, bias=bias, orders=orders)

    def mix(self, qkv: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        ops, width = self.backend, self.query_width
        gates, qkv = split_columns(ops, qkv, width, width + 2 * self.key_width)
        return ops.gate(super().mix(qkv, step, cache, last), step.kept_rows(gates, last), "sigmoid")


def _turning_pairs_first(shape: TextShape) -> IntArray:
    """Only a head's first channels turn. In this order they pair up across the whole head, as
    `Backend.rope` wants, and products of queries and keys have the same terms."""
    channels = np.arange(shape.head_dim)
    turning, still = np.split(channels, [turning_channels(shape.rope.settings, shape.head_dim)])
    return np.hstack([turning.reshape(2, -1), still.reshape(2, -1)]).ravel()


class _Experts:
    """Routed ones, and one that every token takes, through a gate."""

    def __init__(self, config: Config, width: int, weights: Weights) -> None:
        count = config.size("num_experts", 256)
        top_k = experts_per_token(config, count, 8)
        inner = config.size("moe_intermediate_size", 512)
        shared_inner = config.size("shared_expert_intermediate_size", 512)
        self._backend = weights.backend
        self._routed = RoutedExperts(weights, ExpertShape(count, width, inner), top_k, True)
        self._shared = GatedMlp(weights["shared_expert"], width, shared_inner)
        self._gate = weights.as_stored().linear({"shared_expert_gate": 1}, width)

    def __call__(self, x: Tensor, residual: Tensor, adapters: Slots) -> Tensor:
        ops = self._backend
        shared = ops.gate(self._shared(x, None, adapters), self._gate(x, adapters), "sigmoid")
        return self._routed(x, ops.add(residual, shared), adapters)
