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

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
_ADAPTERS = {"lora": {"use_rslora": True}, "dora": {"use_dora": True}}
_RANK = 5


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_bytes())


def store(name, content):
    path = RECORDED / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(content, indent=1).encode() + b"\n")


def hash_bytes(label, count):
    return hashlib.shake_256(label.encode()).digest(count)


def picture(width, height):
    pixels = hash_bytes(f"{width}x{height}", width * height * 3)
    return Image.frombytes("RGB", (width, height), pixels)


def write_checkpoint(name, folder):
    layout = recorded(f"layouts/{name}")
    for file in layout["files"]:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    for file, text in layout["files"].items():
        (folder / file).write_bytes(text.encode())
    for file, tensors in layout["shards"].items():
        (folder / file).write_bytes(safetensors(tensors))
    return folder


def write_adapter(kind, base, folder):
    """A `lora` or `dora` on every linear layer of `base`, which is the checkpoint `llama`."""
    tensors = {}
    for shard in recorded("layouts/llama")["shards"].values():
        for tensor in (each for each in shard if each.endswith("_proj.weight")):
            _, outputs, inputs = shard[tensor].split()
            module = f"base_model.model.{tensor.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = f"F32 {_RANK} {inputs}"
            tensors[f"{module}.lora_B.weight"] = f"BF16 {outputs} {_RANK}"
            if kind == "dora":
                tensors[f"{module}.lora_magnitude_vector"] = f"F32 {outputs}"
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 3} | _ADAPTERS[kind]
    config["base_model_name_or_path"] = str(base)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(safetensors(tensors))
    return folder


def write_gguf(kind, base, path):
    """Every matrix has the type `kind`. Only this and `write_quantised` need torch."""
    from tests.support.gguf_files import convert

    return convert(base, lambda _: kind).write(path)


def write_quantised(method, base, folder):
    from tests.quantised import writers

    writer = {
        "awq": writers.awq,
        "gptq": writers.gptq,
        "nf4": lambda: writers.nf4(nested=False),
        "fp8": writers.fp8,
        "compressed": lambda: writers.compressed(num_bits=4, strategy="group", group_size=32),
    }[method]()

    def writer_for(layer):
        return None if layer == "lm_head" else writer

    return writers.quantise_checkpoint(base, folder, writer.config, writer_for)[0]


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
    if name.endswith("put_min"):  # a lower bound
        return -_values(name.removesuffix("_min"), shape)
    if noise.size == 1 or ("norm" in name.lower() and name.endswith("weight")):  # a gate or a scale
        return (128 + (noise >> 2).astype(np.float32)) / 128
    is_strong = len(shape) == 1 or any(part in name for part in ("embed", "q_proj", "lm_head"))
    return noise.astype(np.float32) / (256 if is_strong else 512)
