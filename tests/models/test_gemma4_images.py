"""Gemma 4's images: the tower, the unified model's projection, and the tokens that they become."""

import random

import numpy as np
import pytest
import torch
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from samebits import LLM, InvalidRequestError, SamplingParams
from samebits.checkpoint.config import Config
from samebits.families.gemma4 import tiler, tower
from samebits.families.gemma4.images import BUDGETS
from samebits.families.gemma4.text import Gemma4Text
from samebits.families.gemma4.tiler import Gemma4Tiler, UnifiedTiler
from samebits.families.gemma4.whole import Gemma4
from samebits.layers.step import Reach
from tests.support import conformance
from tests.support.adapters import make_adapter, peft_reference
from tests.support.checkpoints import drop_tensors, edit_tensors, edited_copy
from tests.support.mmproj_files import make_original
from tests.support.pictures import noise, user
from tests.support.reference import Reference

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
PICTURE = [user(noise(45, 14), "What is this?")]
BOTH = ("gemma4", "gemma4_unified")


@pytest.fixture(scope="module")
def references(tiny):
    return {name: Reference(tiny(name)) for name in BOTH}


def error_of(checkpoint, reference, **settings):
    with LLM(checkpoint, device="cpu", dtype="float32", **settings) as llm:
        return conformance.largest_error(llm, reference, [PICTURE], 1)


def assert_disagrees(checkpoint, reference):
    with pytest.raises(AssertionError):
        assert error_of(checkpoint, reference) < 1e-3


def test_the_larger_towers_have_no_clips_and_attend_both_ways(tiny, tmp_path):
    config = {
        "text_config": {"use_bidirectional_attention": "vision"},
        "vision_config": {"use_clipped_linears": False, "standardize": False},
    }
    folder = edited_copy(tiny("gemma4"), tmp_path / "a", config=config)
    assert error_of(folder, Reference(folder)) < 1e-3


@pytest.mark.parametrize("name", BOTH)
def test_a_larger_budget_is_encoded_in_several_pieces(tiny, name):
    budget = {"max_soft_tokens": 280}
    assert error_of(tiny(name), Reference(tiny(name), **budget), mm_processor_kwargs=budget) < 1e-3


