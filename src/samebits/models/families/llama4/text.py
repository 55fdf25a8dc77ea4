"""Llama 4: experts, chunked layers with rope, and global layers without it."""

import functools
from dataclasses import dataclass

import numpy as np

from samebits.backends.protocol import Matrix, Tensor
from samebits.checkpoint.config import Config
from samebits.models.decoder import Decoder, TextShape
from samebits.models.families.llama4.tower import load_vision
from samebits.models.layers import DecoderLayer, FeedForward, GatedMlp, SelfAttention
from samebits.models.step import Reach, Step
from samebits.models.weights import Weights
from samebits.util import portable_math
from samebits.util.arrays import FloatArray, IntArray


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


@dataclass(frozen=True)
class _Temperature:
    """Queries grow with the logarithm of their own position, in steps of `floor_scale`."""

    floor_scale: float
    strength: float

    def factors(self, positions: IntArray) -> FloatArray:
        floors = ((positions + 1) // self.floor_scale).tolist()
        return np.array([[1 + self.strength * _log1p(floor)] for floor in floors], np.float32)


@functools.cache
def _log1p(x: float) -> float:
    return portable_math.log(1 + x)


class _Attention(SelfAttention):
    def __init__(self, config: Config, shape: TextShape, weights: Weights, index: int) -> None:
        if uses_rope := config.items("no_rope_layers", []):  # despite its name, 1 means rope
            self._has_rope = bool(uses_rope[index])
        else:
            self._has_rope = (index + 1) % config.size("no_rope_layer_interval", 4) != 0
        chunked = self._has_rope and config.values.get("attention_chunk_size", 1) is not None
        if layer_types := config.items("layer_types", []):
            chunked = layer_types[index] == "chunked_attention"
        reach = Reach(chunk=config.size("attention_chunk_size", 8192) if chunked else None)
        bias = config.flag("attention_bias", False)
        super().__init__(
            weights, shape, qkv_bias=bias, output_bias=bias, reach=reach, adjacent_pairs=True
        )
        self._eps = shape.eps
        self._norm = None
        if config.flag("use_qk_norm", True):
            self._norm = self.backend.tensor(
                np.ones((1, shape.head_dim), np.float32), weights.depth
            )
        self._temperature = None
        if config.flag("attn_temperature_tuning", True):
            floor_scale = config.number("floor_scale", 8192.0)
            self._temperature = _Temperature(floor_scale, config.number("attn_scale", 0.1))

    def mark_positions(self, queries_and_keys: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        ops = self.backend
        if self._has_rope:
            turned = ops.rope(queries_and_keys, step.rotation())
            if self._norm is not None:
                turned = ops.rms_norm(turned, self._norm, self._eps)
            return self.split(turned)
        queries, keys = self.split(queries_and_keys)
        if temperature := self._temperature:
            factors = step.tensor(temperature, lambda batch: temperature.factors(batch.positions))
            queries = ops.scale_rows(queries, factors)
        return queries, keys


class _Experts:
    def __init__(self, config: Config, width: int, weights: Weights) -> None:
        count, inner = config.size("num_local_experts", 16), config.size("intermediate_size")
        self._backend = weights.backend
        self._top_k = config.size("num_experts_per_tok", 1)
        if self._top_k > count:
            raise config.fault("num_experts_per_tok", f"there are only {count} experts")
        self._router = weights.as_stored().linear({"router": count}, width)
        self._shared = GatedMlp(weights["shared_expert"], width, inner)
        self._routed = [_expert(weights["experts"], i, count, width, inner) for i in range(count)]

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        logits = self._backend.linear(x, self._router)
        residual = self._shared(x, residual)
        return self._backend.experts(x, logits, self._routed, self._top_k, residual)


def _expert(
    weights: Weights, index: int, count: int, width: int, inner: int
) -> tuple[Matrix, Matrix]:
    """Its gated matrix and its down projection."""
    if "gate_up_proj" not in weights:  # quantised checkpoints store each expert as linear layers
        own = weights[str(index)]
        gate_up = own.linear({"gate_proj": inner, "up_proj": inner}, width, gated=True)
        return gate_up, own.linear({"down_proj": width}, inner)
    # Stored input-major, and mapped anew for each expert so that read pages are freed.
    both = weights.read("gate_up_proj", count, width, 2 * inner)[index].T
    down = weights.read("down_proj", count, inner, width)[index].T
    return weights.matrix([both[:inner], both[inner:]], gated=True), weights.matrix([down])


def _feed_forward(config: Config, shape: TextShape, weights: Weights, index: int) -> FeedForward:
    step = config.size("interleave_moe_layer_step", 1)
    if index in config.items("moe_layers", list(range(step - 1, shape.layers, step))):
        return _Experts(config, shape.width, weights)
    return GatedMlp(weights, shape.width, config.size("intermediate_size_mlp"))
