"""Tiny random checkpoints in the published layout, made so that every feature shows in the logits.

No size is a multiple of a vector's width, every tensor is random, attention is peaked, and the
chunk, the temperature's floor and rope's original length are different and small.
"""

import json
import math
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import vocabularies

TEXT_MODELS = ("llama", "qwen2", "llama4_text")
VISION_MODELS = ("mllama", "llama4", "idefics3")
MODELS = TEXT_MODELS + VISION_MODELS

_TEXT = {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 0,
}
_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LLAMA4 = _TEXT | {
    "model_type": "llama4_text",
    "num_hidden_layers": 4,
    "head_dim": 20,
    "intermediate_size": 40,
    "intermediate_size_mlp": 104,
    "num_local_experts": 5,
    "attention_chunk_size": 16,
    "floor_scale": 24,
    "attn_scale": 0.5,
    "no_rope_layers": [],
}
_VISION = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "patch_size": 4}
_PIXELS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28]}


def _llama(text, _):
    return text | {"model_type": "llama", "head_dim": 24, "rope_scaling": _ROPE}, None


def _qwen2(text, _):
    window = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    padded = {"vocab_size": text["vocab_size"] + 19, "tie_word_embeddings": True}
    return text | window | padded | {"model_type": "qwen2", "rms_norm_eps": 1e-6}, None


def _llama4_text(text, _):
    """Maverick's pattern: experts in every other layer, and no qk-norm."""
    pattern = {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2}
    return text | _LLAMA4 | pattern, None


def _llama4(text, token_id):
    """Scout's pattern."""
    rope = _ROPE | {"factor": 16.0, "high_freq_factor": 1.0}
    widths = ("projector_input_dim", "projector_output_dim", "vision_output_dim")
    vision = _VISION | dict.fromkeys(widths, 48) | {"intermediate_size": 160, "rope_theta": 10000}
    config = {
        "model_type": "llama4",
        "boi_token_index": token_id("<|image_start|>"),
        "eoi_token_index": token_id("<|image_end|>"),
        "image_token_index": token_id("<|patch|>"),
        "text_config": text | _LLAMA4 | {"rope_scaling": rope, "num_experts_per_tok": 1},
        "vision_config": vision | {"image_size": 24, "num_attention_heads": 2},
    }
    return config, _PIXELS | {"size": {"height": 24, "width": 24}, "max_patches": 6}


def _mllama(text, token_id):
    image = token_id("<|image|>")
    layers = {"num_hidden_layers": 4, "cross_attention_layers": [1, 3], "vocab_size": image}
    depth = {"num_hidden_layers": 3, "num_global_layers": 2, "intermediate_layers_indices": [1, 2]}
    config = {
        "model_type": "mllama",
        "image_token_index": image,
        "text_config": text | layers | {"rope_scaling": _ROPE},
        "vision_config": _VISION
        | depth
        | {"image_size": 16, "attention_heads": 2, "max_num_tiles": 4, "vision_output_dim": 120},
    }
    return config, _PIXELS | {"size": {"height": 16, "width": 16}, "max_image_tiles": 4}


def _idefics3(text, token_id):
    config = {
        "model_type": "idefics3",
        "image_token_id": token_id("<image>"),
        "scale_factor": 2,
        "pad_token_id": None,
        "tie_word_embeddings": False,
        "text_config": text | {"model_type": "llama"},
        "vision_config": _VISION | {"image_size": 16, "num_attention_heads": 2},
    }
    return config, _PIXELS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}


_RECIPES = {
    "llama": (_llama, vocabularies.LLAMA3, torch.bfloat16),
    "qwen2": (_qwen2, vocabularies.QWEN2, torch.float16),
    "llama4_text": (_llama4_text, vocabularies.LLAMA4, torch.bfloat16),
    "mllama": (_mllama, vocabularies.MLLAMA, torch.bfloat16),
    "llama4": (_llama4, vocabularies.LLAMA4, torch.bfloat16),
    "idefics3": (_idefics3, vocabularies.IDEFICS3, torch.float32),
}


def model_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def make_checkpoint(name, folder, **changes):
    """`changes` are merged into the text config before the weights are made."""
    recipe, vocabulary, dtype = _RECIPES[name]
    tokenizer = vocabulary.build()
    sizes = {
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": tokenizer.token_to_id(vocabulary.eos),
    }
    config, preprocessor = recipe(_TEXT | sizes, tokenizer.token_to_id)
    config.get("text_config", config).update(changes)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)

    loaded = transformers.AutoConfig.from_pretrained(folder)
    model = model_class(loaded).from_config(loaded)
    _randomise(model, dtype)
    model.save_pretrained(folder, max_shard_size="200KB" if name == "llama" else "1GB")
    write_json(folder / "config.json", config)  # transformers has just rewritten it in its layout
    write_json(folder / "generation_config.json", {"eos_token_id": sizes["eos_token_id"]})
    vocabulary.save(folder, tokenizer)
    if preprocessor:
        write_json(folder / "preprocessor_config.json", preprocessor)
    return folder


@torch.no_grad()
def _randomise(model, dtype):
    generator = torch.Generator().manual_seed(0)
    tied = model.config.get_text_config().tie_word_embeddings
    for name, tensor in sorted(model.named_parameters()):
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.numel() == 1:  # a gate
            tensor.copy_(0.5 + 0.15 * noise)
        elif tensor.ndim == 1:
            tensor.copy_(1 + 0.2 * noise if "norm" in name and "bias" not in name else 0.3 * noise)
        elif "embed" in name and "patch" not in name:
            tensor.copy_(noise * (0.2 if tied else 0.7))
        else:
            inputs = tensor.shape[1] if "experts" in name else tensor[0].numel()
            gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "lm_head")) else 1.0
            tensor.copy_(noise * gain / math.sqrt(inputs))
        tensor.data = tensor.data.to(dtype)


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def edited_copy(source, folder, **files):
    """A copy in which, for example, `config={"a": 1}` is merged into config.json, at any depth."""

    def merged(old, new):
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {key: merged(old.get(key), value) for key, value in new.items()}

    shutil.copytree(source, folder)
    for name, changes in files.items():
        path = folder / f"{name}.json"
        write_json(path, merged(json.loads(path.read_bytes()) if path.exists() else {}, changes))
    return folder


def edit_tensors(folder, edit):
    """Call `edit` on each shard's dict of tensors, and store what it leaves."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        edit(tensors)
        save_file(tensors, path, {"format": "pt"})
    return folder
