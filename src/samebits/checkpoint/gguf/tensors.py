"""A GGUF file's tensors by transformers' names, mapped one at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from samebits.checkpoint.gguf.container import FLOAT_TYPES, Header, Stored
from samebits.errors import CheckpointError
from samebits.quantised.formats import GGUF
from samebits.quantised.weight import Quantised, StoredWeight
from samebits.util.arrays import IntArray, StoredArray
from samebits.util.validation import brief

ROPE_DIVISORS = "rope_freqs.weight"

_Shape = tuple[int, ...]
_Wanted = Iterator[tuple[str, str, _Shape]]  # transformers' name, the file's, and the shape


class GgufTensors:
    """The file must hold exactly the tensors that its config implies."""

    def __init__(self, header: Header, config: Mapping[str, Any]) -> None:
        self._stored: dict[str, Stored] = {}
        self._paired_head = config["head_dim"] if config["model_type"] == "llama" else None
        unused = header.tensors.keys() - {ROPE_DIVISORS}
        for ours, theirs, shape in _model(config):
            stored = require(header, theirs, shape)
            unused.remove(theirs)
            if len(shape) < 3:
                self._stored[ours] = stored
                continue
            for expert in range(shape[0]):
                offset = stored.offset + expert * (stored.size // shape[0])
                self._stored[ours.format(expert)] = replace(stored, offset=offset, shape=shape[1:])
        if unused:
            raise CheckpointError(
                f"{header.keys.where} has the tensor {brief(min(unused))}, which its architecture "
                "does not use here, so the answers would be wrong"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._stored)

    def read(self, name: str, shape: _Shape) -> StoredArray:
        return load(self._stored[name]).reshape(shape)[self._row_order(name)]

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        return _map(self._stored[name])[self._row_order(name)]

    def _row_order(self, name: str) -> IntArray | slice:
        """Llama's files put the two channels that rope turns together in adjacent rows."""
        if not self._paired_head or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return slice(None)
        rows = np.arange(self._stored[name].shape[0])
        return rows.reshape(-1, self._paired_head // 2, 2).swapaxes(1, 2).ravel()


def require(header: Header, name: str, shape: _Shape | None = None) -> Stored:
    if (stored := header.tensors.get(name)) is None:
        raise CheckpointError(f"{header.keys.where} lacks the tensor {name}")
    if shape not in (None, stored.shape) or 0 in stored.shape:
        expected = f"the file's keys imply {list(shape)}" if shape else "it must not be empty"
        raise CheckpointError(
            f"{name} in {stored.file.name} has shape {list(stored.shape)}, but {expected}"
        )
    return stored


def load(stored: Stored) -> StoredArray:
    values = _map(stored)
    return (values.dequantise() if isinstance(values, Quantised) else values).reshape(stored.shape)


def _map(stored: Stored) -> StoredWeight:
    """Rows that view the file, which is unmapped when they are dropped."""
    data = np.memmap(stored.file, np.uint8, "r", stored.offset, stored.size)
    inputs = stored.shape[-1]
    if kind := GGUF.get(stored.type):
        blocks = np.asarray(data).reshape(-1, inputs // kind.weights * kind.size)
        return Quantised(kind, blocks, inputs)
    values: StoredArray = np.asarray(data).view(FLOAT_TYPES[stored.type])
    return values.reshape(-1, inputs)


def _model(config: Mapping[str, Any]) -> _Wanted:
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    yield "model.embed_tokens.weight", "token_embd.weight", (vocabulary, width)
    yield "model.norm.weight", "output_norm.weight", (width,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", "output.weight", (vocabulary, width)
    for layer in range(config["num_hidden_layers"]):
        for ours, theirs, shape in (*_attention(config), *_feed_forward(config, layer)):
            yield f"model.layers.{layer}.{ours}", f"blk.{layer}.{theirs}", shape


def _attention(config: Mapping[str, Any]) -> _Wanted:
    width, has_bias = config["hidden_size"], config["attention_bias"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    qkv_bias = has_bias or config["model_type"] == "qwen2"
    yield "input_layernorm.weight", "attn_norm.weight", (width,)
    for part, outputs in {"q": queries, "k": keys, "v": keys}.items():
        yield from _linear(f"self_attn.{part}_proj", f"attn_{part}", (outputs, width), qkv_bias)
    yield from _linear("self_attn.o_proj", "attn_output", (width, queries), has_bias)


def _feed_forward(config: Mapping[str, Any], layer: int) -> _Wanted:
    width, inner = config["hidden_size"], config["intermediate_size"]

    def mlp(ours: str, suffix: str, inner: int, *experts: int) -> _Wanted:
        for part in ("gate", "up", "down"):
            shape = (*experts, width, inner) if part == "down" else (*experts, inner, width)
            yield from _linear(f"{ours}.{part}_proj", f"ffn_{part}{suffix}", shape, has_bias)

    has_bias = config["mlp_bias"]
    yield "post_attention_layernorm.weight", "ffn_norm.weight", (width,)
    if not (experts := config.get("num_local_experts")):
        yield from mlp("mlp", "", inner)
    elif (layer + 1) % config["interleave_moe_layer_step"]:
        yield from mlp("feed_forward", "", config["intermediate_size_mlp"])
    else:
        yield "feed_forward.router.weight", "ffn_gate_inp.weight", (experts, width)
        yield from mlp("feed_forward.shared_expert", "_shexp", inner)
        yield from mlp("feed_forward.experts.{}", "_exps", inner, experts)


def _linear(ours: str, theirs: str, shape: _Shape, has_bias: bool) -> _Wanted:
    yield f"{ours}.weight", f"{theirs}.weight", shape
    if has_bias:
        yield f"{ours}.bias", f"{theirs}.bias", shape[:1]
