"""Mistral 3's images: any shape, rows that end in a token, and a text model without them."""

import functools
import json

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

from samebits import LLM, CheckpointError, InvalidRequestError, SamplingParams
from samebits.checkpoint.config import Config
from samebits.families.mistral.tiler import PixtralTiler
from samebits.layers import bands
from tests.support import conformance
from tests.support.checkpoints import (
    drop_tensors,
    edit_tensors,
    edited_copy,
    make_checkpoint,
    write_json,
)
from tests.support.conformance import assert_disagrees
from tests.support.pictures import noise, user
from tests.support.recipes import RECIPES
from tests.support.reference import Reference

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
ONE_IMAGE = conformance.conversations(True)[1]
TWO_TEXTS = [user("One", "and two")]


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny("mistral3"))


@pytest.fixture
def edited(tiny, tmp_path):
    return functools.partial(edited_copy, tiny("mistral3"), tmp_path / "model")


def vision(**changes):
    return {"config": {"vision_config": changes}}


@pytest.mark.parametrize(
    "changes",
    [
        vision(rope_theta=10_000.0),
        vision(hidden_act="gelu"),
        {"preprocessor_config": {"resample": Image.Resampling.BILINEAR}},
        {"preprocessor_config": {"size": {"longest_edge": 40}}},
    ],
    ids=str,
)
def test_each_setting_counts(edited, reference, changes):
    assert_disagrees(edited(**changes), reference)


@pytest.mark.parametrize("part", ["ln_pre", "projector.norm", "layers.1.ffn_norm"])
def test_each_norm_counts(edited, reference, part):
    def level(tensors):
        tensors |= {key: torch.ones_like(value) for key, value in tensors.items() if part in key}

    assert_disagrees(edit_tensors(edited(), level), reference)


def test_patches_that_are_merged_in_another_order_are_caught(edited, reference):
    def by_patch(tensors):
        for name in [name for name in tensors if "merging_layer" in name]:
            tensors[name] = tensors[name].reshape(40, 40, 4).transpose(1, 2).reshape(40, -1)

    assert_disagrees(edit_tensors(edited(), by_patch), reference)


def test_rows_that_turn_as_columns_are_caught(tiny, reference, monkeypatch):
    right = bands.Bands.embed
    monkeypatch.setattr(bands.Bands, "embed", lambda *given: right(*given[:-1], given[-1][::-1]))
    assert_disagrees(tiny("mistral3"), reference)


def test_other_settings_match_the_reference(tmp_path, monkeypatch):
    """Ministral 3's text, whose epsilon is also the projector's."""
    usual, *others = RECIPES["mistral3"]

    def recipe(text, token_id):
        config, pixels = usual(text, token_id)
        config["text_config"] = RECIPES["mistral"][0](text | {"rms_norm_eps": 0.2}, token_id)[0]
        config["vision_config"]["hidden_act"] = "gelu"
        changes = {"spatial_merge_size": 3, "multimodal_projector_bias": True}
        return config | changes | {"projector_hidden_act": "gelu_pytorch_tanh"}, pixels

    monkeypatch.setitem(RECIPES, "mistral3", (recipe, *others))
    folder = make_checkpoint("mistral3", tmp_path)
    conformance.check_truth(folder, Reference(folder), count=3, max_tokens=4)


def test_an_image_of_several_bands_matches_the_reference(tiny):
    settings, chat = {"size": {"longest_edge": 180}}, [user(noise(190, 110), "What?")]
    with LLM(tiny("mistral3"), device="cpu", dtype="float32", mm_processor_kwargs=settings) as llm:
        assert len(llm.chat(chat, GREEDY)[0].prompt_token_ids) > bands.TILES_IN_A_BAND + 30
        reference = Reference(tiny("mistral3"), **settings)
        assert conformance.largest_error(llm, reference, [chat], 4) < 1e-3


def test_sizes_are_those_of_transformers():
    tower = {"hidden_size": 1024, "intermediate_size": 4096, "patch_size": 14, "image_size": 1540}
    tiler = PixtralTiler(Config({"vision_config": tower}, "config.json"), Config({}, "settings"))
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(9), np.log(8900), (2000, 2)))
    for width, height in [*sizes.astype(int).tolist(), (1, 1), (1540, 28), (1541, 29)]:
        image = np.broadcast_to(0, (3, height, width))
        expected = get_resize_output_image_size(image, 1540, 28, "channels_first")
        assert tuple(28 * count for count in tiler.grid((width, height))) == expected
    assert tiler.grid((4000, 1)) == (1, 55)  # where transformers leaves no row


