import functools

import pytest
import torch

from tests.support.adapters import make_adapter

_TABLES = ["embed_tokens", "lm_head"]
_SOME = ["q_proj", "v_proj", "up_proj"]

KINDS = {
    "plain": ("llama", {}),
    "rank 1, few layers": ("llama", {"r": 1, "target_modules": _SOME, "layers_to_transform": [1]}),
    "rank 70, rsLoRA": ("llama", {"r": 70, "use_rslora": True, "dtype": torch.bfloat16}),
    "patterns": (
        "llama",
        {"rank_pattern": {"k_proj": 2, r"1\.mlp\..*": 9}, "alpha_pattern": {"0.mlp.up_proj": 20}},
    ),
    "DoRA": ("llama", {"use_dora": True}),
    "tables": ("llama", {"target_modules": _TABLES + _SOME}),
    "saved modules": ("llama", {"modules_to_save": [*_TABLES, "input_layernorm"]}),
    "added tokens": ("llama", {"adds_tokens": True, "modules_to_save": _TABLES}),
    "DoRA tables, added tokens": (
        "llama",
        {"adds_tokens": True, "use_dora": True, "target_modules": _TABLES + _SOME},
    ),
    "trained tokens": ("llama", {"adds_tokens": True, "trainable_token_indices": [70, 5, 385]}),
    "biases, tied tables": ("qwen2", {"bias": "all", "target_modules": _TABLES + _SOME}),
    "tied, embeddings saved": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "tied, head saved": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "tie kept": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tie kept by LoRA": ("qwen2", {"target_modules": _TABLES, "ensure_weight_tying": True}),
    "tied, trained tokens": ("qwen2", {"trainable_token_indices": [70, 5]}),
    "scaled embeddings": ("gemma3_text", {"target_modules": ["embed_tokens", *_SOME]}),
    "borrowed keys, capped logits": ("gemma4_text", {"use_dora": True}),
    "sinks": ("gpt_oss", {"target_modules": ["q_proj", "v_proj", "o_proj"]}),
    "recurrent, DoRA": ("qwen3_5_text", {"use_dora": True}),
    "paired channels": ("llama4_text", {"target_modules": ["q_proj", "k_proj", "down_proj"]}),
    "cross-attention": ("mllama", {}),
    "projector saved": ("mllama", {"modules_to_save": ["multi_modal_projector"], "r": 3}),
    "tower": ("idefics3", {"use_dora": True}),
    "merged patches": ("mistral3", {"use_dora": True}),
    "windowed tower": ("qwen2_5_vl", {}),
}


@pytest.fixture(scope="session")
def adapter(tiny, tmp_path_factory):
    """`adapter(kind, seed)` is an adapter's folder. Copy it before changing it."""

    @functools.cache
    def folder(kind, seed=0):
        base, options = KINDS[kind]
        return make_adapter(tiny(base), tmp_path_factory.mktemp("adapter"), seed=seed, **options)

    return folder
