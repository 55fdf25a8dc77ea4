"""Mistral, Qwen3 and SmolLM3."""

import torch

from tests.support import vocabularies

_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 21}


def _mistral(text, _):
    """Ministral 3, which has all that the others have."""
    rope = _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.4}
    own = {"model_type": "ministral3", "head_dim": 20, "sliding_window": 37}
    return text | own | {"rope_parameters": rope | {"rope_theta": 10000.0}}, None


def _qwen3(text, _):
    own = {"model_type": "qwen3", "head_dim": 20, "attention_bias": True, "max_window_layers": 1}
    return text | own | _WINDOW | {"rope_scaling": _YARN, "tie_word_embeddings": True}, None


def _qwen3_moe(text, _):
    own = {"model_type": "qwen3_moe", "head_dim": 20, "num_hidden_layers": 3}
    experts = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    return text | own | experts | {"norm_topk_prob": True, "mlp_only_layers": [1]}, None


def _smollm3(text, _):
    own = {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}
    return text | own | _WINDOW | {"attention_bias": True, "mlp_bias": True}, None


RECIPES = {
    "mistral": (_mistral, vocabularies.MISTRAL, torch.bfloat16),
    "qwen3": (_qwen3, vocabularies.QWEN3, torch.bfloat16),
    "qwen3_moe": (_qwen3_moe, vocabularies.QWEN3, torch.bfloat16),
    "smollm3": (_smollm3, vocabularies.QWEN3, torch.bfloat16),
}
