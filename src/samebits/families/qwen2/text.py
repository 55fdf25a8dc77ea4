"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and an optional window."""

from collections.abc import Callable

from samebits.checkpoint.config import Config
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import DecoderLayer, dense_layer
from samebits.layers.decoder import Decoder, TextShape
from samebits.layers.sliding import switched_reaches
from samebits.layers.weights import Weights


class Qwen2(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        shape = TextShape.read(config, eps=1e-6, theta=10_000.0)
        load_layer = qwen2_layers(config, shape)
        super().__init__(shape, weights.first_of("model", ""), weights["lm_head"], load_layer)


def qwen2_layers(
    config: Config, shape: TextShape, usual_window: int | None = None
) -> Callable[[int, Weights], DecoderLayer]:
    first_sliding = config.integer("max_window_layers", 28)
    slides = [index >= first_sliding for index in range(shape.layers)]
    reach = switched_reaches(config, slides, usual_window)

    def load_layer(index: int, layer: Weights) -> DecoderLayer:
        own = layer["self_attn"]
        attention = SelfAttention(own, shape, reach[index], bias=True, output_bias=False)
        return dense_layer(config, shape, layer, attention)

    return load_layer
