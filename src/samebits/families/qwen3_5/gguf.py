"""What Qwen3.5's GGUF files hold."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from samebits.checkpoint.config import FEW
from samebits.checkpoint.gguf.keys import OwnKeys
from samebits.checkpoint.gguf.layout import NormsWithOne, WantedTensors
from samebits.checkpoint.gguf.tensors import Header, Wanted
from samebits.families.qwen3_vl.mmproj import Qwen3VlProjector
from samebits.util import portable_math
from samebits.util.arrays import FloatArray, IntArray


class Qwen35Layout(NormsWithOne):
    model_type, mlp_norm = "qwen3_5_text", "post_attention_norm"

    def __init__(self, header: Header, own: OwnKeys) -> None:
        self.unused_layers = own.count("nextn_predict_layers")  # they draft tokens
        self.key_heads, self.key_dim = own.few("ssm.group_count"), own.few("ssm.state_size")
        self.value_heads = own.few("ssm.time_step_rank")
        if self.value_heads % self.key_heads:
            raise own.fault("ssm.group_count", f"must divide the {self.value_heads} value heads")
        self.value_dim = own.size("ssm.inner_size", most=FEW * FEW) // self.value_heads
        super().__init__(header, own)

    def turning_channels(self) -> int:
        return self.own.few("rope.dimension_count", self.head_dim)

    def settings(self) -> dict[str, Any]:
        own, interval = self.own, self.own.size("full_attention_interval", 4)
        recurs = own.pattern("attention.recurrent_layers", self.layers, interval)
        rope = {
            "partial_rotary_factor": self.turning_channels() / self.head_dim,
            "mrope_section": own.items("rope.dimension_sections")[:3],
        }
        return {
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
            "rope_parameters": self.config["rope_parameters"] | rope,
            "linear_conv_kernel_dim": own.size("ssm.conv_kernel"),
            "linear_num_key_heads": self.key_heads,
            "linear_key_head_dim": self.key_dim,
            "linear_num_value_heads": self.value_heads,
            "linear_value_head_dim": self.value_dim,
        }

    def qkv_widths(self) -> dict[str, int]:
        return super().qkv_widths() | {"q": 2 * self.heads * self.head_dim}  # with their gates

    def attention(self, layer: int) -> WantedTensors:
        if self.config["layer_types"][layer] == "full_attention":
            return super().attention(layer)
        return (replace(each, ours=f"linear_attn.{each.ours}") for each in self._recurrence())

    def _recurrence(self) -> WantedTensors:
        width, count, keys = self.width, self.value_heads, 2 * self.key_heads * self.key_dim
        inner, taps = count * self.value_dim, self.config["linear_conv_kernel_dim"]
        heads, values, qkv = self._grouped(1), self._grouped(self.value_dim), None
        if values is not None:
            qkv = np.concatenate([np.arange(keys), keys + values])
        yield Wanted("in_proj_qkv.weight", "attn_qkv.weight", (keys + inner, width), qkv)
        yield Wanted("in_proj_z.weight", "attn_gate.weight", (inner, width), values)
        yield Wanted("in_proj_b.weight", "ssm_beta.weight", (count, width), heads)
        yield Wanted("in_proj_a.weight", "ssm_alpha.weight", (count, width), heads)
        yield Wanted("conv1d.weight", "ssm_conv1d.weight", (keys + inner, taps), qkv)
        yield Wanted("dt_bias", "ssm_dt.bias", (count,), heads)
        yield Wanted("A_log", "ssm_a", (count,), heads, restore=_log_of_negated)
        yield Wanted("norm.weight", "ssm_norm.weight", (self.value_dim,))
        yield Wanted("out_proj.weight", "ssm_out.weight", (width, inner), columns=values)

    def _grouped(self, size: int) -> IntArray | None:
        """The file has the first value head of every key head, then the second of each."""
        if self.value_heads == self.key_heads:
            return None
        channels = np.arange(self.value_heads * size)
        return channels.reshape(-1, self.key_heads, size).swapaxes(0, 1).ravel()


class Qwen35MoeLayout(Qwen35Layout):
    model_type = "qwen3_5_moe_text"

    def inner_width(self) -> int:
        dense = self.own.count("feed_forward_length")
        return self.own.size("expert_shared_feed_forward_length", dense or None)

    def settings(self) -> dict[str, Any]:
        shared = {"shared_expert_intermediate_size": self.inner_width()}
        return super().settings() | self.expert_settings() | shared

    def feed_forward(self, layer: int) -> WantedTensors:
        yield from self.experts()
        yield from self.mlp("mlp.shared_expert", "_shexp", self.inner_width())
        yield Wanted("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", (self.width,))


class Qwen35Projector(Qwen3VlProjector):
    model_types: ClassVar = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}


def _log_of_negated(rates: FloatArray) -> FloatArray:
    if not (rates <= 0).all():
        raise ValueError("must not be positive")
    return np.array([portable_math.log(-rate) for rate in rates.tolist()], np.float32)
