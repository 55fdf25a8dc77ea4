"""An encoder with rope and a gated MLP, most of whose layers see only nearby tokens."""

from collections.abc import Callable
from dataclasses import replace

from samebits.checkpoint.config import Config
from samebits.device.protocol import NO_SLOT, Cache, Tensor
from samebits.layers.attention import AttentionNames, SelfAttention
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import TextShape
from samebits.layers.encoder import Encoder, gelu_of
from samebits.layers.readout import Readout, dense
from samebits.layers.rope import RopeTable, rope_settings
from samebits.layers.step import WHOLE_TEXT, Reach, Step
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray

_FULL, _SLIDING = "full_attention", "sliding_attention"


class ModernBert(Encoder):
    table_name = "embeddings.tok_embeddings"

    def __init__(self, config: Config, weights: Weights) -> None:
        config.choice("rope_scaling", [])
        config.choice("classifier_pooling", ["cls", "mean"])
        gelu_of(config, "hidden_activation")
        self._config = config = config.with_values(hidden_act=None, rope_theta=None)
        eps, theta = config.number("norm_eps", 1e-5), config.number("global_rope_theta", 160_000.0)
        shape = TextShape.read(config, eps=eps, theta=theta, layer_type=_FULL)
        # A null stands for the global base, as it did where such checkpoints were trained.
        theta = config.number(
            "local_rope_theta", theta if "local_rope_theta" in config.values else 10_000.0
        )
        local = replace(
            shape, rope=RopeTable(rope_settings(config, theta, layer_type=_SLIDING), shape.head_dim)
        )
        nearby = Reach(both_ways=True, radius=config.size("local_attention", 128) // 2)
        interval = config.size("global_attn_every_n_layers", 3)
        usual = [_SLIDING if index % interval else _FULL for index in range(shape.layers)]
        kinds = config.per_layer("layer_types", usual, (_FULL, _SLIDING))

        def load_layer(index: int, layer: Weights) -> _Layer:
            own, reach = (shape, WHOLE_TEXT) if kinds[index] == _FULL else (local, nearby)
            return _Layer(config, own, layer, reach, is_first=index == 0)

        body = weights.first_of("model", "")
        super().__init__(shape, body, load_layer)
        self._first_norm = _norm(config, shape, body["embeddings.norm"])

    def load_norm(self, body: Weights) -> Callable[[Tensor], Tensor]:
        return _norm(self._config, self.shape, body["final_norm"])

    def load_classifier(self, config: Config, weights: Weights, labels: int) -> Readout:
        ops, width = self.backend, self.shape.width
        gelu, bias = gelu_of(config, "classifier_activation"), config.flag("classifier_bias", False)
        hidden = dense(weights["head.dense"], width, width, gelu, bias)
        norm = _norm(config, self.shape, weights["head.norm"])

        def normalise(x: FloatArray) -> FloatArray:
            return ops.to_host(norm(ops.tensor(x)))

        stages = [hidden, normalise, dense(weights["classifier"], labels, width)]
        return Readout([config.text("classifier_pooling", "cls")], stages)

    def embed(self, step: Step) -> Tensor:
        return self._first_norm(self.embed_tokens(step))


def _norm(config: Config, shape: TextShape, weights: Weights) -> LayerNorm:
    return LayerNorm(weights, shape.width, shape.eps, config.flag("norm_bias", False))


class _Layer:
    def __init__(
        self, config: Config, shape: TextShape, weights: Weights, reach: Reach, is_first: bool
    ) -> None:
        names, bias = AttentionNames(["Wqkv"], "Wo"), config.flag("attention_bias", False)
        self._attention = SelfAttention(weights["attn"], shape, reach, bias=bias, names=names)
        self.keeps, self._gelu = self._attention.keeps, gelu_of(config, "hidden_activation")
        self._attention_norm = None if is_first else _norm(config, shape, weights["attn_norm"])
        self._mlp_norm = _norm(config, shape, weights["mlp_norm"])
        inner, bias = config.size("intermediate_size"), config.flag("mlp_bias", False)
        both = weights["mlp.Wi"]  # the gate, then the values
        stored = both.weight("weight", 2 * inner, shape.width)
        added = both.floats("bias", 2 * inner) if bias else None
        self._gate_up = both.matrix([stored[:inner], stored[inner:]], added, gated=True)
        self._down = weights["mlp"].linear({"Wo": shape.width}, inner, bias=bias)

    def __call__(self, x: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        normal = self._attention_norm(x) if self._attention_norm else x
        x = self._attention(normal, x, step, cache, last)
        inner = self._gate_up(self._mlp_norm(x), NO_SLOT, activation=self._gelu)
        return self._down(inner, NO_SLOT, residual=x)
