"""Qwen3: Llama with each head's query and key normalised, dense or with experts."""

import functools

from samebits.checkpoint.config import Config
from samebits.layers.attention import SelfAttention, head_norms
from samebits.layers.blocks import DecoderLayer, FeedForward, GatedMlp
from samebits.layers.decoder import Decoder, TextShape
from samebits.layers.experts import ExpertShape, RoutedExperts, experts_per_token
from samebits.layers.sliding import switched_reaches
from samebits.layers.step import Reach
from samebits.layers.weights import Weights


class Qwen3(Decoder):
    def __init__(self, config: Config, weights: Weights, has_experts: bool = False) -> None:
        config = config if has_experts else config.with_defaults({"head_dim": 128})
        shape = TextShape.read(config, eps=1e-6, theta=10_000.0)
        first_sliding = 0 if has_experts else config.integer("max_window_layers", 28)
        reach = switched_reaches(config, [i >= first_sliding for i in range(shape.layers)], 4096)
        load_layer = functools.partial(qwen3_layer, config, shape, has_experts, reach)
        super().__init__(shape, weights.first_of("model", ""), weights["lm_head"], load_layer)


def qwen3_layer(
    config: Config,
    shape: TextShape,
    has_experts: bool,
    reach: list[Reach],
    index: int,
    layer: Weights,
) -> DecoderLayer:
    own, bias = layer["self_attn"], config.flag("attention_bias", False)
    mixer = SelfAttention(own, shape, reach[index], bias=bias, head_norms=head_norms(own, shape))
    mlp = _experts(config, shape, index, layer["mlp"]) if has_experts else None
    mlp = mlp or GatedMlp(layer["mlp"], shape.width, config.size("intermediate_size"))
    return DecoderLayer(layer, shape, mixer, mlp)


def _experts(config: Config, shape: TextShape, index: int, weights: Weights) -> FeedForward | None:
    """None for a layer that is dense."""
    count = config.integer("num_local_experts", config.integer("num_experts", 128))
    is_skipped = (index + 1) % config.size("decoder_sparse_step", 1)
    if not count or is_skipped or index in config.items("mlp_only_layers", []):
        return None
    top_k, inner = experts_per_token(config, count, 8), config.size("moe_intermediate_size", 768)
    renormalise = config.flag("norm_topk_prob", False)
    return RoutedExperts(weights, ExpertShape(count, shape.width, inner), top_k, renormalise)
