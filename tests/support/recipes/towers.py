"""The Gemmas, Mistral 3 and the Qwens, with images."""

from dataclasses import replace

import torch

from tests.support import vocabularies
from tests.support.recipes import hybrids
from tests.support.recipes.gemma4_and_gpt_oss import GEMMA4_EXPERTS, GEMMA4_SMALL

_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 25,
}
_COLOURS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28]}
_PIXELS = _COLOURS | {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
_AXES = {
    "head_dim": 24,
    "rope_theta": 100.0,  # so that the slowest pairs, too, turn within an image
    "rope_scaling": {"rope_type": "default", "mrope_section": [5, 4, 3], "mrope_interleaved": True},
}
_GEMMA4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "image_token": "<|image|>",
}
_GEMMA4_WORDS = replace(
    vocabularies.GEMMA3,
    special=[*vocabularies.GEMMA3.special[:5], "<|video|>", *_GEMMA4_TOKENS.values()],
    template=vocabularies.GEMMA3.template.replace("<start_of_image>", "<|image|>"),
    named=(("pad_token", "<pad>"), *_GEMMA4_TOKENS.items()),
)


def _gemma3(text, token_id):
    """An image's 25 tokens outnumber the window, and most of the tests' images get crops."""
    text = text | hybrids.GEMMA3
    config = {
        "model_type": "gemma3",
        "mm_tokens_per_image": 25,
        "boi_token_index": token_id("<start_of_image>"),
        "eoi_token_index": token_id("<end_of_image>"),
        "image_token_index": token_id("<image_soft_token>"),
        "text_config": text,
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 40,
            "intermediate_size": 56,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "patch_size": 4,
            "image_size": 40,
            "vision_use_head": False,
        },
    }
    crops = {
        "do_pan_and_scan": True,
        "pan_and_scan_max_num_crops": 2,
        "pan_and_scan_min_crop_size": 14,
        "pan_and_scan_min_ratio_to_activate": 1.1,
    }
    return config, _COLOURS | crops | {"size": {"height": 40, "width": 40}}


def _gemma4_of(model_type, text, tower, token_id):
    """An image takes up to 70 tokens, the least that there is a setting for, of 6 pixels a side."""
    squares = {"patch_size": 2, "pooling_kernel_size": 3}
    own = {"model_type": f"{model_type}_text", "pad_token_id": token_id("<pad>")}
    config = {
        "model_type": model_type,
        "image_token_id": token_id("<|image|>"),
        "text_config": text | own | {"vocab_size_per_layer_input": text["vocab_size"]},
        "vision_config": tower | squares | {"model_type": f"{model_type}_vision"},
    }
    pixels = {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    return config, pixels | squares | {"max_soft_tokens": 70}


def _gemma4(text, token_id):
    """The smaller models' causal text, per-layer inputs and clips, and the larger ones' scales."""
    tower = {
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 20,
        "position_embedding_size": 840,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "use_clipped_linears": True,
        "standardize": True,
    }
    return _gemma4_of("gemma4", text | GEMMA4_SMALL, tower, token_id)


def _gemma4_unified(text, token_id):
    """By default an image's tokens attend both ways, and they outnumber the window. What they
    become in a global layer counts only if another layer follows."""
    text = text | {
        key: value
        for key, value in GEMMA4_EXPERTS.items()
        if "expert" not in key and "moe" not in key
    }
    text |= {"num_hidden_layers": 3, "layer_types": [*text["layer_types"], "full_attention"]}
    tower = {"mm_embed_dim": 520, "output_proj_dims": 520, "mm_posemb_size": 280}
    return _gemma4_of("gemma4_unified", text, tower, token_id)


def _mistral3(text, token_id):
    """Some of the tests' images are shrunk, and the longest edge is not whole tiles."""
    config = {
        "model_type": "mistral3",
        "image_token_index": token_id("[IMG]"),
        "spatial_merge_size": 2,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text | {"model_type": "mistral", "head_dim": 20, "sliding_window": None},
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": 40,
            "intermediate_size": 56,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "head_dim": 20,
            "hidden_act": "silu",
            "patch_size": 4,
            "image_size": 48,
            "rope_theta": 100.0,
        },
    }
    return config, _COLOURS | {"patch_size": 4, "size": {"longest_edge": 44}}


def _qwen(model_type, text, token_id, taps=(), bounds=None):
    """Images take 4 to 32 tokens, so that the tests' own are enlarged, kept and shrunk."""
    tower = {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": list(taps)}
    config = {
        "model_type": model_type,
        "image_token_id": token_id("<|image_pad|>"),
        "video_token_id": token_id("<|video_pad|>"),
        "vision_start_token_id": token_id("<|vision_start|>"),
        "vision_end_token_id": token_id("<|vision_end|>"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": _TOWER | tower | {"model_type": model_type},
    }
    return config, _PIXELS | (bounds or {"size": {"shortest_edge": 256, "longest_edge": 2048}})


def _qwen2_5_vl(text, token_id):
    """As published, with no text section. The edges of the tests' images cut its windows."""
    config, pixels = _qwen("qwen2_5_vl", text, token_id)
    tower = config["vision_config"]
    del config["text_config"], tower["num_position_embeddings"], tower["deepstack_visual_indexes"]
    tower |= {"hidden_act": "silu", "window_size": 24, "fullatt_block_indexes": [1]}
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 3, 2]}}
    return text | rope | config, pixels


def _qwen3_vl(text, token_id):
    own = _AXES | {"model_type": "qwen3_vl_text", "num_hidden_layers": 3, "attention_bias": True}
    return _qwen("qwen3_vl", text | own, token_id, taps=[0, 1])


def _qwen3_vl_moe(text, token_id):
    """Its image settings are spelled the older way."""
    own = _AXES | {
        "model_type": "qwen3_vl_moe_text",
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [0],
    }
    bounds = {"min_pixels": 256, "max_pixels": 2048}
    return _qwen("qwen3_vl_moe", text | own, token_id, taps=[1], bounds=bounds)


def _qwen3_5(text, token_id):
    smaller = {"num_hidden_layers": 2, "linear_value_head_dim": 10}
    return _qwen("qwen3_5", text | hybrids.QWEN3_5 | smaller, token_id)


def _qwen3_5_moe(text, token_id):
    return _qwen("qwen3_5_moe", text | hybrids.QWEN3_5_MOE, token_id)


RECIPES = {
    "gemma3": (_gemma3, vocabularies.GEMMA3, torch.bfloat16),
    "gemma4": (_gemma4, _GEMMA4_WORDS, torch.bfloat16),
    "gemma4_unified": (_gemma4_unified, _GEMMA4_WORDS, torch.bfloat16),
    "mistral3": (_mistral3, vocabularies.MISTRAL3, torch.bfloat16),
    "qwen2_5_vl": (_qwen2_5_vl, vocabularies.QWEN2_5_VL, torch.bfloat16),
    "qwen3_5": (_qwen3_5, vocabularies.QWEN3_5, torch.bfloat16),
    "qwen3_5_moe": (_qwen3_5_moe, vocabularies.QWEN3_5, torch.bfloat16),
    "qwen3_vl": (_qwen3_vl, vocabularies.QWEN3, torch.bfloat16),
    "qwen3_vl_moe": (_qwen3_vl_moe, vocabularies.QWEN3, torch.bfloat16),
}
