"""What a GGUF file of a plain decoder holds, in the terms of transformers' checkpoints.

What no key records is as llama.cpp assumes it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from samebits.checkpoint.gguf.keys import OwnKeys, rope_parameters
from samebits.checkpoint.gguf.tensors import Header, Wanted, require
from samebits.util.arrays import IntArray

WantedTensors = Iterator[Wanted]
_OLLAMAS_NAMES = re.compile(
    r"(v|mm)\.|\w+\.(vision\.|mm\.|rope\.(global|local)\.|(rope\.)?mrope_|ssm\.v_head_reordered)"
)


class Layout:
    """Each family changes a part of it."""

    model_type: str
    pairs_rows = True  # the two channels that rope turns together lie in adjacent rows
    has_head_norms = False
    mlp_norm = "ffn_norm"
    unused_layers = 0  # at the end of the file

    def __init__(self, header: Header, own: OwnKeys) -> None:
        self.own, self.stored = own, header.tensors
        self.width, self.heads = own.size("embedding_length"), own.few("attention.head_count")
        self.layers = own.few("block_count") - self.unused_layers
        if self.layers < 1:
            raise own.fault("block_count", "no layer is left to run")
        self.kv_heads = self.read_kv_heads()
        self.head_dim = own.few("attention.key_length", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise own.fault("attention.head_count_kv", f"must divide the {self.heads} query heads")
        if self.head_dim % 2:
            raise own.fault("attention.key_length", "rope needs an even head size")
        self.config: dict[str, Any] = {
            "model_type": self.model_type,
            "vocab_size": require(header, "token_embd.weight").shape[0],
            "hidden_size": self.width,
            "intermediate_size": self.inner_width(),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": own.size("context_length"),
            "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": rope_parameters(header, own, self.turning_channels()),
            "tie_word_embeddings": "output.weight" not in self.stored,
            "attention_bias": False,
            "mlp_bias": False,
        }
        self.config |= self.settings()
        own.one_of("attention.value_length", self.head_dim)
        own.one_of("attention.causal", True)
        own.refuse_the_rest()

    @classmethod
    def is_ollamas(cls, header: Header) -> bool:
        """Whether it has a tensor or key that only Ollama's own converter writes."""
        return any(map(_OLLAMAS_NAMES.match, [*header.tensors, *header.keys.values]))

    def read_kv_heads(self) -> int:
        return self.own.size("attention.head_count_kv", self.heads)

    def inner_width(self) -> int:
        return self.own.size("feed_forward_length")

    def turning_channels(self) -> int:
        return self.head_dim

    def settings(self) -> dict[str, Any]:
        """The architecture's own part of config.json."""
        self.expect_plain_layers()
        return self.biases("attention_bias", "mlp_bias")

    def expect_plain_layers(self) -> None:
        self.own.one_of("expert_count", 0)
        self.own.one_of("expert_used_count", 0)
        self.own.one_of("attention.sliding_window", 0, self.config["max_position_embeddings"])

    def biases(self, *keys: str) -> dict[str, Any]:
        signs = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
        return {key: signs[key] in self.stored for key in keys}

    def expert_settings(self) -> dict[str, Any]:
        count, chosen = self.own.size("expert_count"), self.own.size("expert_used_count")
        inner = self.own.size("expert_feed_forward_length")
        return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}

    def tensors(self) -> WantedTensors:
        table = (self.config["vocab_size"], self.width)
        yield Wanted("model.embed_tokens.weight", "token_embd.weight", table)
        yield self.norm("model.norm", "output_norm", self.width)
        if not self.config["tie_word_embeddings"]:
            yield Wanted("lm_head.weight", "output.weight", table)
        for layer in range(self.layers):
            for each in (*self.norms(), *self.attention(layer), *self.feed_forward(layer)):
                ours, theirs = f"model.layers.{layer}.{each.ours}", f"blk.{layer}.{each.theirs}"
                yield replace(each, ours=ours, theirs=theirs)

    def norm(self, ours: str, theirs: str, width: int) -> Wanted:
        return Wanted(f"{ours}.weight", f"{theirs}.weight", (width,))

    def norms(self) -> WantedTensors:
        yield self.norm("input_layernorm", "attn_norm", self.width)
        yield self.norm("post_attention_layernorm", self.mlp_norm, self.width)

    def attention(self, layer: int) -> WantedTensors:
        for part, outputs in self.qkv_widths().items():
            is_paired = self.pairs_rows and part != "v"
            rows = rows_in_halves(outputs, self.head_dim) if is_paired else None
            shape, bias = (outputs, self.width), self.has_qkv_bias()
            yield from linear(f"self_attn.{part}_proj", f"attn_{part}", shape, bias, rows)
        shape, bias = (self.width, self.heads * self.head_dim), self.config["attention_bias"]
        yield from linear("self_attn.o_proj", "attn_output", shape, bias)
        for part in "qk" if self.has_head_norms else "":
            yield self.norm(f"self_attn.{part}_norm", f"attn_{part}_norm", self.head_dim)

    def qkv_widths(self) -> dict[str, int]:
        keys = self.kv_heads * self.head_dim
        return {"q": self.heads * self.head_dim, "k": keys, "v": keys}

    def has_qkv_bias(self) -> bool:
        return bool(self.config["attention_bias"])

    def feed_forward(self, layer: int) -> WantedTensors:
        return self.mlp("mlp", "", self.config["intermediate_size"])

    def mlp(self, ours: str, suffix: str, inner: int, *experts: int) -> WantedTensors:
        for part in ("gate", "up", "down"):
            shape = (*experts, *((self.width, inner) if part == "down" else (inner, self.width)))
            bias = self.config["mlp_bias"]
            yield from linear(f"{ours}.{part}_proj", f"ffn_{part}{suffix}", shape, bias)

    def experts(self, router: str = "mlp.gate", ours: str = "mlp.experts") -> WantedTensors:
        count, inner = self.config["num_experts"], self.config["moe_intermediate_size"]
        yield Wanted(f"{router}.weight", "ffn_gate_inp.weight", (count, self.width))
        yield from self.mlp(ours + ".{}", "_exps", inner, count)


class NormsWithOne(Layout):
    """These models multiply by 1 + w, and their files hold the sum."""

    pairs_rows, has_head_norms = False, True

    def norm(self, ours: str, theirs: str, width: int) -> Wanted:
        return replace(super().norm(ours, theirs, width), restore=lambda sums: sums - 1)


def linear(
    ours: str,
    theirs: str,
    shape: tuple[int, ...],
    has_bias: bool = False,
    rows: IntArray | None = None,
) -> WantedTensors:
    yield Wanted(f"{ours}.weight", f"{theirs}.weight", shape, rows)
    if has_bias:
        yield Wanted(f"{ours}.bias", f"{theirs}.bias", shape[:-1], rows)


def rows_in_halves(outputs: int, head_dim: int) -> IntArray:
    return np.arange(outputs).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
