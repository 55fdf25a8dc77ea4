"""Each family's mmproj gives the answers of the checkpoint that it was converted from."""

import functools
import re

import gguf
import numpy as np
import pytest
import torch

from samebits import LLM, CheckpointError, SamplingParams
from samebits.checkpoint.gguf.container import read_header
from samebits.checkpoint.gguf.tensors import Wanted
from samebits.device.quantised.weight import Quantised
from samebits.families.qwen2_5_vl.gguf import Qwen25VlProjector
from tests.support import conformance
from tests.support.checkpoints import edit_tensors, edited_copy
from tests.support.gguf_files import GgufModel
from tests.support.mmproj_files import FAMILIES, convert_both, largest_gap, make_original, scored
from tests.support.pictures import noise, user

SHORT = SamplingParams(temperature=1, seed=1, max_tokens=4)
PICTURE = [user(noise(30, 20), "What is this?")]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """`converted(name)` is the original's folder, the model and its mmproj."""

    @functools.cache
    def convert(name):
        original = make_original(name, tmp_path_factory.mktemp(name) / "original")
        return original, *convert_both(original)

    return convert


def write(folder, model, projector):
    projector.write(folder / "mmproj-F32.gguf")
    return model.write(folder / "tiny.gguf")


def answers(file, chats, **settings):
    with LLM(file, device="cpu", **settings) as llm:
        return llm.chat(chats, SHORT)


def check_agrees(converted, name, folder):
    """With the original, and on text with the model alone."""
    (original, *both), settings = converted(name), {"mm_processor_kwargs": FAMILIES[name][2]}
    file = write(folder, *both)
    assert largest_gap(scored(file, **settings), scored(original, **settings)) < 1e-3
    texts = [*conformance.conversations(False), [user("Two", "parts")]]
    alone = answers(file, texts, mmproj="none")
    assert conformance.digests(answers(file, texts)) == conformance.digests(alone)


def test_gemma3(converted, tmp_path):
    check_agrees(converted, "gemma3", tmp_path)


def test_gemma3_needs_no_token_for_its_features(converted, tmp_path):
    """Google's vocabulary ends just before that token."""
    _, model, projector = converted("gemma3")
    keys, tensors = dict(model.keys), dict(model.tensors)
    assert keys["tokenizer.ggml.tokens"][-1] == "<image_soft_token>"
    table = tensors["token_embd.weight"][0]
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        keys[key] = keys[key][:-1]
    tensors["token_embd.weight"] = table[:-1], "F32"
    whole = write(tmp_path / "whole", model, projector)
    cut = write(tmp_path / "cut", GgufModel(keys, tensors), projector)
    (expected,), (found,) = (scored(file, [PICTURE], 1) for file in (whole, cut))
    pad = keys["tokenizer.ggml.tokens"].index("<pad>")
    ids = [pad if id_ == len(table) - 1 else id_ for id_ in expected.prompt_token_ids]
    assert found.prompt_token_ids == ids and ids.count(pad) == 25
    # Without its row every other token is likelier, by one amount.
    ours, theirs = (result.outputs[0].logprobs[0] for result in (found, expected))
    gains = [ours[id_].logprob - theirs[id_].logprob for id_ in ours.keys() & theirs.keys()]
    assert len(gains) >= 4 and max(gains) - min(gains) < 1e-5


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_qwen(converted, tmp_path, name):
    check_agrees(converted, name, tmp_path)


def test_qwens_images_take_the_published_number_of_tokens(converted, tmp_path):
    file = write(tmp_path, *converted("qwen3_5")[1:])
    small, large = answers(file, [[user(noise(side, side))] for side in (16, 320)])
    assert len(large.prompt_token_ids) - len(small.prompt_token_ids) == 40 * 40 - 64


@pytest.mark.parametrize(("name", "other"), [("qwen3_vl", "qwen3_5"), ("qwen3_5", "qwen3_vl")])
def test_one_qwen_refuses_the_others_mmproj(converted, tmp_path, name, other):
    file = write(tmp_path, converted(name)[1], converted(other)[2])
    with pytest.raises(CheckpointError, match=r"is_deepstack_layers.*another model's mmproj"):
        LLM(file, device="cpu", mmproj="mmproj-F32.gguf")