def test_ids_with_other_rows_are_refused(llms):
    llm = llms("mistral3")
    ids = llm.tokenize("[IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]")
    with pytest.raises(InvalidRequestError, match=r"runs of \[1, 3\], but .* needs \[2, 2\]"):
        llm.generate({"prompt_token_ids": ids, "multi_modal_data": {"image": noise(16, 16)}})


def answer(folder, chat):
    with LLM(folder, device="cpu") as llm:
        return llm.fingerprint.parts, llm.chat(chat, GREEDY)[0].outputs


def test_only_settings_that_the_config_does_not_imply_are_in_the_fingerprint(edited, llms):
    colours = {"image_mean": PixtralTiler.mean, "image_std": PixtralTiler.deviation}
    implied = colours | {"size": {"longest_edge": 48}, "resample": 3, "rescale_factor": 1 / 255}
    folder = edited(preprocessor_config=implied)
    of_text_models = llms("mistral").fingerprint.parts["image_settings"]
    parts, outputs = answer(folder, ONE_IMAGE)
    assert parts["image_settings"] == of_text_models
    (folder / "preprocessor_config.json").unlink()
    assert answer(folder, ONE_IMAGE) == (parts, outputs)

    config = Config(json.loads((folder / "config.json").read_bytes()), "config.json")
    others = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 40}}
    for key, value in (others | {"resample": 2, "rescale_factor": 1 / 256}).items():
        stored = json.loads(json.dumps(implied | {key: value}))
        assert PixtralTiler(config, Config(stored, "settings")).identity == stored


def test_a_chat_without_images_is_rendered_as_a_text_models(edited, llms):
    folder = edited()
    write_json(folder / "chat_template.json", {"chat_template": "{{ 'another' }}"})
    with LLM(folder, device="cpu") as llm:
        assert llm.render_chat(TWO_TEXTS) == llms("mistral").render_chat(TWO_TEXTS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("vision_tower", "lacks the weights of its image tower"),
        ("multi_modal_projector", "lacks the weights of its image tower or projector"),
        (vision(hidden_act="relu"), "hidden_act is 'relu'"),
        (vision(model_type="siglip_vision_model"), "only 'pixtral'"),
        (vision(rope_parameters={"rope_type": "yarn"}), "rope_type is 'yarn'"),
        ({"config": {"vision_feature_layer": -2}}, "vision_feature_layer is -2"),
        ({"config": {"projector_hidden_act": "silu"}}, "projector_hidden_act is 'silu'"),
        ({"preprocessor_config": {"do_center_crop": True}}, "do_center_crop is True"),
    ],
    ids=str,
)
def test_without_a_tower_that_runs_it_reads_text(edited, llms, changes, cause):
    folder = drop_tensors(edited(), changes) if isinstance(changes, str) else edited(**changes)
    with LLM(folder, device="cpu") as llm:
        expected = llms("mistral3").chat(TWO_TEXTS, GREEDY)[0].outputs
        assert llm.chat(TWO_TEXTS, GREEDY)[0].outputs == expected
        of_text_models = llms("mistral").fingerprint.parts["image_settings"]
        assert llm.fingerprint.parts["image_settings"] == of_text_models
        with pytest.raises(InvalidRequestError, match=f"reads only text.*{cause}"):
            llm.chat(ONE_IMAGE, GREEDY)
    with pytest.raises(CheckpointError, match=cause):
        LLM(folder, device="cpu", mm_processor_kwargs={"size": {"longest_edge": 32}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": {"longest_edge": 1025}}, "at most 1,024"),
        ({"size": {"height": 64, "width": 64}}, "lacks longest_edge"),
        ({"max_pixels": 600}, "no setting 'max_pixels'.*size"),
    ],
    ids=str,
)
def test_bad_image_settings_are_refused(tiny, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        LLM(tiny("mistral3"), device="cpu", mm_processor_kwargs=settings)
