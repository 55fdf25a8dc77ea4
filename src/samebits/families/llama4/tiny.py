"""A tiny Llama 4 with a vision tower, which every machine generates with the same weights.

This architecture reaches nearly every kernel. No width is a multiple of 16, so partial vectors are
reached too. The weights are hash bytes times powers of two, so making them rounds nothing.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from samebits.checkpoint.config import Config
from samebits.checkpoint.splitting import BYTE_OF
from samebits.device.quantised.random_blocks import hash_bytes
from samebits.errors import CheckpointError
from samebits.families.llama4.text import Llama4
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray, StoredArray

TILE = 24  # pixels along a side
_SPECIAL = "eot image_start image_end tile_x_separator tile_y_separator image patch"

_CONFIG = {
    "model_type": "llama4",
    "text_config": {
        "model_type": "llama4_text",
        "vocab_size": 256 + len(_SPECIAL.split()),
        "hidden_size": 72,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 20,
        "intermediate_size": 40,
        "intermediate_size_mlp": 104,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "interleave_moe_layer_step": 2,
        "no_rope_layers": [1, 0, 1, 0],
        "attention_chunk_size": 44,
        "floor_scale": 24,
        "attn_scale": 0.5,
        "max_position_embeddings": 1024,
        "rope_theta": 10000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "vision_config": {
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": TILE,
        "patch_size": 4,
        "projector_input_dim": 52,
        "projector_output_dim": 52,
    },
}
_PREPROCESSOR = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28], "max_patches": 4}


class _Generated(dict[str, StoredArray]):
    """Makes each tensor that loading asks for, and stands for a back end that keeps nothing."""

    def __getattr__(self, _: str) -> Any:
        return lambda *_, **__: 0

    def __contains__(self, name: object) -> bool:
        return not re.search(r"experts\.\d", str(name))  # they are stacked

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        if name.endswith("gate_up_proj") and shape[1] > shape[2]:
            raise CheckpointError("experts are stored input-major, as Meta's are")
        return self.setdefault(name, _values(name, shape).astype(ml_dtypes.bfloat16))

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredArray:
        return self.read(name, (outputs, inputs))


def write_checkpoint(folder: Path) -> None:
    tensors: Any = _Generated()
    Llama4(Config(_CONFIG, "config.json"), Weights(tensors, tensors))
    save_file(dict(tensors), folder / "model.safetensors")
    files = {"config": _CONFIG, "preprocessor_config": _PREPROCESSOR, "tokenizer": _tokenizer()}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")


def _tokenizer() -> dict[str, object]:
    """A token for each byte, and then the special ones."""
    step = {"type": "ByteLevel", "trim_offsets": True}
    step |= {"add_prefix_space": False, "use_regex": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {symbol: id_ for id_, symbol in enumerate(sorted(BYTE_OF))}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id_, "content": f"<|{token}|>", "special": True, **flags}
            for id_, token in enumerate(_SPECIAL.split(), len(vocabulary))
        ],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _values(name: str, shape: tuple[int, ...]) -> FloatArray:
    """Scaled so that every layer moves the logits, and attention is peaked."""
    noise = np.frombuffer(hash_bytes(name, math.prod(shape)), np.int8).reshape(shape)
    if "norm" in name and name.endswith("weight"):
        return (128 + (noise >> 2).astype(np.float32)) / np.float32(128)  # 0.75 to 1.25
    if len(shape) == 1:
        divisor = 256
    elif "embed_tokens" in name or "positional" in name:
        divisor = 128
    else:
        divisor = 256 if any(part in name for part in ("q_proj", "lm_head")) else 512
    return noise.astype(np.float32) / np.float32(divisor)
