"""Qwen's images: any resolution, three axes of position, and features added into early layers."""

import functools

import numpy as np
import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from samebits import LLM, CheckpointError, InvalidRequestError, SamplingParams
from samebits.chat.prompts.images import Picture
from samebits.chat.templates.renderer import ChatOptions
from samebits.checkpoint.config import Config
from samebits.device.protocol import NO_SLOT
from samebits.families.qwen3_vl.tiler import QwenTiler
from samebits.layers import bands
from tests.support import conformance
from tests.support.checkpoints import drop_tensors, edit_tensors, edited_copy
from tests.support.conformance import assert_disagrees
from tests.support.pictures import noise, user
from tests.support.reference import Reference
from tests.support.seams import variant_of

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
TWO_IMAGES = conformance.conversations(True)[2]
PUBLISHED = {"vision_config": {"patch_size": 16, "hidden_size": 1152, "intermediate_size": 4304}}
PUBLISHED_SIZE = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}


@pytest.fixture(scope="module")
def reference(tiny):
    return functools.cache(lambda name: Reference(tiny(name)))


def vision(**changes):
    return {"config": {"vision_config": changes}}


@pytest.mark.parametrize(
    "changes",
    [
        vision(deepstack_visual_indexes=[1, 0]),
        vision(deepstack_visual_indexes=[0, 2]),
        vision(rope_parameters={"rope_type": "axial", "rope_theta": 100.0}),
        {"config": {"text_config": {"rope_scaling": {"mrope_section": [5, 3, 4]}}}},
        {"preprocessor_config": {"resample": Image.Resampling.BILINEAR}},
    ],
    ids=str,
)
def test_each_setting_counts(tiny, reference, tmp_path, changes):
    edited = edited_copy(tiny("qwen3_vl"), tmp_path / "model", **changes)
    assert_disagrees(edited, reference("qwen3_vl"))


@pytest.mark.parametrize(
    ("name", "part", "index"),
    [
        ("visual.pos_embed.weight", "the last learned position", -1),
        ("visual.patch_embed.proj.weight", "the second frame", (slice(None), slice(None), 1)),
        ("visual.deepstack_merger_list.1.norm.bias", "a joined tile's last patch", slice(120, 160)),
    ],
)
def test_each_tensor_counts(tiny, reference, tmp_path, name, part, index):
    def silence(tensors):
        tensors[f"model.{name}"][index] = 0

    edited = edit_tensors(edited_copy(tiny("qwen3_vl"), tmp_path / "model"), silence)
    assert_disagrees(edited, reference("qwen3_vl"))


def _text_goes_on_from_its_index(axes, starts, images):
    axes[starts[-1] + images[-1].num_tiles :] += 1


def _only_the_first_image_is_placed(axes, starts, images):
    for start, image in list(zip(starts, images, strict=True))[1:]:
        axes[start : start + image.num_tiles, 1:] = axes[start, 0]


def _rows_are_columns(axes, starts, images):
    axes[:] = axes[:, [0, 2, 1]]


@pytest.mark.parametrize(
    "fault", [_text_goes_on_from_its_index, _only_the_first_image_is_placed, _rows_are_columns]
)
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_wrong_positions_are_caught(tiny, reference, monkeypatch, name, fault):
    right = QwenTiler.axes

    def wrong(tiler, length, images, starts):
        axes = right(tiler, length, images, starts)
        fault(axes, starts, images)
        return axes

    monkeypatch.setattr(QwenTiler, "axes", wrong)
    assert_disagrees(tiny(name), reference(name))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_scoring_after_several_images_finds_the_same_positions(llms, name):
    conformance.check_scoring_equals_generation(llms(name), TWO_IMAGES, max_tokens=8)


def test_ids_that_break_up_an_image_are_refused(llms):
    llm, picture = llms("qwen3_vl"), noise(16, 16)
    pad = llm.tokenize("<|image_pad|>")
    with pytest.raises(InvalidRequestError, match=r"runs of \[1, 3\], but .* needs \[4\]"):
        llm.generate(
            {"prompt_token_ids": pad + [5] + pad * 3, "multi_modal_data": {"image": picture}}
        )


def test_the_last_deepstack_layer_counts(tiny, reference, tmp_path):
    fewer = vision(deepstack_visual_indexes=[0])
    folder = edited_copy(tiny("qwen3_vl"), tmp_path / "model", **fewer)
    assert_disagrees(drop_tensors(folder, "deepstack_merger_list.1."), reference("qwen3_vl"))


def test_an_image_is_encoded_in_bands_whose_size_changes_no_bit(tiny, llms, monkeypatch):
    variant = variant_of(llms("qwen3_vl"))
    ops, encoder = variant.engine.model.backend, variant.engine.model.vision
    (span,) = variant.chat_prompt([user(noise(70, 55))], ChatOptions()).spans

    def encode():
        work, pieces = [], encoder.encode(span.images, [span.images[0].load_tiles()], NO_SLOT)
        try:
            while True:
                work.append(next(pieces))
        except StopIteration as end:
            return ops.to_host(end.value), work

    whole, large_pieces = encode()
    monkeypatch.setattr(bands, "TILES_IN_A_BAND", 7)
    banded, small_pieces = encode()
    assert banded.tobytes() == whole.tobytes()
    assert banded.nbytes == encoder.encoded_bytes(span.images)
    assert sum(small_pieces) == sum(large_pieces)
    assert max(small_pieces) * len(whole) == max(large_pieces) * 7


