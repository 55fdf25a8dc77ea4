"""The GGUF files of the families after Llama and Qwen2, whose conversions we undo."""

import json
import re

import numpy as np
import pytest

from samebits import LLM, CheckpointError, SamplingParams
from tests.support import conformance
from tests.support.checkpoints import edit_tensors, edited_copy, make_checkpoint
from tests.support.gguf_files import GgufModel, convert
from tests.support.reference import Reference
from tests.support.seams import open_source

YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
NO_WINDOW = {"sliding_window": None}
UNFILTERED = {"top_k": -1, "top_p": 1}  # a file without sampling keys would take its family's
SCORED = SamplingParams(
    temperature=1, seed=1, max_tokens=4, prompt_logprobs=2, logprobs=2, **UNFILTERED
)


def answer(model):
    with LLM(model, device="cpu") as llm:
        (result,) = llm.chat(conformance.conversations(False)[1], SCORED)
    return result.prompt_logprobs, result.outputs


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", NO_WINDOW),
        ("mistral", NO_WINDOW | {"model_type": "mistral", "rope_parameters": YARN}),
        ("qwen3", NO_WINDOW | {"rope_scaling": YARN | {"beta_fast": 4.0}}),
        ("qwen3_moe", {"mlp_only_layers": []}),
        ("smollm3", NO_WINDOW | {"num_hidden_layers": 4, "no_rope_layers": None}),
        ("gemma3_text", {"query_pre_attn_scalar": 20}),
        ("gemma4_text", {}),
        ("gemma4_moe", {}),
        ("gpt_oss", {}),
    ],
    ids=str,
)
def test_sixteen_bits_give_the_originals_bits(tmp_path, name, changes):
    folder = make_checkpoint(name, tmp_path / "original", **changes)
    assert answer(convert(folder, lambda _: "BF16").write(tmp_path / "a.gguf")) == answer(folder)


@pytest.mark.parametrize(
    ("name", "architecture"), [("qwen3_vl", "qwen3vl"), ("qwen3_vl_moe", "qwen3vlmoe")]
)
def test_the_text_of_qwen3_vl_gives_the_originals_bits(tmp_path, name, architecture):
    def text_alone(tensors):
        for key in list(tensors):
            tensor, own = tensors.pop(key), key.replace("language_model.", "")
            if ".experts." in key:  # the converter takes them input-major
                tensors[own] = tensor.transpose(1, 2).contiguous()
            elif ".visual." not in key:
                tensors[own] = tensor

    folder = make_checkpoint(name, tmp_path / "original", mlp_only_layers=[])
    config = json.loads((folder / "config.json").read_bytes())["text_config"]
    text = edited_copy(folder, tmp_path / "text", config=config | {"model_type": name})
    model = convert(edit_tensors(text, text_alone), lambda _: "BF16")
    model.keys[f"{architecture}.n_deepstack_layers"] = 2
    assert answer(model.write(tmp_path / "a.gguf")) == answer(folder)


@pytest.fixture(scope="module", params=["qwen3_5_text", "qwen3_5_moe_text"])
def qwen35(request, tmp_path_factory):
    """Quantised, with three value heads to a key head. Blocks span heads."""
    root = tmp_path_factory.mktemp("qwen35")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    sizes |= {"linear_num_value_heads": 6, "linear_value_head_dim": 16}
    if "moe" in request.param:
        sizes |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    folder = make_checkpoint(request.param, root / "original", **sizes)
    return convert(folder, lambda _: "Q8_0", root / "twin"), root / "twin"


def test_qwen35_matches_the_reference(qwen35, tmp_path):
    model, twin = qwen35
    conformance.check_truth(model.write(tmp_path / "a.gguf"), Reference(twin), max_tokens=4)
    conformance.check_invariance(tmp_path / "a.gguf", trials=1, variants=[{}])


def test_reordered_columns_of_floats_match_the_reference(tiny, tmp_path):
    file = convert(tiny("qwen3_5_text"), lambda _: "BF16").write(tmp_path / "a.gguf")
    conformance.check_truth(file, Reference(tiny("qwen3_5_text")), count=1, max_tokens=4)


