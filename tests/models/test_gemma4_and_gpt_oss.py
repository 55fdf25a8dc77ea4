"""The traps of Gemma 4's text and of gpt-oss, each planted on our side only."""

import functools

import pytest
import torch

from samebits import LLM, CheckpointError, LoRARequest, SamplingParams
from samebits.checkpoint.config import Config
from samebits.device.cpu.backend import CpuBackend
from samebits.families import find_architecture
from tests.support import conformance
from tests.support.adapters import make_adapter
from tests.support.checkpoints import edit_tensors, edited_copy
from tests.support.recipes.gemma4_and_gpt_oss import GEMMA4_SMALL, GPT_OSS
from tests.support.reference import Reference

_SIZES = {"vocab_size": 99, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 4}
_SIZES |= {"num_hidden_layers": 4, "max_position_embeddings": 128}
_GREEDY = SamplingParams(temperature=0, max_tokens=4)


@pytest.fixture(scope="module")
def reference(tiny):
    return functools.cache(lambda name: Reference(tiny(name)))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4_text", {"final_logit_softcapping": 5.1}),
        ("gemma4_text", {"sliding_window": 20}),
        ("gemma4_text", {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.3}}}),
        ("gemma4_moe", {"top_k_experts": 2}),
        ("gpt_oss", {"rope_scaling": {"truncate": True}}),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
    ids=str,
)
def test_each_setting_counts(tiny, reference, tmp_path, name, changes):
    changed = edited_copy(tiny(name), tmp_path / name, config=changes)
    conformance.assert_disagrees(changed, reference(name))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gemma4_text", "layer_scalar"),
        ("gemma4_text", "embed_tokens_per_layer"),
        ("gemma4_text", "per_layer_model_projection"),
        ("gemma4_moe", "per_expert_scale"),
        ("gemma4_moe", "router.scale"),
        ("gpt_oss", "sinks"),
        ("gpt_oss", "router.bias"),
        ("gpt_oss", "down_proj_bias"),
    ],
)
def test_each_tensor_counts(tiny, reference, tmp_path, name, part):
    def level(tensors):
        tensors |= {key: torch.ones_like(value) for key, value in tensors.items() if part in key}

    changed = edit_tensors(edited_copy(tiny(name), tmp_path / name), level)
    conformance.assert_disagrees(changed, reference(name))


def test_the_tests_of_gpt_oss_reach_its_clamp(tiny):
    unclamped = Reference(tiny("gpt_oss"))
    for layer in unclamped.model.model.layers:
        layer.mlp.experts.limit = 1e9
    conformance.assert_disagrees(tiny("gpt_oss"), unclamped)


def test_a_prompt_skips_the_layers_that_borrow_keys(llms, monkeypatch):
    rows, attend = [], CpuBackend.attend

    def counting(self, queries, *rest):
        rows.append(len(queries))
        return attend(self, queries, *rest)

    llm = llms("gemma4_text")
    monkeypatch.setattr(CpuBackend, "attend", counting)
    llm.generate({"prompt_token_ids": list(range(57, 0, -1))}, SamplingParams(max_tokens=1))
    assert rows == [57, 1, 1, 1]


def test_borrowing_layers_may_hold_and_adapt_keys_of_their_own(tiny, llms, tmp_path):
    """As the published checkpoints do, and adapters from the first transformers to run them."""

    def add_keys(tensors):
        for name in [n for n in tensors if "layers.0.self_attn." in n and ".q_" not in n]:
            tensors.setdefault(name.replace("layers.0", "layers.2"), tensors[name].clone())

    fuller = edit_tensors(edited_copy(tiny("gemma4_text"), tmp_path / "model"), add_keys)
    plain = make_adapter(tiny("gemma4_text"), tmp_path / "plain")
    older = edit_tensors(edited_copy(plain, tmp_path / "older"), add_keys)
    with LLM(fuller, device="cpu") as llm:
        ours = llm.generate("Hi", _GREEDY, lora_request=LoRARequest("a", 1, str(older)))
    lora = LoRARequest("a", 1, str(plain))
    assert (
        ours[0].outputs == llms("gemma4_text").generate("Hi", _GREEDY, lora_request=lora)[0].outputs
    )


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (GEMMA4_SMALL, {"use_bidirectional_attention": "all"}),
        (GEMMA4_SMALL, {"hidden_activation": "relu"}),
        (GEMMA4_SMALL, {"num_kv_shared_layers": 3}),
        (GEMMA4_SMALL, {"num_kv_shared_layers": -1}),
        (GEMMA4_SMALL, {"vocab_size_per_layer_input": 98}),
        (GEMMA4_SMALL, {"per_layer_config": {"1": {"head_dim": 8}}}),
        (GEMMA4_SMALL, {"per_layer_config": {n: {"sliding_window": 8} for n in "13"}}),
        (GPT_OSS, {"swiglu_limit": 8.0}),
        (GPT_OSS, {"swiglu_alpha": 1.0}),
        (GPT_OSS, {"num_experts_per_tok": 8}),
    ],
    ids=lambda each: each.get("model_type") or str(each),
)
def test_other_arithmetic_is_refused_from_the_config_alone(config, changes):
    find_architecture(Config(_SIZES | config, "config.json"))
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        find_architecture(Config(_SIZES | config | changes, "config.json"))
