"""Qwen2.5-VL: windows in the tower, and a section of a head's pairs for each axis of position."""

import functools

import numpy as np
import pytest
import torch

from samebits import LLM, CheckpointError, SamplingParams
from samebits.layers import bands, rope
from tests.support import conformance
from tests.support.checkpoints import edit_tensors, edited_copy, make_checkpoint
from tests.support.conformance import assert_disagrees
from tests.support.pictures import noise, user
from tests.support.reference import Reference

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
TWO_IMAGES = conformance.conversations(True)[2]


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny("qwen2_5_vl"))


@pytest.fixture
def edited(tiny, tmp_path):
    return functools.partial(edited_copy, tiny("qwen2_5_vl"), tmp_path / "model")


def vision(**changes):
    return {"vision_config": changes}


@pytest.mark.parametrize(
    "changes",
    [
        vision(window_size=16),
        vision(fullatt_block_indexes=[]),
        vision(fullatt_block_indexes=[1, 2]),
        vision(hidden_act="gelu"),
        vision(rope_theta=100.0),
        {"rope_scaling": {"mrope_section": [1, 2, 3]}},
        {"rope_scaling": {"mrope_section": [2, 2, 2]}},
    ],
    ids=str,
)
def test_each_setting_counts(edited, reference, changes):
    assert_disagrees(edited(config=changes), reference)


@pytest.mark.parametrize(
    ("part", "index"),
    [
        ("patch_embed.proj.weight", (slice(None), slice(None), 1)),  # the second frame
        ("blocks.2.mlp.gate_proj.bias", ...),
        ("merger.ln_q.weight", slice(20)),
    ],
)
def test_each_tensor_counts(edited, reference, part, index):
    def silence(tensors):
        tensors[f"visual.{part}"][index] = 0

    assert_disagrees(edit_tensors(edited(), silence), reference)


def test_axes_that_take_pairs_in_turn_are_caught(tiny, reference, monkeypatch):
    monkeypatch.setattr(rope, "_axes", lambda _, pairs: np.arange(pairs) % 3)
    assert_disagrees(tiny("qwen2_5_vl"), reference)


def test_windows_across_bands_match_the_reference(tiny):
    settings, chat = {"max_pixels": 20_000}, [user(noise(190, 110), "What?")]
    folder = tiny("qwen2_5_vl")
    with LLM(folder, device="cpu", dtype="float32", mm_processor_kwargs=settings) as llm:
        assert len(llm.chat(chat, GREEDY)[0].prompt_token_ids) > bands.TILES_IN_A_BAND + 30
        assert conformance.largest_error(llm, Reference(folder, **settings), [chat], 4) < 1e-3


def test_the_size_of_a_band_changes_no_bit(tiny, llms, monkeypatch):
    expected = llms("qwen2_5_vl").chat(TWO_IMAGES, GREEDY)[0].outputs
    monkeypatch.setattr(bands, "TILES_IN_A_BAND", 7)
    with LLM(tiny("qwen2_5_vl"), device="cpu") as llm:
        assert llm.chat(TWO_IMAGES, GREEDY)[0].outputs == expected


_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "rope_scaling": _YARN | {"mrope_section": [2, 3, 1]}},
        {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ],
    ids=["tied, YaRN", "sliding"],
)
def test_variants_match_the_reference(tmp_path, changes):
    folder = make_checkpoint("qwen2_5_vl", tmp_path, **changes)
    conformance.check_truth(folder, Reference(folder), count=3, max_tokens=4)


def test_the_names_of_a_trainer_reach_the_tower(tiny, reference):
    weights = {k: v.to(torch.bfloat16) for k, v in reference.model.state_dict().items()}
    with LLM(tiny("qwen2_5_vl"), device="cpu") as llm:
        before = llm.chat(TWO_IMAGES, GREEDY)[0].outputs
        llm.load_weights(weights)
        assert llm.chat(TWO_IMAGES, GREEDY)[0].outputs == before
        name = "model.visual.merger.mlp.2.weight"
        llm.load_weights({name: 2 * weights[name]})
        assert llm.chat(TWO_IMAGES, GREEDY)[0].outputs != before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (vision(hidden_act="quick_gelu"), "hidden_act is 'quick_gelu'"),
        (vision(window_size=7), "window_size is 7, but must hold a token's 8 pixels"),
        (vision(fullatt_block_indexes=["1"]), "must be a list of integers"),
        (vision(in_chans=4), "in_chans is 4"),
        ({"rope_scaling": {"mrope_section": [2, 2, 3]}}, "must share out a head's 6 pairs"),
        ({"rope_scaling": {"mrope_interleaved": True}}, "mrope_interleaved is True"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_before_the_weights(edited, changes, message):
    folder = edited(config=changes)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=message):
        LLM(folder, device="cpu")
