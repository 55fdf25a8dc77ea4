"""Whole quantised checkpoints are right, and give the same bits in any company."""

import functools
from unittest import mock

import pytest

from samebits import LLM, SamplingParams
from tests.quantised.writers import awq, compressed, fp8, gptq, nf4, quantise_checkpoint
from tests.support import checkpoints, conformance
from tests.support.recipes import llamas
from tests.support.reference import Reference

_WIDTHS = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 64}


def _first_match(writers):
    """A layer's writer, by a part of its name."""
    return lambda layer: next(each for part, each in writers.items() if part in layer)


def _awq():
    return "llama", awq().config, {"lm_head": None, "": awq()}


def _gptq():
    """Each projection has its own order of inputs, and one kind has 8 bits."""
    usual, dynamic = gptq(desc_act=True), {r"+:.*\.down_proj": {"bits": 8, "group_size": 32}}
    config = usual.config | {"dynamic": dynamic}
    return "qwen2", config, {"down_proj": gptq(8, 32, desc_act=True), "": usual}


def _compressed_tensors():
    writers = {
        "gate_proj": compressed("float-quantized", type="float", strategy="channel"),
        "self_attn": compressed("int-quantized", strategy="channel"),
        "": compressed(num_bits=4, strategy="group", group_size=32),
    }
    groups = {k: v for each in writers.values() for k, v in each.config["config_groups"].items()}
    config = writers[""].config | {"format": "mixed-precision", "config_groups": groups}
    return "llama", config, writers


def _vision_nf4():
    """As unsloth's dynamic ones: some layers are kept, which the config lists by other names."""
    config = nf4().config | {"llm_int8_skip_modules": ["model.layers.0.mlp"]}
    kept = dict.fromkeys(["lm_head", "cross_attn.o_proj", "layers.2.self_attn.k_proj"])
    return "mllama", config, kept | {"": nf4()}


def _experts_fp8():
    return "llama4_text", fp8().config, {"router": None, "lm_head": None, "": fp8()}


KINDS = {
    each.__name__[1:]: each
    for each in (_awq, _gptq, _compressed_tensors, _vision_nf4, _experts_fp8)
}


def _wider_tower(text, token_id):
    """Its attention and projector suit NF4's blocks, and its second MLP layers do not."""
    config, preprocessor = llamas.RECIPES["mllama"][0](text, token_id)
    config["vision_config"] |= {"hidden_size": 64, "vision_output_dim": 192}
    return config, preprocessor


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """`folders(kind)` is a quantised checkpoint, and a plain one with the same values."""

    @functools.cache
    def make(kind):
        (name, config, writers), folder = KINDS[kind](), tmp_path_factory.mktemp(kind)
        wider = (_wider_tower, *checkpoints.RECIPES["mllama"][1:])
        with mock.patch.dict(checkpoints.RECIPES, mllama=wider):
            source = checkpoints.make_checkpoint(name, folder / "source", **_WIDTHS)
        return quantise_checkpoint(source, folder, config, _first_match(writers))

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_float32_matches_the_reference_on_the_dequantised_weights(folders, kind):
    quantised, dequantised = folders(kind)
    conformance.check_truth(quantised, Reference(dequantised), count=3, max_tokens=20)


def test_naming_the_stored_method_changes_nothing(folders):
    folder = folders("awq")[0]
    with LLM(folder, device="cpu") as plain, LLM(folder, device="cpu", quantization="awq") as named:
        assert named.fingerprint == plain.fingerprint
        params = SamplingParams(seed=1, max_tokens=2)
        assert named.generate("Hi", params) == plain.generate("Hi", params)


@pytest.mark.parametrize("kind", KINDS)
def test_digests_equal_the_solo_run(folders, kind):
    variants = [{"threads": 1}, {"threads": 2}]
    coverage = conformance.check_invariance(folders(kind)[0], trials=4, variants=variants)
    assert coverage.cached_tokens and coverage.accepted_drafts


@pytest.mark.parametrize("kind", KINDS)
def test_scoring_returns_the_generated_logprobs(folders, kind):
    with LLM(folders(kind)[0], device="cpu") as llm:
        chat = conformance.conversations(kind == "vision_nf4")[1]
        conformance.check_scoring_equals_generation(llm, chat)
