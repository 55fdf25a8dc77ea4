"""Each feature counts: with it switched off, on our side only, the reference no longer agrees."""

import functools

import pytest
import torch
import transformers

from samebits import LLM, SamplingParams
from tests.support import conformance
from tests.support.checkpoints import (
    MODELS,
    VISION_MODELS,
    drop_tensors,
    edit_tensors,
    edited_copy,
    make_checkpoint,
    model_class,
    write_json,
)
from tests.support.reference import Reference

_NO_SCALING = {"rope_scaling": {"rope_type": "default"}}


def text(**changes):
    return {"text_config": changes}


SETTINGS = [
    ("llama", _NO_SCALING),
    ("llama", {"rope_scaling": {"high_freq_factor": 1.0}}),
    ("llama", {"rope_theta": 12000}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen2", {"sliding_window": 22}),
    ("qwen2", {"max_window_layers": 0}),
    ("llama4_text", {"num_experts_per_tok": 1}),
    ("llama4_text", {"use_qk_norm": True}),
    ("llama4", text(**_NO_SCALING)),
    ("llama4", text(use_qk_norm=False)),
    ("llama4", text(attn_temperature_tuning=False)),
    ("llama4", text(floor_scale=25)),
    ("llama4", text(attention_chunk_size=None)),
    ("llama4", text(no_rope_layers=[1] * 4, layer_types=["chunked_attention"] * 3 + ["full"])),
    ("llama4", text(layer_types=["chunked_attention"] * 4)),
    ("llama4", {"vision_config": {"rope_theta": 100}}),
    ("mllama", text(**_NO_SCALING)),
    ("mllama", {"vision_config": {"intermediate_layers_indices": [2, 1]}}),
    ("idefics3", {"vision_config": {"layer_norm_eps": 0.1}}),
]
TENSORS = [
    ("qwen2", "k_proj.bias"),
    ("llama4", "shared_expert.down_proj"),
    ("llama4", "experts.down_proj"),
    ("llama4", "class_embedding"),
    ("llama4", "positional_embedding_vlm"),
    ("mllama", "cross_attn_attn_gate"),
    ("mllama", "cross_attn_mlp_gate"),
    ("mllama", "k_norm"),
    ("mllama", "class_embedding"),
    ("mllama", "pre_tile_positional_embedding.gate"),
    ("mllama", "post_tile_positional_embedding.gate"),
    ("mllama", "gated_positional_embedding.gate"),
    ("mllama", "gate_attn"),
    ("mllama", "gate_ffn"),
    ("idefics3", "position_embedding"),
    ("idefics3", "patch_embedding.bias"),
]


@pytest.fixture(scope="module")
def reference(tiny):
    return functools.cache(lambda name: Reference(tiny(name)))


def assert_disagrees(checkpoint, reference):
    with pytest.raises(AssertionError):
        conformance.check_truth(checkpoint, reference, count=3)


@pytest.mark.parametrize(("name", "changes"), SETTINGS, ids=str)
def test_each_setting_counts(tiny, reference, tmp_path, name, changes):
    assert_disagrees(edited_copy(tiny(name), tmp_path / name, config=changes), reference(name))


def test_the_last_global_vision_layer_counts(tiny, reference, tmp_path):
    fewer = {"vision_config": {"num_global_layers": 1}}
    folder = edited_copy(tiny("mllama"), tmp_path / "model", config=fewer)
    assert_disagrees(drop_tensors(folder, "global_transformer.layers.1."), reference("mllama"))


@pytest.mark.parametrize(("name", "part"), TENSORS)
def test_each_tensor_counts(tiny, reference, tmp_path, name, part):
    def silence(tensors):
        neutral = torch.ones_like if part == "k_norm" else torch.zeros_like
        tensors |= {key: neutral(value) for key, value in tensors.items() if part in key}

    assert_disagrees(
        edit_tensors(edited_copy(tiny(name), tmp_path / name), silence), reference(name)
    )


@pytest.mark.parametrize("corrected", ["taps", "blind_rows"])
def test_mllama_follows_meta_on_both_points(tiny, corrected):
    assert_disagrees(tiny("mllama"), Reference(tiny("mllama"), follow_meta=[corrected]))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": None, "num_key_value_heads": 6, "head_dim": None},  # Llama 2
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ],
    ids=str,
)
def test_llama_variants_match_the_reference(tmp_path, changes):
    checkpoint = make_checkpoint("llama", tmp_path, **changes)
    conformance.check_truth(checkpoint, Reference(checkpoint))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama4", {"max_patches": 2}),
        ("llama4", {"resize_to_max_canvas": True}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 32}}),
    ],
    ids=str,
)
def test_image_settings_match_the_reference(tiny, name, settings):
    reference = Reference(tiny(name), **settings)
    conformance.check_truth(tiny(name), reference, count=3, mm_processor_kwargs=settings)


@pytest.mark.parametrize("name", MODELS)
def test_the_transformers_5_layout_gives_the_same_bits(tiny, llms, tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(tiny(name))
    dtype = "auto" if name.startswith("gemma") else torch.float32  # its scale has the stored type
    model = model_class(config).from_pretrained(tiny(name), dtype=dtype)
    model.save_pretrained(tmp_path, save_original_format=False)
    transformers.AutoTokenizer.from_pretrained(tiny(name)).save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert (tmp_path / "chat_template.jinja").exists()
    if name in VISION_MODELS:
        settings = transformers.ImageProcessingMixin.get_image_processor_dict(tiny(name))[0]
        write_json(tmp_path / "processor_config.json", {"image_processor": settings})
    chat, params = conformance.conversations(name in VISION_MODELS)[1], SamplingParams(max_tokens=9)
    with LLM(tmp_path, device="cpu") as llm:
        assert llm.chat(chat, params)[0].outputs == llms(name).chat(chat, params)[0].outputs