def test_llama4(converted, tmp_path):
    check_agrees(converted, "llama4", tmp_path)


def test_llama4s_second_norm_has_either_name(converted, tmp_path):
    _, model, projector = converted("llama4")
    found = []
    for name in ("ln2", "attn_post_norm"):
        tensors = {re.sub("ln2|attn_post_norm", name, k): v for k, v in projector.tensors.items()}
        file = write(tmp_path / name, model, GgufModel(projector.keys, tensors))
        found.append(conformance.digests(answers(file, [PICTURE])))
    assert found[0] == found[1]


@pytest.mark.parametrize("name", ["mistral3", "qwen2_5_vl", "gemma4", "gemma4_unified"])
def test_gemma4_mistral3_and_qwen2_5(converted, tmp_path, name):
    check_agrees(converted, name, tmp_path)


@pytest.mark.parametrize("kinds", [["Q8_0"] * 3, ["Q8_0", "Q8_0", "Q4_0"], ["F16", "Q8_0", "F32"]])
def test_qwens_queries_keys_and_values_are_joined_and_stay_packed_if_they_can(tmp_path, kinds):
    thirds = np.random.default_rng(0).standard_normal((3, 32, 32), np.float32)
    types = [gguf.GGMLQuantizationType[kind] for kind in kinds]
    stored = list(map(gguf.quantize, thirds, types))
    tensors = dict(zip("qkv", zip(stored, kinds, strict=True), strict=True))
    file = GgufModel({"general.architecture": "clip"}, tensors).write(tmp_path / "a.gguf")
    name = "blocks.0.attn.qkv.weight"
    wanted = [Wanted(name + end, end[1:] or "q", (32, 32)) for end in ("", ".k", ".v")]
    joined = Qwen25VlProjector.tensor_reader(read_header([file]), wanted, ()).read_weight(
        name, 96, 32
    )
    assert isinstance(joined, Quantised) == (len(set(kinds)) == 1)
    values = joined.dequantise() if isinstance(joined, Quantised) else joined
    assert np.array_equal(values, np.concatenate(list(map(gguf.dequantize, stored, types))))


def test_pixtrals_activation_and_biases_are_the_files(converted, tmp_path):
    original, *_ = converted("mistral3")
    config = {"multimodal_projector_bias": True, "vision_config": {"hidden_act": "gelu"}}
    biases = {
        f"multi_modal_projector.linear_{n}.bias": torch.arange(72.0).sin() * n for n in (1, 2)
    }
    other = edited_copy(original, tmp_path / "other", config=config)
    model, projector = convert_both(edit_tensors(other, lambda tensors: tensors.update(biases)))
    projector.keys["clip.vision.preproc_image_size"] = 44
    projector.tensors["v.token_embd.img_break"] = np.ones(72, np.float32), "F32"
    file = write(tmp_path, model, projector)
    assert largest_gap(scored(file, [PICTURE], 1), scored(other, [PICTURE], 1)) < 1e-3


def test_the_first_pixtrals_is_refused(converted, tmp_path):
    _, model, projector = converted("mistral3")
    tensors = {name: each for name, each in projector.tensors.items() if "merger" not in name}
    file = write(tmp_path, model, GgufModel(projector.keys, tensors))
    with pytest.raises(CheckpointError, match="does not merge patches"):
        LLM(file, device="cpu", mmproj="mmproj-F32.gguf")


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("qwen2_5_vl", "qwen3_vl"),
        ("qwen3_vl", "qwen2_5_vl"),
        ("idefics3", "mistral3"),
        ("gemma3", "gemma4"),
    ],
)
def test_one_of_another_family_is_refused(converted, tmp_path, name, other):
    file = write(tmp_path, converted(name)[1], converted(other)[2])
    with pytest.raises(CheckpointError, match="another model's mmproj"):
        LLM(file, device="cpu", mmproj="mmproj-F32.gguf")
