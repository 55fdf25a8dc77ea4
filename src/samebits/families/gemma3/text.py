"""Gemma 3: sliding layers between global ones, each half of a layer between two norms."""

import math
from dataclasses import replace

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Cache, Tensor
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import GatedMlp
from samebits.layers.decoder import Decoder, RmsNorm, TextShape
from samebits.layers.rope import RopeTable, rope_settings
from samebits.layers.sliding import layer_types
from samebits.layers.step import UNLIMITED, WHOLE_TEXT, Reach, Step
from samebits.layers.weights import Weights

DEFAULTS = {  # published configs with a vision tower leave these out
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class Gemma3Text(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        config = config.with_defaults(DEFAULTS)
        config.choice("hidden_activation", ["gelu_pytorch_tanh"])
        config.choice("attn_logit_softcapping", [])
        config.choice("final_logit_softcapping", [])
        if weights.predicts_tokens:
            config.choice("use_bidirectional_attention", [False])
        self.both_ways = config.flag("use_bidirectional_attention", False)
        shape = TextShape.read(
            config.with_values(hidden_act=None),  # Gemma never reads it
            eps=1e-6,
            theta=1_000_000.0,
            norm_offset=1.0,
            layer_type="full_attention",
        )
        local = rope_settings(config, 10_000.0, layer_type="sliding_attention")
        sliding = replace(shape, rope=RopeTable(local, shape.head_dim))
        whole, window = UNLIMITED, Reach(window=config.size("sliding_window"))
        if self.both_ways:
            whole, window = (
                WHOLE_TEXT,
                replace(WHOLE_TEXT, radius=config.size("sliding_window") // 2),
            )
        kinds = layer_types(config, "sliding_attention", config.size("sliding_window_pattern", 6))

        def load_layer(index: int, layer: Weights) -> _Layer:
            if kinds[index] == "full_attention":
                return _Layer(config, shape, layer, whole)
            return _Layer(config, sliding, layer, window)

        body = weights.first_of("language_model.model", "model.language_model", "model", "")
        head = weights.first_of("lm_head", "language_model.lm_head")
        super().__init__(shape, body, head, load_layer)
        self._embedding_scale = embedding_scale(body["embed_tokens"], shape.vocabulary, shape.width)

    def embed_tokens(self, step: Step) -> Tensor:
        return self.backend.scale(super().embed_tokens(step), self._embedding_scale)


def embedding_scale(table: Weights, rows: int, width: int, of: int | None = None) -> float:
    """The root `of` a number, by default the width, as the reference rounds it: to the type that
    the table is run in."""
    root = np.float32(math.sqrt(of or width))
    if table.full_precision or "weight" not in table:
        return float(root)
    stored = table.weight("weight", rows, width)
    return float(root.astype(stored.dtype) if isinstance(stored, np.ndarray) else root)


class _Layer:
    def __init__(self, config: Config, shape: TextShape, weights: Weights, reach: Reach) -> None:
        own, bias = weights["self_attn"], config.flag("attention_bias", False)
        query, key = (RmsNorm.factors(own[n], shape, shape.head_dim) for n in ("q_norm", "k_norm"))
        # Attention divides by the root of the head's size, where Gemma has a number of its own.
        scalar = config.number("query_pre_attn_scalar", 256.0)
        query *= np.float32(math.sqrt(shape.head_dim / scalar))
        norms = RmsNorm(own, shape, query), RmsNorm(own, shape, key)
        self._attention = SelfAttention(own, shape, reach, bias=bias, head_norms=norms)
        inner = config.size("intermediate_size")
        self._mlp = GatedMlp(weights["mlp"], shape.width, inner, activation="gelu_tanh")
        self._before_attention = RmsNorm(weights["input_layernorm"], shape)
        self._after_attention = RmsNorm(weights["post_attention_layernorm"], shape)
        self._before_mlp = RmsNorm(weights["pre_feedforward_layernorm"], shape)
        self._after_mlp = RmsNorm(weights["post_feedforward_layernorm"], shape)
        self._backend = weights.backend
        self.keeps = self._attention.keeps

    def __call__(self, x: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        add = self._backend.add
        attended = self._attention(self._before_attention(x), None, step, cache, last)
        x = add(step.kept_rows(x, last), self._after_attention(attended))
        return add(x, self._after_mlp(self._mlp(self._before_mlp(x), None, step.adapters(last))))
