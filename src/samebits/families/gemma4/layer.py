"""One layer of Gemma 4: Gemma 3's, perhaps with experts, borrowed keys and an input of its own."""

import math

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Cache, Tensor
from samebits.families.gemma4.settings import LayerPlan
from samebits.layers.attention import SelfAttention
from samebits.layers.blocks import GatedMlp
from samebits.layers.decoder import RmsNorm, TextShape
from samebits.layers.experts import ExpertShape, GatedExperts, experts_per_token
from samebits.layers.linear import Linear, Slots
from samebits.layers.step import Step
from samebits.layers.weights import Weights


class Layer:
    def __init__(self, config: Config, plan: LayerPlan, weights: Weights) -> None:
        shape, bias = plan.shape, config.flag("attention_bias", False)
        self._backend, self.lender = weights.backend, plan.lender
        attention = _Attention if plan.lender is None else _BorrowingAttention
        self._attention = attention(weights["self_attn"], plan, bias)
        self.keeps = self._attention.keeps
        self._mlp = GatedMlp(weights["mlp"], shape.width, plan.inner, activation="gelu_tanh")
        self._before_attention = RmsNorm(weights["input_layernorm"], shape)
        self._after_attention = RmsNorm(weights["post_attention_layernorm"], shape)
        self._before_mlp = RmsNorm(weights["pre_feedforward_layernorm"], shape)
        self._after_mlp = RmsNorm(weights["post_feedforward_layernorm"], shape)
        has_experts = config.flag("enable_moe_block", False)
        self._experts = _Experts(config, shape, weights) if has_experts else None
        width = config.integer("hidden_size_per_layer_input")
        self._own_input = _OwnInput(weights, shape, width) if width else None
        is_scaled = "layer_scalar" in weights
        self._scalar = float(weights.floats("layer_scalar", 1)[0]) if is_scaled else 1.0

    def __call__(
        self, x: Tensor, step: Step, cache: Cache, last: bool, own_input: Tensor = None
    ) -> Tensor:
        """If `last`, it gives only the output rows, and `own_input` has only those. A layer with a
        lender is always `last`, and is given no others."""
        add, adapters = self._backend.add, step.adapters(last)
        attended = self._attention(self._before_attention(x), None, step, cache, last)
        x = add(step.kept_rows(x, last and self.lender is None), self._after_attention(attended))
        changes = self._mlp(self._before_mlp(x), None, adapters)
        if self._experts:
            changes = self._experts(x, changes, adapters)
        x = add(x, self._after_mlp(changes))
        if self._own_input:
            x = add(x, self._own_input(x, own_input, adapters))
        return self._backend.scale(x, self._scalar)


def _query_norm(weights: Weights, shape: TextShape) -> RmsNorm:
    """Attention divides by the root of the head's size, which Gemma 4 does not."""
    factors = RmsNorm.factors(weights["q_norm"], shape, shape.head_dim)
    return RmsNorm(weights, shape, factors * np.float32(math.sqrt(shape.head_dim)))


class _Attention(SelfAttention):
    def __init__(self, weights: Weights, plan: LayerPlan, bias: bool) -> None:
        shape, self._has_values = plan.shape, plan.has_values
        of_keys = RmsNorm(weights, shape, RmsNorm.factors(weights["k_norm"], shape, shape.head_dim))
        norms = _query_norm(weights, shape), of_keys
        super().__init__(weights, shape, plan.reach, bias=bias, head_norms=norms)
        self._value_norm = RmsNorm(weights, shape, np.ones(shape.head_dim, np.float32))

    def load_qkv(self, weights: Weights, bias: bool) -> Linear:
        if self._has_values:
            return super().load_qkv(weights, bias)
        widths = {"q_proj": self.query_width, "k_proj": self.key_width}
        return weights.linear(widths, self.shape.width, bias=bias)

    def split_values(self, qkv: Tensor) -> list[Tensor]:
        both, values = super().split_values(qkv) if self._has_values else (qkv, self.split(qkv)[1])
        return [both, self._value_norm(values)]


class _BorrowingAttention:
    """Queries of the output rows alone, on another layer's cache."""

    keeps = None

    def __init__(self, weights: Weights, plan: LayerPlan, bias: bool) -> None:
        self._backend, self._plan, shape = weights.backend, plan, plan.shape
        self._queries = weights.linear(
            {"q_proj": shape.heads * shape.head_dim}, shape.width, bias=bias
        )
        self._output = weights.linear(
            {"o_proj": shape.width}, shape.heads * shape.head_dim, bias=bias
        )
        self._norm = _query_norm(weights, shape)
        weights.leave_unread("k_proj", "v_proj", "k_norm")  # which the published checkpoints hold

    def __call__(self, x: Tensor, residual: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        ops, shape, adapters = self._backend, self._plan.shape, step.adapters(last)
        queries = ops.rope(self._norm(self._queries(x, adapters)), step.rotation(shape.rope, last))
        plan = step.attention_plan(self._plan.reach, (shape.heads, shape.kv_heads), last)
        return self._output(ops.attend(queries, cache, plan), adapters, residual=residual)


class _Experts:
    """They run beside the dense MLP, and each of the two has norms of its own."""

    def __init__(self, config: Config, shape: TextShape, weights: Weights) -> None:
        count, router = config.size("num_experts"), weights["router"]
        self._backend = weights.backend
        self._top_k = experts_per_token(config, count, None, "top_k_experts")
        factors = router.floats("scale", shape.width) / np.float32(math.sqrt(shape.width))
        self._before_router = RmsNorm(router, shape, factors)
        self._router = router.as_stored().linear({"proj": count}, shape.width)
        self._factors = router.vector("per_expert_scale", count)
        sizes = ExpertShape(count, shape.width, config.size("moe_intermediate_size"), "gelu_tanh")
        self._experts = GatedExperts(weights["experts"], sizes)
        self._before = RmsNorm(weights["pre_feedforward_layernorm_2"], shape)
        self._after = RmsNorm(weights["post_feedforward_layernorm_2"], shape)
        self._after_dense = RmsNorm(weights["post_feedforward_layernorm_1"], shape)

    def __call__(self, x: Tensor, dense: Tensor, adapters: Slots) -> Tensor:
        ops, logits = self._backend, self._router(self._before_router(x), adapters)
        routes = ops.route(logits, self._top_k, "renormalised", self._factors)
        outputs = self._experts(self._before(x), routes)
        zeros = ops.scale(x, 0.0)  # a recorded pass may not make a tensor of its own
        routed = ops.add_routed(zeros, outputs, routes, weighted=True)
        return ops.add(self._after_dense(dense), self._after(routed))


class _OwnInput:
    def __init__(self, weights: Weights, shape: TextShape, width: int) -> None:
        self._backend = weights.backend
        self._gate = weights.linear({"per_layer_input_gate": width}, shape.width)
        self._projection = weights.linear({"per_layer_projection": shape.width}, width)
        self._norm = RmsNorm(weights["post_per_layer_input_norm"], shape)

    def __call__(self, x: Tensor, own_input: Tensor, adapters: Slots) -> Tensor:
        gates = self._gate(x, adapters, activation="gelu_tanh")
        return self._norm(self._projection(self._backend.gate(own_input, gates), adapters))
