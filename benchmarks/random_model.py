"""Random weights in the shapes of published models."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks import llama_cpp
from samebits.device.quantised.formats import GGUF
from tests.support.quantised import random_weight

_SHARD_BYTES = 2_000_000_000
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers")

_LLAMA3 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}


def _llama3(layers: int, width: int, inner: int, factor: float, tied: bool) -> dict[str, Any]:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return _LLAMA3 | sizes | {"rope_scaling": rope | bands, "tie_word_embeddings": tied}


SHAPES = {
    "1B": _llama3(16, 2048, 8192, 32.0, tied=True),
    "8B": _llama3(32, 4096, 14336, 8.0, tied=False),
}


def random_model(config: dict[str, Any], folder: Path, embedding_scale: float = 1) -> Path:
    """Write a checkpoint for `config`, with a made-up tokenizer, unless `folder` holds one."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    _write_tokenizer(folder, config.get("text_config", config)["vocab_size"])
    loaded = transformers.AutoConfig.from_pretrained(folder)
    has_vision = "vision_config" in config
    auto = (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in auto.from_config(loaded).named_parameters()}

    shards: list[list[str]] = [[]]
    for name in shapes:
        if sum(2 * shapes[other].numel() for other in shards[-1]) > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    files = [
        f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)
    ]
    rng, weight_map = np.random.default_rng(0), {}
    for file, names in zip(files, shards, strict=True):
        tensors = {}
        for name in names:
            if "quantization_config" in config and name.endswith("_proj"):
                tensors |= _random_mxfp4(name, shapes[name], rng)
            else:
                tensors[name] = _random_tensor(name, shapes[name], rng)
            if "embed_tokens" in name:
                tensors[name] *= embedding_scale
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}), encoding="utf-8")
    return folder


def _random_tensor(name: str, shape: torch.Size, rng: np.random.Generator) -> torch.Tensor:
    if len(shape) == 1:
        return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, dtype=torch.bfloat16)
    # Drawing billions of values is slow, so a run whose length is prime is repeated instead.
    run = torch.from_numpy(rng.standard_normal(1_000_003, np.float32) * 0.02).to(torch.bfloat16)
    return run.repeat(math.ceil(shape.numel() / len(run)))[: shape.numel()].view(shape)


def _random_mxfp4(name: str, shape: torch.Size, rng: np.random.Generator) -> dict[str, Any]:
    """In place of a stack of experts, which is input-major."""
    runs = shape[0], shape[2], shape[1] // 32
    blocks = np.resize(rng.integers(0, 256, 1_000_003, np.uint8), (*runs, 16))
    scales = torch.full(runs, 120, dtype=torch.uint8)
    return {f"{name}_blocks": torch.from_numpy(blocks), f"{name}_scales": scales}


def _pieces(size: int) -> list[str]:
    """Bytes, and then words that only a model can produce."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    return [*alphabet, *(f"Ġw{index}" for index in range(size - len(alphabet)))]


def _write_tokenizer(folder: Path, size: int) -> None:
    pieces = [*_pieces(size - 1), "Ġw"]  # llama.cpp insists on a merge
    tokenizer = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ġ", "w")])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")


def random_q4_k_m(config: dict[str, Any], path: Path, only: str | None = None) -> Path:
    """A GGUF file of random blocks, with the types that `llama-quantize` gives each tensor, or
    `only` that type."""
    if path.exists():
        return path
    width, inner, layers = (config[key] for key in _SIZES)
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    writer, size = llama_cpp.gguf_writer(path.with_suffix(".part"), config), config["vocab_size"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*_pieces(size - 1), "Ġw"])
    writer.add_token_types([gguf.TokenType.NORMAL] * size)
    writer.add_token_merges(["Ġ w"])

    def add(name: str, outputs: int, inputs: int, kind: str = "Q4_K") -> None:
        kind = only or kind
        row_bytes = inputs // GGUF[kind].weights * GGUF[kind].size
        blocks = np.resize(_random_rows(kind, inputs), (outputs, row_bytes))
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])

    add("token_embd", size, width)
    add("output", size, width, "Q6_K")
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for i in range(layers):
        is_finer = i < layers // 8 or i >= 7 * layers // 8 or (i - layers // 8) % 3 == 2
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{i}.{name}.weight", np.ones(width, np.float32))
        outputs = {"attn_q": width, "attn_k": keys, "attn_output": width}
        for name, count in (outputs | {"ffn_gate": inner, "ffn_up": inner}).items():
            add(f"blk.{i}.{name}", count, width)
        add(f"blk.{i}.attn_v", keys, width, "Q6_K" if is_finer else "Q4_K")
        add(f"blk.{i}.ffn_down", width, inner, "Q6_K" if is_finer else "Q4_K")
    return llama_cpp.finish(writer, path)


@functools.cache
def _random_rows(kind: str, inputs: int) -> np.ndarray:
    return random_weight(GGUF[kind], 61, inputs).blocks