def _causal_nowhere(reach, batch, end_keys=Reach.end_keys):
    return end_keys(Reach(), batch)


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault"),
    [
        ("gemma4", Gemma4, "per_layer_tokens", Gemma4Text.per_layer_tokens),
        ("gemma4", Gemma4Tiler, "mean", (0, 0, 0)),
        ("gemma4", tower, "colours_first", lambda patch: np.arange(3 * patch**2)),
        ("gemma4", tower, "_clipped_gating", tower._gating),
        ("gemma4", tiler, "images_attend_both_ways", lambda _: True),
        ("gemma4_unified", tiler, "images_attend_both_ways", lambda _: False),
        ("gemma4_unified", Reach, "end_keys", _causal_nowhere),
        ("gemma4_unified", UnifiedTiler, "deviation", (0.5, 1, 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_is_caught(tiny, references, monkeypatch, name, owner, attribute, fault):
    monkeypatch.setattr(owner, attribute, fault)
    assert_disagrees(tiny(name), references[name])


@pytest.mark.parametrize(
    ("name", "part", "fault"),
    [
        ("gemma4", "position_embedding_table", lambda table: table.flip(0)),  # rows for columns
        ("gemma4", "k_proj.input_m", lambda bound: bound * 100),
        ("gemma4", "gate_proj.output_m", lambda bound: bound * 100),
        ("gemma4", "encoder.layers.0.self_attn.q_norm", lambda weight: weight / 20**0.5),
        ("gemma4", "std_bias", lambda bias: bias * 40**0.5),  # as if it came before the root
        ("gemma4", "std_scale", torch.ones_like),
        ("gemma4", "embedding_projection", lambda weight: weight * 72**0.5),  # as tokens are scaled
        ("gemma4_unified", "pos_embedding", lambda table: table.flip(1)),
        ("gemma4_unified", "patch_ln1.bias", torch.zeros_like),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_tensor_counts(tiny, references, tmp_path, name, part, fault):
    def plant(tensors):
        tensors |= {key: fault(value) for key, value in tensors.items() if part in key}

    assert_disagrees(edit_tensors(edited_copy(tiny(name), tmp_path / "a"), plant), references[name])


@pytest.mark.parametrize("budget", BUDGETS)
def test_an_image_gets_the_references_size_with_the_published_settings(budget):
    config = Config({"model_type": "gemma4", "vision_config": {}}, "config.json")
    cutter, rng = Gemma4Tiler(config, Config({"max_soft_tokens": budget}, "")), random.Random(0)
    edges = [1, 48, 672, 960, 1920, 1080, 30_000, *(rng.randint(1, 5000) for _ in range(30))]
    for width in edges:
        for height in edges:
            expected = get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
            assert tuple(48 * count for count in cutter.grid((width, height))) == expected


@pytest.mark.parametrize(("budget", "cause"), [(100, "only 70 or 140"), (560, "only 280 tokens")])
def test_a_budget_that_the_model_lacks_is_refused(tiny, budget, cause):
    with pytest.raises(InvalidRequestError, match=f"max_soft_tokens is {budget}.*{cause}"):
        LLM(tiny("gemma4_unified"), device="cpu", mm_processor_kwargs={"max_soft_tokens": budget})


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("gemma4", {"config": {"vision_config": None}}, "lacks vision_config"),
        ("gemma4", {"config": {"vision_config": {"num_key_value_heads": 1}}}, "only 2 is"),
        ("gemma4", {"preprocessor_config": {"do_normalize": True, "image_std": [2] * 3}}, "_std"),
        ("gemma4", {}, "lacks the weights"),
        ("gemma4_unified", {}, "lacks the weights"),
    ],
    ids=str,
)
def test_it_reads_text_without_an_encoder_that_can_run(tiny, llms, tmp_path, name, files, cause):
    folder = edited_copy(tiny(name), tmp_path / "a", **files)
    with LLM(folder if files else drop_tensors(folder, ".vision_"), device="cpu") as llm:
        assert digests(llm, [user("Hi")]) == digests(llms(name), [user("Hi")])
        with pytest.raises(InvalidRequestError, match=f"reads only text.*{cause}"):
            llm.chat(PICTURE)


def digests(llm, chat):
    return conformance.digests(llm.chat(chat, GREEDY))


@pytest.mark.parametrize("name", BOTH)
def test_an_adapter_of_every_linear_layer_matches_peft(tmp_path, name):
    """It has those for audio too, and the names of a loaded model."""
    base = make_original(name, tmp_path / "base")
    adapter = make_adapter(base, tmp_path / "adapter")
    assert error_of(adapter, peft_reference(base, adapter)) < 1e-3


def test_audio_is_left_unread_and_refused(tiny, llms, tmp_path):
    names = ("audio_tower.layers.0.norm_out", "embed_audio.embedding_projection")
    audio = {f"model.{name}.weight": torch.full([3], torch.nan) for name in names}
    config = {"audio_config": {"model_type": "gemma4_audio"}}
    folder = edited_copy(tiny("gemma4"), tmp_path / "a", config=config)
    with LLM(edit_tensors(folder, lambda tensors: tensors.update(audio)), device="cpu") as llm:
        assert digests(llm, PICTURE) == digests(llms("gemma4"), PICTURE)
        for kind in ("audio", "audio_url", "input_audio"):
            with pytest.raises(InvalidRequestError, match="is audio, which is not supported"):
                llm.chat([{"role": "user", "content": [{"type": kind, kind: "a.wav"}]}])
        with pytest.raises(InvalidRequestError, match="audio is not supported"):
            llm.generate({"prompt": "Hi", "multi_modal_data": {"audio": [0.0]}})
