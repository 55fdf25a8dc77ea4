"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and an optional window."""

from samebits.checkpoint.config import Config
from samebits.models.decoder import Decoder, TextShape
from samebits.models.family import Architecture, CallFormat, Family
from samebits.models.layers import UNLIMITED, DecoderLayer, GatedMlp, SelfAttention
from samebits.models.step import Reach
from samebits.models.weights import Weights


class Qwen2(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        shape = TextShape.read(config, eps=1e-6, theta=10_000.0)

        def load_layer(index: int, layer: Weights) -> DecoderLayer:
            reach = _reach(config, index)
            attention = SelfAttention(layer["self_attn"], shape, qkv_bias=True, reach=reach)
            mlp = GatedMlp(layer["mlp"], shape.width, config.size("intermediate_size"))
            return DecoderLayer(layer, shape, attention, mlp)

        super().__init__(shape, weights["model"], weights["lm_head"], load_layer)


def _reach(config: Config, layer: int) -> Reach:
    if not config.flag("use_sliding_window", False) or "sliding_window" not in config:
        return UNLIMITED
    if layer_types := config.items("layer_types", []):
        slides = layer_types[layer] == "sliding_attention"
    else:
        slides = layer >= config.integer("max_window_layers", 28)
    return Reach(window=config.size("sliding_window")) if slides else UNLIMITED


_CALLS = CallFormat("arguments", "<tool_call>", "</tool_call>", needs_marks=True)

FAMILY = Family(
    architectures={"qwen2": Architecture(Qwen2)},
    end_tokens=("<|endoftext|>", "<|im_end|>"),
    call_formats={"<tool_call>": _CALLS},
)
