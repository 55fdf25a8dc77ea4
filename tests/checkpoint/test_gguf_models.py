"""GGUF models are right: against their originals, and against transformers on gguf's values."""

import itertools
import json
import subprocess
import sys

import gguf
import numpy as np
import pytest

import samebits
from samebits import LLM, SamplingParams
from samebits.cli import main
from samebits.device.quantised.formats import GGUF
from tests.support import conformance
from tests.support.checkpoints import make_checkpoint
from tests.support.gguf_files import convert
from tests.support.reference import Reference
from tests.support.seams import open_source

METAS_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
AS_SCOUT = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
AS_SCOUT |= {"use_qk_norm": True}
# A file without sampling keys would take its family's.
UNFILTERED = {"top_k": -1, "top_p": 1, "repetition_penalty": 1}
SAMPLED = SamplingParams(
    **UNFILTERED, temperature=1, seed=1, max_tokens=20, prompt_logprobs=2, logprobs=2
)


def answers(model, **settings):
    with LLM(model, device="cpu", **settings) as llm:
        results = llm.chat(conformance.conversations(False), SAMPLED)
    return [(r.prompt_token_ids, r.prompt_logprobs, r.outputs) for r in results]


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("llama", "BF16", {"rope_scaling": METAS_ROPE, "attention_bias": True, "mlp_bias": True}),
        ("llama", "BF16", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen2", "F16", {"use_sliding_window": False}),
        ("llama4_text", "BF16", AS_SCOUT),
    ],
)
def test_sixteen_bits_give_the_originals_bits(tmp_path, name, kind, changes):
    folder = make_checkpoint(name, tmp_path / "original", **changes)
    file = convert(folder, lambda _: kind).write(tmp_path / "model.gguf")
    assert answers(file) == answers(folder)


def test_any_rope_scaling_is_read_from_its_divisors(tiny, tmp_path):
    file = convert(tiny("llama")).write(tmp_path / "model.gguf")
    config = open_source(file, None).read_json("config.json")
    assert "frequency_divisors" in config["rope_parameters"]
    conformance.check_truth(file, Reference(tiny("llama")))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with every type, and its twin in float32."""
    root, kinds = tmp_path_factory.mktemp("mixed"), itertools.cycle([*GGUF, "F16", "BF16", "F32"])
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    model = convert(
        make_checkpoint("llama", root / "a", num_hidden_layers=3, **sizes),
        lambda _: next(kinds),
        root / "b",
    )
    assert {kind for _, kind in model.tensors.values()} == {*GGUF, "F16", "BF16", "F32"}
    return model.write(root / "mixed.gguf"), root / "b"


@pytest.mark.slow
def test_mixed_types_match_the_reference(mixed):
    file, twin = mixed
    conformance.check_truth(file, Reference(twin), max_tokens=10)


def test_mixed_types_give_the_same_bits_in_any_company(mixed):
    coverage = conformance.check_invariance(mixed[0], trials=4, variants=[{}, {"threads": 3}])
    assert coverage.cached_tokens and coverage.reruns
    with LLM(mixed[0], device="cpu") as llm:
        conformance.check_scoring_equals_generation(llm, conformance.conversations(False)[1])


def test_quantised_experts_match_the_reference(tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "intermediate_size_mlp": 96,
        "head_dim": 16,
    }
    folder = make_checkpoint("llama4_text", tmp_path / "original", **AS_SCOUT | sizes)
    model = convert(folder, lambda name: "Q4_0" if "up" in name else "Q8_0", tmp_path / "twin")
    file = model.write(tmp_path / "model.gguf")
    conformance.check_truth(file, Reference(tmp_path / "twin"), max_tokens=10)
    conformance.check_invariance(file, trials=2, variants=[{}])


def test_the_size_in_memory_is_that_of_the_tensors_as_they_will_be_held(mixed):
    file, twin = mixed
    tensors = gguf.GGUFReader(file).tensors
    assert open_source(file, None).weight_bytes() == sum(t.n_bytes for t in tensors)
    as_int8 = [t for t in tensors if t.tensor_type.name not in GGUF and len(t.shape) > 1]
    saved = sum(t.n_bytes - t.n_elements * 34 // 32 for t in as_int8)
    source = open_source(file, None)
    assert source.weight_bytes(int8=True) == source.weight_bytes() - saved
    all_as_int8 = pytest.approx(np.sum([t.n_elements for t in tensors]) * 34 / 32, rel=0.01)
    assert open_source(twin, None).weight_bytes(int8=True) == all_as_int8


def test_sampling_defaults_come_from_the_file(tiny, tmp_path):
    model = convert(tiny("llama"), lambda _: "BF16")
    plain = model.write(tmp_path / "plain.gguf")
    model.keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 7}
    digests, same = [], {"temperature": 0.6, "top_k": 7, "top_p": 1}
    for file, params in [(plain, same), (plain, {}), (None, {})]:
        with LLM(file or model.write(tmp_path / "suggests.gguf"), device="cpu") as llm:
            (result,) = llm.generate("Hi", SamplingParams(seed=1, max_tokens=9, **params))
            digests.append(result.outputs[0].digest)
    assert digests[0] == digests[2] != digests[1]


def test_a_job_records_its_tokenizer_and_is_replayed_with_it(tiny, tmp_path):
    model = convert(tiny("llama"), lambda _: "BF16")
    model.keys["tokenizer.ggml.pre"] = "unheard-of"
    model.write(tmp_path / "models/tiny-BF16.gguf")
    name, rows, out = f"{tmp_path}/models:bf16", tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text('{"id": 1, "prompt": "Hi"}\n')
    params = SamplingParams(max_tokens=5)
    samebits.run_batch(name, rows, out, params, tokenizer=tiny("llama"), device="cpu")
    (engine,) = json.loads((tmp_path / "out.jsonl.manifest.json").read_bytes())["engines"]
    assert (engine["model"], engine["settings"]["tokenizer"]) == (name, str(tiny("llama")))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["replay", name, "-i", str(rows), "-o", str(out), "--device", "cpu"])


def test_the_gguf_package_is_imported_only_for_its_files():
    code = "import sys, samebits.runtime.variant; sys.exit('gguf' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