def test_joined_tensors_and_a_drafting_layer_change_nothing(qwen35, tmp_path):
    model = qwen35[0]
    keys, tensors, prefix = (
        dict(model.keys),
        dict(model.tensors),
        model.keys["general.architecture"],
    )
    for first, second, joined in [
        ("attn_qkv", "attn_gate", "attn_qkv_gate"),
        ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
        ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"),
    ]:
        if f"blk.0.{first}.weight" in tensors:
            halves = [tensors.pop(f"blk.0.{half}.weight")[0] for half in (first, second)]
            tensors[f"blk.0.{joined}.weight"] = np.concatenate(halves, axis=-2), "Q8_0"
    layers = keys[f"{prefix}.block_count"]
    keys |= {f"{prefix}.block_count": layers + 1, f"{prefix}.nextn_predict_layers": 1}
    tensors[f"blk.{layers}.nextn.enorm.weight"] = np.ones(64, np.float32), "F32"
    newer = GgufModel(keys, tensors).write(tmp_path / "newer.gguf")
    assert answer(newer) == answer(model.write(tmp_path / "older.gguf"))


def test_gemmas_unrecorded_settings_are_those_of_the_published_models(tiny, tmp_path):
    model = convert(tiny("gemma3_text"))
    for key in ("attention.sliding_window_pattern", "rope.freq_base_swa"):
        del model.keys[f"gemma3.{key}"]
    first = {name: each for name, each in model.tensors.items() if name.startswith("blk.0.")}
    for layer in range(62):
        model.tensors |= {name.replace("0", str(layer)): each for name, each in first.items()}
    model.keys["gemma3.block_count"] = 62
    config = open_source(model.write(tmp_path / "a.gguf"), None).read_json("config.json")
    assert config["layer_types"][:12] == (["sliding_attention"] * 5 + ["full_attention"]) * 2
    assert config["rope_parameters"]["sliding_attention"] == {"rope_theta": 10_000}
    assert config["query_pre_attn_scalar"] == 72 // 6


@pytest.mark.parametrize(
    ("ending", "other"),
    [
        (["<end_of_turn>"], "</s>"),
        (["<turn|>", "<|tool_response>"], "</s>"),
        (["<|return|>", "<|call|>", "<|endoftext|>"], "<|end|>"),
    ],
)
def test_what_ends_other_models_texts_may_end_nothing(tiny, tmp_path, ending, other):
    model = convert(tiny("gemma3_text"))
    tokens = model.keys["tokenizer.ggml.tokens"]
    tokens[-4:] = [*ending, other, "<a>", "<b>"][:4]
    source = open_source(model.write(tmp_path / "a.gguf"), None)
    ends = source.read_json("generation_config.json")["eos_token_id"]
    assert [tokens[each] for each in ends] == ["<eos>", *ending]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3_text", "gemma3.final_logit_softcapping", 30.0),
        ("gemma3_text", "gemma3.attention.sliding_window_pattern", [True]),
        ("gemma3_text", "gemma3.attention.causal", False),
        ("gemma4_text", "gemma4.feed_forward_length", [104]),
        ("gemma4_moe", "gemma4.attention.sliding_window_pattern", [False, True]),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 5.0),
        ("qwen3", "qwen3.rope.scaling.yarn_attn_factor", 0.5),
        ("qwen3", "qwen3.rope.scaling.yarn_ext_factor", 0.5),
        ("qwen3_5_text", "qwen35.ssm.group_count", 3),
        ("qwen3_5_text", "qwen35.nextn_predict_layers", -1),
    ],
    ids=str,
)
def test_an_unsupported_key_is_named(tiny, tmp_path, name, key, value):
    model = convert(tiny(name))
    model.keys[key] = value
    with pytest.raises(CheckpointError, match=re.escape(f"{key} is {value!r}, but")):
        LLM(model.write(tmp_path / "a.gguf"), device="cpu")


def test_a_decay_that_is_no_decay_is_named(tiny, tmp_path):
    model = convert(tiny("qwen3_5_text"))
    model.tensors["blk.0.ssm_a"] = np.ones(4, np.float32), "F32"
    with pytest.raises(CheckpointError, match=r"blk\.0\.ssm_a must not be positive"):
        LLM(model.write(tmp_path / "a.gguf"), device="cpu")
