"""The Llamas, Qwen2 and SmolVLM."""

import torch

from tests.support import vocabularies

_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LLAMA4 = {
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


RECIPES = {
    "llama": (_llama, vocabularies.LLAMA3, torch.bfloat16),
    "qwen2": (_qwen2, vocabularies.QWEN2, torch.float16),
    "llama4_text": (_llama4_text, vocabularies.LLAMA4, torch.bfloat16),
    "mllama": (_mllama, vocabularies.MLLAMA, torch.bfloat16),
    "llama4": (_llama4, vocabularies.LLAMA4, torch.bfloat16),
    "idefics3": (_idefics3, vocabularies.IDEFICS3, torch.float32),
}
