"""Llama 2, 3, 3.1, 3.2 and 3.3, and SmolLM2."""

import functools

from samebits.checkpoint.config import Config
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import DecoderLayer, dense_layer
from samebits.layers.decoder import Decoder, TextShape
from samebits.layers.weights import Weights


class Llama(Decoder):
    def __init__(self, config: Config, weights: Weights, body: str = "model") -> None:
        shape = TextShape.read(config, eps=1e-6, theta=10_000.0)
        load_layer = functools.partial(llama_layer, config, shape)
        super().__init__(
            shape, weights.first_of(body, ""), weights["lm_head"], lambda _, own: load_layer(own)
        )


def llama_layer(config: Config, shape: TextShape, weights: Weights) -> DecoderLayer:
    attention = SelfAttention(
        weights["self_attn"], shape, bias=config.flag("attention_bias", False)
    )
    return dense_layer(config, shape, weights, attention, config.flag("mlp_bias", False))
