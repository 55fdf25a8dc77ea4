"""A GGUF file's keys under its architecture's name, and the rope that they describe."""

import math
from typing import Any

import numpy as np

from samebits.checkpoint.config import FEW, MOST, Config
from samebits.checkpoint.gguf.tensors import ROPE_DIVISORS, Header, load, require
from samebits.errors import CheckpointError

_NO_EFFECT = (
    "attention.layer_norm_epsilon",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "use_parallel_residual",
    "vocab_size",
)


class OwnKeys:
    """Any that is never asked for may change the model, and is refused."""

    def __init__(self, keys: Config, architecture: str) -> None:
        self._keys, self._prefix = keys, f"{architecture}."
        self._asked = {self._prefix + key for key in _NO_EFFECT}

    def size(self, key: str, default: int | None = None, most: int = MOST) -> int:
        return self._keys.size(self._ask(key), default, most)

    def few(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, FEW)

    def count(self, key: str) -> int:
        """Zero if absent."""
        return self.size(key) if self._keys.integer(self._ask(key), 0) else 0

    def number(self, key: str, default: float | None = None) -> float:
        if (value := self._keys.number(self._ask(key), default)) < 0:
            raise self.fault(key, "must not be negative")
        return value

    def items(self, key: str) -> list[Any]:
        return self._keys.items(self._ask(key))

    def per_layer(self, key: str, layers: int) -> list[int]:
        """A size for each layer, of which the file may hold one for all."""
        if not isinstance(sizes := self._keys.values.get(self._ask(key)), list):
            return [self.size(key)] * layers
        if len(sizes) != layers or not all(type(s) is int and 0 < s <= MOST for s in sizes):
            raise self.fault(key, f"must have a positive integer for each of the {layers} layers")
        return sizes

    def pattern(self, key: str, layers: int, period: int) -> list[bool]:
        """A flag for each layer, or else the period of the layers whose flag is false."""
        flags = self._keys.values.get(self._ask(key))
        if not isinstance(flags, list):
            period = self.size(key, period)
            return [(layer + 1) % period != 0 for layer in range(layers)]
        if len(flags) < layers:
            raise self.fault(key, f"must have an item for each of the {layers} layers")
        return [bool(flag) for flag in flags[:layers]]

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


def rope_parameters(header: Header, own: OwnKeys, channels: int) -> dict[str, Any]:
    """`channels` is how many of a head turn."""
    own.one_of("rope.dimension_count", channels)
    own.one_of("rope.scaling.attn_factor", 1)
    if not (theta := own.number("rope.freq_base", 10_000.0)):
        raise own.fault("rope.freq_base", "must be positive")
    rope: dict[str, Any] = {"rope_theta": theta}
    factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 0.0))
    scaling = own.one_of("rope.scaling.type", "linear", "yarn", "none")
    if scaling == "yarn":
        return rope | _yarn(header, own, factor or 1.0)
    if scaling == "linear" and factor not in (0, 1):
        rope |= {"rope_type": "linear", "factor": factor}
    if ROPE_DIVISORS in header.tensors:
        divisors = load(require(header, ROPE_DIVISORS, (channels // 2,))).astype(np.float64)
        if not ((divisors > 0) & np.isfinite(divisors)).all():
            raise CheckpointError(
                f"{header.keys.where}: {ROPE_DIVISORS} must be positive. Download it again"
            )
        named = None if "factor" in rope else _llama3_scaling(theta, divisors)
        rope |= named or {"frequency_divisors": divisors.tolist()}
    return rope


def _yarn(header: Header, own: OwnKeys, factor: float) -> dict[str, Any]:
    if ROPE_DIVISORS in header.tensors:
        raise own.fault("rope.scaling.type", f"the file also has {ROPE_DIVISORS}")
    own.one_of("rope.scaling.yarn_ext_factor", 1)
    original = own.size("rope.scaling.original_context_length", own.size("context_length"))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": own.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": own.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": own.one_of("rope.scaling.yarn_truncate", True, False),
        "mscale": 1.0,
        "mscale_all_dim": own.number("rope.scaling.yarn_log_multiplier", 0.0),
        **_yarn_magnitude(own, factor),
    }


def _yarn_magnitude(own: OwnKeys, factor: float) -> dict[str, float]:
    """Converters write one key for `attention_factor`, which replaces YaRN's magnitude, and for
    `attn_factor`, which multiplies it. Only the values that restate or cancel it tell which."""
    key, usual = "rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1))
    if math.isclose(value := own.number(key, usual), usual, rel_tol=1e-4):
        return {}
    if math.isclose(value * usual, 1, rel_tol=1e-4):
        return {"attention_factor": 1.0}
    raise own.fault(
        key, "that may replace YaRN's magnitude or multiply it. Use the model's safetensors"
    )


def _llama3_scaling(theta: float, divisors: Any) -> dict[str, Any] | None:
    """Meta's settings, if the divisors are their rounded result. They give the original's bits."""
    turns = 8192 / (2 * math.pi) / theta ** (np.arange(len(divisors)) / len(divisors))
    blend, factor = np.clip((turns - 1) / 3, 0, 1), float(divisors[-1])
    if not np.allclose(divisors * (blend + (1 - blend) / factor), 1, rtol=0, atol=1e-4):
        return None
    limits = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, **limits}
