"""A GGUF file's keys as config.json and generation_config.json."""

import math
from typing import Any

import numpy as np

from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf.container import Header
from samebits.checkpoint.gguf.tensors import ROPE_DIVISORS, load, require
from samebits.checkpoint.gguf.vocabulary import end_ids
from samebits.errors import CheckpointError

_MODEL_TYPES = {"llama": "llama", "llama4": "llama4_text", "qwen2": "qwen2"}
_NO_EFFECT = (
    "attention.layer_norm_epsilon",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "use_parallel_residual",
    "vocab_size",
)
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class _OwnKeys:
    """Those under the architecture's name. Any that is never asked for may change the model."""

    def __init__(self, keys: Config, architecture: str) -> None:
        self._keys, self._prefix = keys, f"{architecture}."
        self._asked = {self._prefix + key for key in _NO_EFFECT}

    def size(self, key: str, default: int | None = None) -> int:
        return self._keys.size(self._ask(key), default)

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 <= (value := self._keys.number(self._ask(key), default)) < math.inf:
            raise self.fault(key, "must be finite and not negative")
        return value

    def one_of(self, key: str, *supported: object) -> object:
        """The first is the default."""
        if (value := self._keys.values.get(self._ask(key), supported[0])) not in supported:
            raise self.fault(key, f"only {' or '.join(map(repr, supported))} is supported")
        return value

    def fault(self, key: str, problem: str) -> CheckpointError:
        return self._keys.fault(self._prefix + key, problem)

    def refuse_the_rest(self) -> None:
        for key in self._keys.values:
            if key.startswith(self._prefix) and key not in self._asked:
                raise self._keys.fault(key, "that key is not supported")

    def _ask(self, key: str) -> str:
        self._asked.add(self._prefix + key)
        return self._prefix + key


def model_config(header: Header) -> dict[str, Any]:
    architecture, tensors = _architecture(header.keys), header.tensors
    own = _OwnKeys(header.keys, architecture)
    width, heads = own.size("embedding_length"), own.size("attention.head_count")
    kv_heads = own.size("attention.head_count_kv", heads)
    head_dim = own.size("attention.key_length", width // heads)
    if heads % kv_heads:
        raise own.fault("attention.head_count_kv", f"must divide the {heads} query heads")
    config: dict[str, Any] = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": require(header, "token_embd.weight").shape[0],
        "hidden_size": width,
        "intermediate_size": own.size("feed_forward_length"),
        "num_hidden_layers": own.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": own.size("context_length"),
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(header, own, head_dim),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": architecture != "qwen2" and "blk.0.attn_q.bias" in tensors,
        "mlp_bias": architecture == "llama" and "blk.0.ffn_up.bias" in tensors,
    }
    if architecture == "llama4":  # what no key records is as in Scout and Maverick
        experts = own.size("expert_count")
        config |= {
            "num_local_experts": experts,
            "num_experts_per_tok": own.size("expert_used_count"),
            "interleave_moe_layer_step": own.size("interleave_moe_layer_step"),
            "intermediate_size_mlp": config["intermediate_size"],
            "intermediate_size": own.size("expert_feed_forward_length"),
            "use_qk_norm": experts != 128,
        }
        own.one_of("attention.sliding_window", 8192)
        layers = range(min(config["num_hidden_layers"], len(tensors)))
        own.one_of("attention.rope_pattern", [layer % 4 != 3 for layer in layers])
    else:
        own.one_of("expert_count", 0)
        own.one_of("expert_used_count", 0)
        own.one_of("attention.sliding_window", 0, config["max_position_embeddings"])
    own.one_of("attention.value_length", head_dim)
    own.one_of("attention.causal", True)
    own.refuse_the_rest()
    return config


def generation_config(keys: Config) -> dict[str, Any]:
    given = {ours: keys.values.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    return {
        **given,
        "do_sample": given["temperature"] is not None,
        "eos_token_id": end_ids(keys),
        "suppress_tokens": keys.values.get("tokenizer.ggml.suppress_tokens"),
    }


def _architecture(keys: Config) -> str:
    if keys.text("general.type", "model") != "model":
        raise keys.fault("general.type", "only a whole language model can be loaded")
    if (architecture := keys.text("general.architecture")) not in _MODEL_TYPES:
        supported = ", ".join(_MODEL_TYPES)
        raise keys.fault("general.architecture", f"only these are supported in GGUF: {supported}")
    return architecture


def _rope(header: Header, own: _OwnKeys, head_dim: int) -> dict[str, Any]:
    own.one_of("rope.dimension_count", head_dim)
    own.one_of("rope.scaling.attn_factor", 1)
    if not (theta := own.number("rope.freq_base", 10_000.0)):
        raise own.fault("rope.freq_base", "must be positive")
    rope: dict[str, Any] = {"rope_theta": theta}
    factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 0.0))
    if own.one_of("rope.scaling.type", "linear", "none") == "linear" and factor not in (0, 1):
        rope |= {"rope_type": "linear", "factor": factor}
    if ROPE_DIVISORS in header.tensors:
        divisors = load(require(header, ROPE_DIVISORS, (head_dim // 2,))).astype(np.float64)
        if not ((divisors > 0) & np.isfinite(divisors)).all():
            raise CheckpointError(f"{header.keys.where}: {ROPE_DIVISORS} must be positive")
        named = None if "factor" in rope else _llama3_scaling(theta, divisors)
        rope |= named or {"frequency_divisors": divisors.tolist()}
    return rope


def _llama3_scaling(theta: float, divisors: Any) -> dict[str, Any] | None:
    """Meta's settings, if the divisors are their rounded result. They give the original's bits."""
    turns = 8192 / (2 * math.pi) / theta ** (np.arange(len(divisors)) / len(divisors))
    blend, factor = np.clip((turns - 1) / 3, 0, 1), float(divisors[-1])
    if not np.allclose(divisors * (blend + (1 - blend) / factor), 1, rtol=0, atol=1e-4):
        return None
    limits = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, **limits}
