"""Tiny checkpoints whose bytes are the same on every machine and under every library version.

The recorded layouts hold the small files, and each tensor's name, type and shape. The weights are
hash bytes times powers of two, so making them rounds nothing.
"""

import hashlib
import json
import math
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
from PIL import Image

RECORDED = Path(__file__).with_name("recorded")
ARCHITECTURES = ("llama", "qwen2", "llama4_text", "mllama", "llama4", "idefics3")

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_bytes())


def hash_bytes(label, count):
    return hashlib.shake_256(label.encode()).digest(count)


def picture(width, height):
    pixels = hash_bytes(f"{width}x{height}", width * height * 3)
    return Image.frombytes("RGB", (width, height), pixels)


def write_checkpoint(name, folder):
    layout = recorded(f"layouts/{name}")
    folder.mkdir()
    for file, text in layout["files"].items():
        (folder / file).write_bytes(text.encode())
    for file, tensors in layout["shards"].items():
        (folder / file).write_bytes(safetensors(tensors))
    return folder


def safetensors(tensors):
    """The fingerprint hashes this file, and the library's own writer may change its layout."""
    header, data = {}, b""
    for name, description in tensors.items():
        dtype, *sizes = description.split()
        shape = list(map(int, sizes))
        start = len(data)
        data += _values(name, shape).astype(_DTYPES[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


def _values(name, shape):
    """Scaled so that every layer moves the logits."""
    noise = np.frombuffer(hash_bytes(name, math.prod(shape)), np.int8).reshape(shape)
    if noise.size == 1 or ("norm" in name and name.endswith("weight")):  # a gate or a scale
        return (128 + (noise >> 2).astype(np.float32)) / 128
    is_strong = len(shape) == 1 or any(part in name for part in ("embed", "q_proj", "lm_head"))
    return noise.astype(np.float32) / (256 if is_strong else 512)
