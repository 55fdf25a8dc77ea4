"""gpt-oss: attention with sinks, by turns sliding and whole, and experts with a clamped gate."""

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.numerics import GATE_LIMIT, GATE_SLOPE, LOG2_E
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import DecoderLayer
from samebits.layers.decoder import Decoder, TextShape
from samebits.layers.experts import ExpertShape, RoutedExperts, experts_per_token
from samebits.layers.sliding import reaches
from samebits.layers.weights import Weights

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOss(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        config = config.with_defaults({"head_dim": 64, "rope_parameters": _YARN})
        config.choice("swiglu_limit", [GATE_LIMIT])
        config.choice("swiglu_alpha", [GATE_SLOPE])
        shape = TextShape.read(config, eps=1e-5, theta=150_000.0)
        reach = reaches(config, [index % 2 == 0 for index in range(shape.layers)], 128)
        count = config.size("num_local_experts", config.size("num_experts", 128))
        top_k, inner = experts_per_token(config, count, 4), config.size("intermediate_size")
        experts = ExpertShape(count, shape.width, inner, "clamped", has_bias=True, alternates=True)

        def load_layer(index: int, layer: Weights) -> DecoderLayer:
            own, bias = layer["self_attn"], config.flag("attention_bias", True)
            logits = own.floats("sinks", shape.heads)[None]
            sinks = own.backend.tensor(logits * np.float32(LOG2_E), own.depth)
            attention = SelfAttention(own, shape, reach[index], bias=bias, sinks=sinks)
            mlp = RoutedExperts(layer["mlp"], experts, top_k, renormalise=True, router="router")
            return DecoderLayer(layer, shape, attention, mlp)

        super().__init__(shape, weights.first_of("model", ""), weights["lm_head"], load_layer)
