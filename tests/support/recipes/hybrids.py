"""Text models whose layers differ in what they remember: Gemma 3 and Qwen3.5."""

import torch

from tests.support import vocabularies

GEMMA3 = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 20,
    "query_pre_attn_scalar": 13,
    "sliding_window": 19,
    "sliding_window_pattern": 2,
    "rope_theta": 30000.0,
    "rope_local_base_freq": 200.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 70,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.35,
        "mrope_section": [3, 2, 2],
        "mrope_interleaved": True,
    },
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "linear_value_head_dim": 10,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}


def _recipe(own):
    return lambda text, _: (text | own, None)


RECIPES = {
    "gemma3_text": (_recipe(GEMMA3), vocabularies.GEMMA3, torch.bfloat16),
    "qwen3_5_text": (_recipe(QWEN3_5), vocabularies.QWEN3_5, torch.bfloat16),
    "qwen3_5_moe_text": (_recipe(QWEN3_5_MOE), vocabularies.QWEN3_5, torch.bfloat16),
}
