"""Gemma 4's two kinds of text model, and gpt-oss."""

import torch

from tests.support import vocabularies

_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 20,
    "global_head_dim": 40,
    "sliding_window": 19,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 3000.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
}
GEMMA4_EXPERTS = _GEMMA4 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 24,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "head_dim": 20,
    "intermediate_size": 40,
    "sliding_window": 19,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
}


def _gemma4(own):
    return lambda text, _: (text | own | {"vocab_size_per_layer_input": text["vocab_size"]}, None)


_OWN_HEAD = {"tie_word_embeddings": False}  # or two random layers only repeat the last token
RECIPES = {
    "gemma4_text": (_gemma4(GEMMA4_SMALL), vocabularies.GEMMA3, torch.bfloat16),
    "gemma4_moe": (_gemma4(GEMMA4_EXPERTS | _OWN_HEAD), vocabularies.GEMMA3, torch.bfloat16),
    "gpt_oss": (lambda text, _: (text | GPT_OSS, None), vocabularies.QWEN2, torch.bfloat16),
}
