"""Self-attention over the paged cache. Each layer has its own heads, rope and reach."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.device.protocol import Cache, Tensor
from samebits.layers.blocks import split_columns
from samebits.layers.decoder import RmsNorm, TextShape
from samebits.layers.footprint import Keys
from samebits.layers.linear import Linear
from samebits.layers.rope import QueryGrowth
from samebits.layers.step import UNLIMITED, Reach, Step
from samebits.layers.weights import Weights


def head_norms(weights: Weights, shape: TextShape) -> tuple[RmsNorm, RmsNorm]:
    """Of each head's query and key."""
    query, key = (RmsNorm.factors(weights[n], shape, shape.head_dim) for n in ("q_norm", "k_norm"))
    return RmsNorm(weights, shape, query), RmsNorm(weights, shape, key)


class AttentionNames(NamedTuple):
    qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj")  # or one name, if they are stored fused
    output: str = "o_proj"


_USUAL = AttentionNames()


class SelfAttention:
    adjacent_pairs = False  # whether the checkpoint's rope turns channel 2i with 2i + 1

    def __init__(
        self,
        weights: Weights,
        shape: TextShape,
        reach: Reach = UNLIMITED,
        *,
        bias: bool = False,
        output_bias: bool | None = None,
        head_norms: tuple[RmsNorm, RmsNorm] | None = None,
        rotates: bool = True,
        growth: QueryGrowth | None = None,
        names: AttentionNames = _USUAL,
        score_bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """`output_bias` is for where it differs from `bias`. `head_norms` come before rope.
        `score_bias` is the table of a `ScoreBias`, and `sinks` are as `attend` takes them."""
        self.backend, self.shape = weights.backend, shape
        self.keeps = Keys(shape.kv_heads, shape.head_dim, reach.window)
        self.query_width = shape.heads * shape.head_dim
        self.key_width = shape.kv_heads * shape.head_dim
        self._reach, self._head_norms = reach, head_norms
        self._rotates, self._growth = rotates, growth
        self._names, self._score_bias, self._sinks = names, score_bias, sinks
        self._qkv = self.load_qkv(weights, bias)
        bias = bias if output_bias is None else output_bias
        self._output = weights.linear({names.output: shape.width}, self.query_width, bias=bias)

    def load_qkv(self, weights: Weights, bias: bool) -> Linear:
        names, sizes = self._names.qkv, [self.query_width, self.key_width, self.key_width]
        widths = dict(zip(names, sizes if names[1:] else [sum(sizes)], strict=True))
        paired = dict.fromkeys(names[: 2 * self.adjacent_pairs], self.shape.head_dim)
        return weights.linear(widths, self.shape.width, bias=bias, adjacent_pairs=paired)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        mixed = self.mix(self._qkv(x, step.adapters()), step, cache, last)
        residual = None if residual is None else step.kept_rows(residual, last)
        return self._output(mixed, step.adapters(last), residual=residual)

    def mix(self, qkv: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        ops, heads = self.backend, (self.shape.heads, self.shape.kv_heads)
        both, values = self.split_values(qkv)
        queries, keys = self.mark_positions(both, step)
        if self._growth:
            queries = ops.gate(queries, step.query_factors(self._growth))
        ops.store(cache, keys, values, step.cache_slots(self._reach))
        queries = step.kept_rows(queries, last)
        bias = None if self._score_bias is None else (self._score_bias, step.kept_positions(last))
        plan = step.attention_plan(self._reach, heads, last)
        return ops.attend(queries, cache, plan, bias, self._sinks)

    def split_values(self, qkv: Tensor) -> list[Tensor]:
        """Into queries with keys, and values."""
        return split_columns(self.backend, qkv, self.query_width + self.key_width, self.key_width)

    def mark_positions(self, queries_and_keys: Tensor, step: Step) -> list[Tensor]:
        if not self._rotates:
            return self.split(queries_and_keys)
        rope, rotation = self.backend.rope, step.rotation(self.shape.rope)
        if not self._head_norms:
            return self.split(rope(queries_and_keys, rotation))
        halves = zip(self._head_norms, self.split(queries_and_keys), strict=True)
        return [rope(norm(half), rotation) for norm, half in halves]

    def split(self, queries_and_keys: Tensor) -> list[Tensor]:
        return split_columns(self.backend, queries_and_keys, self.query_width, self.key_width)
