"""The conformance suite, on a GPU or under the interpreter. See `test_interpreter.py`.

The interpreter is slow, so it gets the fewest cases that reach each feature.
"""

import functools
import itertools

import numpy as np
import pydantic
import pytest
import torch

from samebits import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from samebits.audit.stepping import new_engine
from samebits.device.cuda.backend import CudaBackend
from samebits.device.cuda.device_io import INTERPRETED
from tests.support import conformance
from tests.support.adapters import make_adapter
from tests.support.checkpoints import MODELS, VISION_MODELS
from tests.support.pictures import noise, user
from tests.support.readers import READERS, TEXTS, ask, values
from tests.support.reference import Reference
from tests.support.seams import engine_of, variant_of

# Under the interpreter, the other models meet the reference through the CPU, whose bits they give.
ARCHITECTURES = ["llama", "qwen2", "idefics3", "mllama", "llama4"] if INTERPRETED else MODELS
ROUNDOFF = 2**-11 if INTERPRETED else 2**-8  # of dtype="auto": float16 there, bfloat16 on a GPU


@pytest.fixture(scope="module")
def references(tiny):
    return functools.cache(lambda name: Reference(tiny(name)))


def chats(name):
    if not INTERPRETED:
        return conformance.conversations(name in VISION_MODELS)
    # Long enough to cross the chunk, the window and the temperature's floor.
    return [[user(noise(20, 9, 1), "What?") if name in VISION_MODELS else user("Hi, and you?")]]


@pytest.mark.parametrize("name", MODELS)
def test_portable_digests_equal_the_cpus(llms, name):
    """Quantised models are portable unless told otherwise, and the others when they are told."""
    is_quantised = name in ("llama", "llama4", "qwen3_moe")
    settings = {"quantization": "int8"} if is_quantised else {"arithmetic": "portable"}
    cpu, cuda = (llms(name, device=device, **settings) for device in ("cpu", "cuda"))
    params = SamplingParams(
        temperature=0.9,
        seed=1,
        top_p=0.9,
        repetition_penalty=1.1,
        max_tokens=2 if INTERPRETED else 40,
        ignore_eos=True,
    )
    assert isinstance(engine_of(cuda).model.backend.tensor(np.ones((1, 1))), torch.Tensor)
    assert cuda.fingerprint == cpu.fingerprint
    on_cpu, on_cuda = (conformance.digests(llm.chat(chats(name), params)) for llm in (cpu, cuda))
    assert on_cuda == on_cpu


@pytest.mark.parametrize(
    "name",
    ["mpnet-embed", "modernbert-score", "bert-score", "gemma-embed"] if INTERPRETED else READERS,
)
def test_int8_vectors_equal_the_cpus(llms, name):
    task, texts = READERS[name].task, TEXTS[: 2 if INTERPRETED else None]
    cpu, cuda = (
        ask(llms(name, device=d, quantization="int8"), task, texts) for d in ("cpu", "cuda")
    )
    assert cuda == cpu


def test_native_vectors_are_near_the_cpus_and_the_same_alone(llms):
    cpu, cuda = (llms("mpnet-embed", device=device) for device in ("cpu", "cuda"))
    together = cuda.embed(TEXTS[:2])
    np.testing.assert_allclose(values(together), values(cpu.embed(TEXTS[:2])), atol=8 * ROUNDOFF)
    assert cuda.embed(TEXTS[0]) == together[:1]