def test_an_image_of_several_bands_matches_the_reference(tiny):
    settings, chat = {"max_pixels": 20_000}, [user(noise(190, 110), "What?")]
    with LLM(tiny("qwen3_vl"), device="cpu", dtype="float32", mm_processor_kwargs=settings) as llm:
        assert len(llm.chat(chat, GREEDY)[0].prompt_token_ids) > bands.TILES_IN_A_BAND + 30
        reference = Reference(tiny("qwen3_vl"), **settings)
        assert conformance.largest_error(llm, reference, [chat], 4) < 1e-3


def published_tiler(**settings):
    return QwenTiler(
        Config(PUBLISHED, "config.json"), Config(PUBLISHED_SIZE | settings, "settings")
    )


@pytest.mark.parametrize("most", [16777216, 1003520, 50176])
def test_sizes_are_those_of_transformers(most):
    tiler, rng = published_tiler(max_pixels=most), np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(45), np.log(8900), (2000, 2))).astype(int).tolist()
    for width, height in [*sizes, (1040, 1072), (1, 1), (4096, 4096)]:  # ties round to even
        expected = smart_resize(height, width, 32, 65536, most)
        assert tuple(32 * count for count in tiler.grid((width, height))) == expected


def test_an_image_over_the_limit_is_refused_from_its_size_alone():
    assert published_tiler().tile(Picture(b"", (8000, 8000), b"")).num_tiles == 16384
    with pytest.raises(InvalidRequestError, match=r"62,500 tokens.*limit is 16,384.*max_pixels"):
        published_tiler(max_pixels=10**8).tile(Picture(b"", (8000, 8000), b""))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe"], ids=["size", "max_pixels"])
@pytest.mark.parametrize(
    "settings", [{"max_pixels": 600}, {"size": {"longest_edge": 600}}], ids=str
)
def test_a_bound_in_either_spelling_replaces_the_stored_one_and_no_other(tiny, name, settings):
    with LLM(tiny(name), device="cpu", mm_processor_kwargs=settings) as llm:
        spans = variant_of(llm).chat_prompt(TWO_IMAGES, ChatOptions()).spans
    assert [span.images[0].grid for span in spans] == [(2, 3), (2, 3), (5, 1)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_pixels": 0}, "max_pixels is 0"),
        ({"max_pixels": "many"}, "max_pixels is 'many'"),
        ({"min_pixels": 10**9}, "min_pixels is 1000000000"),
        ({"size": {"height": 64}}, "only shortest_edge and longest_edge"),
        ({"fps": 2}, "no setting 'fps'.*max_pixels"),
    ],
    ids=str,
)
def test_bad_image_settings_are_refused(tiny, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        LLM(tiny("qwen3_vl"), device="cpu", mm_processor_kwargs=settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (vision(hidden_act="silu"), "hidden_act is 'silu'"),
        (vision(deepstack_visual_indexes=[0, 3]), "distinct layers below 3"),
        (vision(deepstack_visual_indexes=[0, 1, 2]), "fewer than the 3 text layers"),
        (vision(rope_parameters={"rope_type": "yarn"}), "rope_type is 'yarn'"),
        ({"preprocessor_config": {"merge_size": 3}}, "merge_size is 3"),
        ({"preprocessor_config": {"do_normalize": False}}, "do_normalize is False"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_before_the_weights(tiny, tmp_path, changes, message):
    edited = edited_copy(tiny("qwen3_vl"), tmp_path / "model", **changes)
    (edited / "model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=message):
        LLM(edited, device="cpu")


def test_video_is_refused_by_name(llms):
    llm, message = llms("qwen3_vl"), "video.* not supported"
    for part in ({"type": "video", "video": "a.mp4"}, {"type": "video_url", "video_url": {}}):
        with pytest.raises(InvalidRequestError, match=message):
            llm.chat([{"role": "user", "content": [part]}])
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate({"prompt": "<|video_pad|>", "multi_modal_data": {"video": []}})


def test_an_image_keeps_its_fences_where_a_template_prints_only_strings(llms):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    text = llms("qwen3_vl").render_chat([user(noise(9, 7), "What?")], chat_template=template)
    assert text == "<|vision_start|><|image_pad|><|vision_end|>What?"


def test_experts_that_are_stored_input_major_give_the_same_bits(tiny, llms, tmp_path):
    def transpose(tensors):
        stacks = [name for name in tensors if ".experts." in name]
        assert [tensors[name].ndim for name in stacks] == [3, 3]
        tensors |= {name: tensors[name].transpose(1, 2).contiguous() for name in stacks}

    edited = edit_tensors(edited_copy(tiny("qwen3_vl_moe"), tmp_path / "model"), transpose)
    with LLM(edited, device="cpu") as llm:
        (result,) = llm.chat(TWO_IMAGES, GREEDY)
    assert result.outputs == llms("qwen3_vl_moe").chat(TWO_IMAGES, GREEDY)[0].outputs
