"""Mistral and Ministral: Llama with an optional window. Ministral 3 also scales its queries."""

from samebits.checkpoint.config import Config
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import DecoderLayer, dense_layer
from samebits.layers.decoder import Decoder, TextShape
from samebits.layers.rope import QueryGrowth, original_length
from samebits.layers.sliding import reaches
from samebits.layers.weights import Weights

TEXT_TYPES = ("mistral", "ministral", "ministral3")


class Mistral(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        config.choice("model_type", TEXT_TYPES)
        is_third = config.text("model_type", "mistral") == "ministral3"
        if is_third:
            config = config.with_defaults({"head_dim": 128})
        shape = TextShape.read(config, eps=1e-5 if is_third else 1e-6, theta=10_000.0)
        reach = reaches(config, [True] * shape.layers, None if is_third else 4096)
        growth = None
        if is_third:
            strength = shape.rope.settings.number("llama_4_scaling_beta")
            growth = QueryGrowth(original_length(shape.rope.settings), strength)

        def load_layer(index: int, layer: Weights) -> DecoderLayer:
            attention = SelfAttention(layer["self_attn"], shape, reach[index], growth=growth)
            return dense_layer(config, shape, layer, attention)

        body = weights.first_of("language_model.model", "model.language_model", "model", "")
        head = weights.first_of("lm_head", "language_model.lm_head")
        super().__init__(shape, body, head, load_layer)
