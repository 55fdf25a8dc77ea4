"""Every kernel argument lies on the GPU that runs the kernel."""

import dataclasses

import numpy as np
import pytest
import torch

from samebits import SamplingParams, StructuredOutputsParams
from samebits.chat.templates.renderer import ChatOptions
from samebits.device.quantised.formats import GGUF
from samebits.runtime.variant import load_variant
from samebits.settings import EngineSettings
from tests.cuda import fake_gpus
from tests.support.checkpoints import VISION_MODELS
from tests.support.conformance import run_by_steps
from tests.support.pictures import noise, user

TWO = ["cuda:2", "cuda:1"]
SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}


def dictate(backend, tokens):
    """Sampling runs as usual, but fake logits have no values, so its picks are replaced."""
    sample, upcoming = backend.sample, iter(tokens)

    def dictated(logits, draws, vocabulary):
        return [
            dataclasses.replace(
                pick, token=next(upcoming) if draw.given is None else draw.given, rank=1
            )
            for draw, pick in zip(draws, sample(logits, draws, vocabulary), strict=True)
        ]

    backend.sample = dictated


@pytest.mark.parametrize(
    ("device", "quantization", "arithmetic"),
    [("cuda:1", "int8", "native"), (TWO, None, "auto"), (TWO, "int8", "auto")],
    ids=["one-native-int8", "two", "two-portable-int8"],
)
@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_constrained_image_request(tiny, name, device, quantization, arithmetic):
    folder, chat = tiny(name), [user(noise(30, 14, 1), "What colour?")]
    params = SamplingParams(
        temperature=0.8,
        max_tokens=2,
        repetition_penalty=1.2,
        prompt_logprobs=1,
        structured_outputs=StructuredOutputsParams(json=SCHEMA),
    )
    with fake_gpus.running([fake_gpus.Card()] * 3) as machine:
        settings = EngineSettings(
            device=device, quantization=quantization, arithmetic=arithmetic, kv_cache_tokens=512
        )
        variant = load_variant(folder, settings)
        request = variant.prepare_chat(chat, params, ChatOptions())
        matcher, answer = request.grammar.start(), []
        for _ in range(params.max_tokens):
            allowed = np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little")
            answer.append(int(allowed.argmax()))
            matcher.advance(answer[-1])
        dictate(variant.engine.model.backend, answer)
        (result,) = run_by_steps(variant, variant.engine, [request], [0])
        variant.close()

    assert result.outputs[0].token_ids == answer
    for launch in machine.launches:
        places = {arg.device for arg in launch.args if isinstance(arg, torch.Tensor)}
        assert places == {launch.device}, launch.kernel
    named = [torch.device(each) for each in ([device] if isinstance(device, str) else device)]
    is_portable = quantization and arithmetic == "auto"
    assert variant.fingerprint.parts["backend"] == ("cpu" if is_portable else "cuda")
    assert machine.self_tested == ([] if is_portable else named)
    tested = {(each, GGUF["Q8_0"]) for each in named if quantization and not is_portable}
    assert machine.tested_formats == tested
    subjects = {(each, name) for each in named for name in ("general kernels", "Q8_0 products")}
    assert machine.answered >= subjects if is_portable else not machine.answered

    def devices_of(kernel):
        return {each.device for each in machine.launches if each.kernel.__name__ == kernel}

    assert devices_of("_linear") == set(named)
    with_keys = named[:1] if name == "gemma4" else named  # whose later half borrows its keys
    assert devices_of("_mix_values" if is_portable else "_attend_split") == set(with_keys)
    assert devices_of("_quantise") == (set(named) if quantization else set())
    head = named[0 if name.startswith("gemma") else -1]  # a tied head lies with the embeddings
    assert devices_of("_copy_allowed") == devices_of("_change") == {head}
    assert devices_of("_grouped_linear") == devices_of("_route")
    assert max(width for _, width in machine.downloads) == 5  # a pick and one rival: no logits
