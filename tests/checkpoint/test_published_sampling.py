"""A checkpoint that does not say how to sample gets the settings that its makers publish."""

import pytest

from samebits import LLM, SamplingParams
from tests.support.checkpoints import edited_copy
from tests.support.gguf_files import convert

QWEN3 = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
R1 = {"temperature": 0.6, "top_p": 0.95}
QWEN_VL = {"temperature": 0.1, "top_p": 0.001, "top_k": 1, "repetition_penalty": 1.05}
TEMPLATE = "tokenizer.chat_template"
SAYS = "{{ messages[0].content }}"


def assert_samples_with(model, settings):
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    with LLM(model, device="cpu") as llm:
        unset, given = (
            llm.generate("Hi", SamplingParams(seed=1, max_tokens=48, ignore_eos=True, **each))[0]
            for each in ({}, neutral | settings)
        )
    assert unset.outputs[0].token_ids == given.outputs[0].token_ids


@pytest.mark.parametrize(
    ("name", "keys", "settings"),
    [
        ("qwen3", {TEMPLATE: SAYS + "<think>"}, QWEN3),
        ("qwen3", {TEMPLATE: SAYS}, {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
        ("qwen3", {TEMPLATE: SAYS + "<\uff5cAssistant\uff5c><think>"}, R1),
        ("llama", {TEMPLATE: SAYS + "<\uff5cAssistant\uff5c><think>"}, R1),
        ("qwen2", {TEMPLATE: SAYS + "<|im_start|><|vision_start|>"}, QWEN_VL),
        ("llama", {}, {"temperature": 0.6, "top_p": 0.9}),
        ("gemma3_text", {}, {"temperature": 1, "top_p": 0.95, "top_k": 64}),
        ("gemma4_text", {}, {"temperature": 1, "top_p": 0.95, "top_k": 64}),
        ("gpt_oss", {}, {"temperature": 1, "top_p": 1}),
        ("llama", {TEMPLATE: SAYS + "<|im_start|>"}, {"temperature": 0}),
        ("qwen3", {"general.sampling.temp": 1.3}, {"temperature": 1.3}),
        ("qwen3", {"general.sampling.top_k": 64}, {"top_k": 64}),
    ],
    ids=str,
)
def test_a_gguf_file(tiny, tmp_path, name, keys, settings):
    model = convert(tiny(name))
    model.keys |= keys
    assert_samples_with(model.write(tmp_path / "a.gguf"), settings)


def test_safetensors_only_without_a_generation_config(tiny, tmp_path):
    folder = edited_copy(tiny("qwen3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(SAYS + "<think>")
    assert_samples_with(folder, {"temperature": 0})
    (folder / "generation_config.json").unlink()
    assert_samples_with(folder, QWEN3)
    older = edited_copy(folder, tmp_path / "older", config={"do_sample": True, "temperature": 1.3})
    assert_samples_with(older, {"temperature": 1.3})
