"""The parts of a Llama decoder layer."""

from typing import Protocol

from samebits.backends.protocol import Cache, Tensor
from samebits.models.decoder import TextShape
from samebits.models.step import Reach, Step
from samebits.models.weights import Weights

UNLIMITED = Reach()


class FeedForward(Protocol):
    def __call__(self, x: Tensor, residual: Tensor) -> Tensor: ...


class GatedMlp:
    def __init__(
        self, weights: Weights, width: int, inner: int, *, bias: bool = False, scale: float = 1.0
    ) -> None:
        self._backend = weights.backend
        gate_and_up = {"gate_proj": inner, "up_proj": inner}
        self._gate_up = weights.linear(gate_and_up, width, bias=bias, gated=True)
        self._down = weights.linear({"down_proj": width}, inner, bias=bias)
        self._scale = scale

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        inner = self._backend.linear(x, self._gate_up)
        return self._backend.linear(inner, self._down, residual=residual, scale=self._scale)


class SelfAttention:
    def __init__(
        self,
        weights: Weights,
        shape: TextShape,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        reach: Reach = UNLIMITED,
        adjacent_pairs: bool = False,
    ) -> None:
        self.backend = weights.backend
        self.query_width = shape.heads * shape.head_dim
        self._key_width = shape.kv_heads * shape.head_dim
        self._reach = reach
        widths = {"q_proj": self.query_width, "k_proj": self._key_width, "v_proj": self._key_width}
        paired = {"q_proj": shape.head_dim, "k_proj": shape.head_dim} if adjacent_pairs else None
        self._qkv = weights.linear(widths, shape.width, bias=qkv_bias, adjacent_pairs=paired)
        self._output = weights.linear({"o_proj": shape.width}, self.query_width, bias=output_bias)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        ops = self.backend
        values_start = self.query_width + self._key_width
        qkv = ops.linear(x, self._qkv)
        queries, keys = self.mark_positions(ops.columns(qkv, 0, values_start), step)
        values = ops.columns(qkv, values_start, values_start + self._key_width)
        ops.store(cache, keys, values, step.slots())
        if last:
            queries, residual = step.output_rows(queries), step.output_rows(residual)
        mixed = ops.attend(queries, cache, step.causal_plan(self._reach, last))
        return ops.linear(mixed, self._output, residual=residual)

    def mark_positions(self, queries_and_keys: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        return self.split(self.backend.rope(queries_and_keys, step.rotation()))

    def split(self, queries_and_keys: Tensor) -> tuple[Tensor, Tensor]:
        edge = self.query_width
        queries = self.backend.columns(queries_and_keys, 0, edge)
        return queries, self.backend.columns(queries_and_keys, edge, edge + self._key_width)


class DecoderLayer:
    has_cache = True

    def __init__(
        self, weights: Weights, shape: TextShape, attention: SelfAttention, mlp: FeedForward
    ) -> None:
        self._backend = weights.backend
        self._eps = shape.eps
        self._attention_norm = weights.vector("input_layernorm.weight", shape.width)
        self._attention = attention
        self._mlp_norm = weights.vector("post_attention_layernorm.weight", shape.width)
        self._mlp = mlp

    def __call__(self, x: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        norm = self._backend.rms_norm
        x = self._attention(norm(x, self._attention_norm, self._eps), x, step, cache, last)
        return self._mlp(norm(x, self._mlp_norm, self._eps), x)