def test_adapters_beside_the_base_give_the_cpus_digests(tiny, tmp_path):
    """The last steps are recorded and rerun."""
    options = {"use_dora": True, "target_modules": ["embed_tokens", "k_proj", "up_proj", "lm_head"]}
    adapter = LoRARequest("a", 1, str(make_adapter(tiny("llama"), tmp_path, **options)))
    params, found = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True), []
    for device in ("cpu", "cuda"):
        with LLM(tiny("llama"), device=device, quantization="int8", enable_lora=True) as llm:
            results = llm.generate(["Hi", "Hi"], params, lora_request=[adapter, None])
            found.append(conformance.digests(results))
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_float32_matches_the_reference(llms, references, name):
    llm, tokens = llms(name, device="cuda", dtype="float32"), 2 if INTERPRETED else 40
    assert llm.fingerprint.parts["backend"] == "cuda"
    assert conformance.largest_error(llm, references(name), chats(name), tokens) < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_half_precision_is_as_close_as_its_format_allows(llms, references, name):
    """Near-ties may fall the other way, among tokens or experts, so the median is what is held."""
    llm, reference, gaps = llms(name, device="cuda"), references(name), []
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    for chat, result in zip(chats(name), llm.chat(chats(name), params), strict=True):
        expected = reference.logprobs(reference.encode(chat), [])
        for row, entries in zip(expected, result.prompt_logprobs[1:], strict=False):
            gaps += [entry.logprob - row[token] for token, entry in (entries or {}).items()]
    assert np.median(np.abs(gaps)) < 16 * ROUNDOFF


@pytest.mark.parametrize("dtype", ["auto"] if INTERPRETED else ["auto", "float32"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_digests_equal_the_solo_run(tiny, name, dtype, monkeypatch):
    # With this seed the two requests share steps, and the longer prompts come in chunks.
    size = {"trials": 1, "count": 2, "longest": 3, "chunks": [33], "seed": 9} if INTERPRETED else {}
    layouts = [{"device": "cuda"}]
    if torch.cuda.device_count() > 1:
        layouts += [{"device": [0, 1]}, {"device": [1, 0]}]
    plan, company = CudaBackend.plan_attention, []

    def counting(backend, visibility, *heads):
        company.append(len(visibility.block_tables))
        return plan(backend, visibility, *heads)

    monkeypatch.setattr(CudaBackend, "plan_attention", counting)
    coverage = conformance.check_invariance(tiny(name), variants=layouts, dtype=dtype, **size)
    assert max(company) > 1
    assert coverage.reruns or INTERPRETED  # where the scoring test is long enough to rerun


@pytest.mark.parametrize("name", ["llama"] if INTERPRETED else ARCHITECTURES)
def test_scoring_returns_the_generated_logprobs(llms, name):
    llm = llms(name, device="cuda")
    conformance.check_scoring_equals_generation(llm, chats(name)[0], 4 if INTERPRETED else 40)
    assert engine_of(llm).counters.rerun_passes


@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [("llama", "native"), ("qwen3_5_text", "portable")]
    if INTERPRETED
    else itertools.product(MODELS, ["native", "portable"]),
)
def test_a_recorded_prefill_serves_shorter_prompts_and_leaves_the_cache_alone(
    llms, name, arithmetic
):
    """The last step also holds the next token of the request that is still running."""
    variant = variant_of(llms(name, device="cuda", arithmetic=arithmetic))
    requests = [
        variant.prepare_raw(
            {"prompt_token_ids": list(range(5 + length, 5 + 2 * length))},
            SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True),
        )
        for length, tokens in [(9, 1), (10, 3), (14, 1), (11, 1)]
    ]
    plain, recording = new_engine(variant, recordings=0), new_engine(variant)
    expected, results = (
        conformance.run_by_steps(variant, engine, requests, [0, 1, 2, 3])
        for engine in (plain, recording)
    )
    assert conformance.digests(results) == conformance.digests(expected)
    assert (plain.counters.rerun_passes, recording.counters.rerun_passes) == (0, 1)


class Answer(pydantic.BaseModel):
    a: bool


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name in VISION_MODELS])
def test_an_image_with_a_json_schema(llms, name):
    llm = llms(name, device="cuda")
    batch = [[user(noise(9, 7, seed), "Is it?")] for seed in range(1 if INTERPRETED else 5)]
    params = SamplingParams(
        temperature=0.8,
        seed=1,
        repetition_penalty=1.2,
        max_tokens=40,
        structured_outputs=StructuredOutputsParams(json=Answer),
    )
    together = llm.chat(batch, params)
    assert all(isinstance(result.outputs[0].parsed, Answer) for result in together)
    alone = [llm.chat(chat, params)[0] for chat in batch[1:]]
    assert conformance.digests(alone) == conformance.digests(together[1:])
