"""Llama 4: experts, chunked layers with rope, and global layers without it."""

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.families.llama4.tower import load_vision
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import DecoderLayer, FeedForward, GatedMlp
from samebits.layers.decoder import Decoder, RmsNorm, TextShape
from samebits.layers.experts import ExpertShape, GatedExperts, experts_per_token
from samebits.layers.linear import Slots
from samebits.layers.rope import QueryGrowth
from samebits.layers.step import Reach, Step
from samebits.layers.weights import Weights


class Llama4Text(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        shape = TextShape.read(config, eps=1e-5, theta=500_000.0)

        def load_layer(index: int, layer: Weights) -> DecoderLayer:
            attention = _Attention(config, shape, layer["self_attn"], index)
            mlp = _feed_forward(config, shape, layer["feed_forward"], index)
            return DecoderLayer(layer, shape, attention, mlp)

        super().__init__(shape, weights["model"], weights["lm_head"], load_layer)


class Llama4(Llama4Text):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config.section("text_config"), weights["language_model"])
        self.vision = load_vision(config, weights, self.shape.width)


class _Attention(SelfAttention):
    adjacent_pairs = True

    def __init__(self, config: Config, shape: TextShape, weights: Weights, index: int) -> None:
        if uses_rope := config.items("no_rope_layers", []):  # despite its name, 1 means rope
            rotates = bool(uses_rope[index])
        else:
            rotates = (index + 1) % config.size("no_rope_layer_interval", 4) != 0
        chunked = rotates and config.values.get("attention_chunk_size", 1) is not None
        if layer_types := config.items("layer_types", []):
            chunked = layer_types[index] == "chunked_attention"
        reach = Reach(chunk=config.size("attention_chunk_size", 8192) if chunked else None)
        bias, growth, self._norm = config.flag("attention_bias", False), None, None
        if config.flag("attn_temperature_tuning", True) and not rotates:
            period = config.number("floor_scale", 8192.0)
            growth = QueryGrowth(period, config.number("attn_scale", 0.1), first_position=1)
        super().__init__(weights, shape, reach, bias=bias, rotates=rotates, growth=growth)
        if config.flag("use_qk_norm", True) and rotates:
            self._norm = RmsNorm(weights, shape, np.ones(shape.head_dim, np.float32))

    def mark_positions(self, queries_and_keys: Tensor, step: Step) -> list[Tensor]:
        both = super().mark_positions(queries_and_keys, step)
        return list(map(self._norm, both)) if self._norm else both


class _Experts:
    """A route's weight scales the expert's input, where other families scale its output."""

    def __init__(self, config: Config, width: int, weights: Weights) -> None:
        count, inner = config.size("num_local_experts", 16), config.size("intermediate_size")
        self._backend, self._top_k = weights.backend, experts_per_token(config, count, 1)
        self._router = weights.as_stored().linear({"router": count}, width)
        self._shared = GatedMlp(weights["shared_expert"], width, inner)
        self._experts = GatedExperts(weights["experts"], ExpertShape(count, width, inner))

    def __call__(self, x: Tensor, residual: Tensor, adapters: Slots) -> Tensor:
        ops = self._backend
        routes = ops.route(self._router(x, adapters), self._top_k, "sigmoid")
        outputs = self._experts(x, routes, weighted=True)
        return ops.add_routed(self._shared(x, residual, adapters), outputs, routes)


def _feed_forward(config: Config, shape: TextShape, weights: Weights, index: int) -> FeedForward:
    step = config.size("interleave_moe_layer_step", 1)
    if index in config.items("moe_layers", list(range(step - 1, shape.layers, step))):
        return _Experts(config, shape.width, weights)
    return GatedMlp(weights, shape.width, config.size("intermediate_size_mlp"))
