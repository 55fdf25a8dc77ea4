"""Which files a name means, and what a damaged or unsupported one is told."""

import contextlib
import copy
import random
import re
import struct

import numpy as np
import pytest
from gguf import GGUFEndian

from samebits import LLM, CheckpointError, SamplingParams
from samebits.chat.prompts.tokenizer import Tokenizer
from tests.support.checkpoints import edited_copy
from tests.support.gguf_files import convert
from tests.support.seams import open_source

NORM = "output_norm.weight"


@pytest.fixture(scope="module")
def original(tiny):
    return convert(tiny("llama"), lambda _: "BF16")


@pytest.fixture
def model(original):
    return copy.deepcopy(original)


@pytest.fixture
def file(model, tmp_path):
    return model.write(tmp_path / "model.gguf")


def refused(name, message, **settings):
    with pytest.raises(CheckpointError, match=message):
        LLM(name, device="cpu", **settings)


def files_of(name):
    return [path.name for path in open_source(name, None).weight_files()]


def overwrite(file, after, skip, content):
    data = file.read_bytes()
    start = data.index(after) + len(after) + skip
    file.write_bytes(data[:start] + content + data[start + len(content) :])
    return file


def test_a_split_set_is_named_by_any_part_or_its_folder(model, file, tmp_path):
    model.write(tmp_path / "set/model.gguf", tensors_in_a_part=8)
    first, second, last = sorted(tmp_path.glob("set/*"))
    results = []
    for name in (file, first, last, first.parent):
        with LLM(name, device="cpu") as llm:
            results.append(
                (
                    llm.generate("Hi", SamplingParams(seed=1, max_tokens=9))[0].outputs[0].digest,
                    llm.fingerprint,
                )
            )
    assert len({digest for digest, _ in results}) == len(set(results[1:])) == 1
    alone = second.rename(tmp_path / "renamed.gguf")
    refused(last, f"is in 3 parts, but lacks {second.name}")
    refused(alone, "is part 2 of 3 of a model, so its name must end in -00002-of-00003.gguf")
    model.tensors = dict(reversed(model.tensors.items()))
    model.write(tmp_path / "other/model.gguf", tensors_in_a_part=8)
    (tmp_path / "other" / second.name).rename(second)
    refused(first, "do not belong together")


def test_a_tag_chooses_among_a_folders_models(model, tmp_path):
    for name in ("a-Q4_K_M.gguf", "mmproj-a-F16.gguf", "._a-Q4_K_M.gguf"):
        model.write(tmp_path / name)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert files_of(tmp_path) == ["a-Q4_K_M.gguf"]
    for name in ("a-Q4_K.gguf", "a.bf16.GGUF", "a-F16.gguf", "b-F16.gguf", "Q8_0/a-Q8_0.gguf"):
        model.write(tmp_path / name)
    for tag, name in {
        "q4_k_m": "a-Q4_K_M.gguf",
        "Q4_K": "a-Q4_K.gguf",
        "BF16": "a.bf16.GGUF",
        "b-f16": "b-F16.gguf",
        "A-f16.gguf": "a-F16.gguf",
        "q8_0": "a-Q8_0.gguf",
    }.items():
        assert files_of(f"{tmp_path}:{tag}") == [name]
    refused(tmp_path, "several GGUF models. Write .*:TAG.*: Q8_0/a-Q8_0.gguf, a-F16.gguf, a-Q4")
    refused(f"{tmp_path}:F16", "several GGUF models named F16.*: a-F16.gguf, b-F16.gguf$")
    refused(f"{tmp_path}:Q5_0", "no GGUF model named Q5_0.*a-Q4_K_M.gguf")


def test_safetensors_come_first_and_a_file_needs_no_suffix(tiny, model, tmp_path):
    folder = edited_copy(tiny("qwen2"), tmp_path / "both")
    file = model.write(folder / "a-F16.gguf")
    assert (files_of(folder), files_of(f"{folder}:F16")) == (["model.safetensors"], [file.name])
    refused(file, "revision applies to hub models", revision="v1")
    assert files_of(file.rename(tmp_path / "sha256-12ab")) == ["sha256-12ab"]
    refused(file, "there is no file .*a-F16.gguf")
    refused(folder / "config.json", "is a file, but not GGUF")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "phi3"),
        ("general.architecture", "clip"),
        ("general.type", "adapter"),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.dimension_count", 12),
        ("llama.rope.freq_base", 0.0),
        ("llama.expert_count", 8),
        ("llama.attention.sliding_window", 64),
        ("llama.attention.head_count", [6, 6]),
        ("llama.attention.head_count_kv", 4),
        ("llama.logit_scale", 2.0),
        ("tokenizer.ggml.token_type", [1]),
        ("tokenizer.ggml.merges", [1]),
    ],
    ids=str,
)
def test_an_unsupported_key_is_named(model, tmp_path, key, value):
    model.keys[key] = value
    refused(model.write(tmp_path / "a.gguf"), re.escape(f"a.gguf: {key} is {value!r}, but"))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (NORM, None, f"lacks the tensor {NORM}"),
        (NORM, (np.ones(70, np.float32), "F32"), r"shape \[70\], but .* imply \[72\]"),
        (NORM, (np.ones(50, np.uint8), "IQ1_S"), f"{NORM}' has type IQ1_S, which is not"),
        ("blk.0.attn_q_norm.weight", (np.ones(24, np.float32), "F32"), "attn_q_norm.* not use"),
        ("rope_freqs.weight", (np.zeros(12, np.float32), "F32"), "must be positive"),
    ],
)
def test_an_unusable_tensor_is_named(model, tmp_path, name, tensor, message):
    model.tensors = {key: each for key, each in (model.tensors | {name: tensor}).items() if each}
    refused(model.write(tmp_path / "a.gguf"), message)


@pytest.mark.parametrize("keep", [0, 3, 20, 100, 3000, 20_000, -40])
def test_a_truncated_file_is_named(file, keep):
    file.write_bytes(file.read_bytes()[:keep])
    refused(file, "model.gguf is truncated")


@pytest.mark.parametrize(
    ("after", "skip", "content", "message"),
    [
        (b"", 0, b"version https://git-lfs", "is not a GGUF file: it starts with b'version"),
        (b"GGUF", 0, b"\1", "has GGUF version 1"),
        (b"GGUF", 4, b"\xff" * 8, "claims [0-9,]+ tensors"),
        (b"GGUF", 12, b"\xff" * 8, "claims .* keys"),
        (b"GGUF", 20, struct.pack("<Q", 1 << 62), "claims .* bytes, but the file has"),
        (b"ggml.tokens", 8, struct.pack("<Q", 1 << 40), "claims an array of"),
        (b"ggml.tokens", 16, b"\xff" * 8, "claims .* bytes, but the file has"),
        (b"ggml.token_type", 8, struct.pack("<Q", 1 << 20), "claims .* bytes, but the file has"),
        (b"block_count", 4, struct.pack("<i", 1 << 30), "block_count is .* at most 1,024"),
        (NORM.encode(), 4, struct.pack("<Q", 1 << 62), f"{NORM}' ends at byte"),
        (NORM.encode(), 12, b"\xfe", "has type number 254"),
        (NORM.encode(), 12, b"\2", "a shape that Q4_0 cannot hold"),
        (NORM.encode(), 16, bytes(8), "overlap"),
    ],
)
def test_a_header_that_is_not_true_is_named(file, after, skip, content, message):
    refused(overwrite(file, after, skip, content), message)


def test_the_other_byte_order_is_named(model, tmp_path):
    refused(model.write(tmp_path / "a.gguf", endianess=GGUFEndian.BIG), "is big-endian")


def test_any_damage_to_a_header_is_harmless_or_refused(file):
    rng, data, opened = random.Random(0), file.read_bytes(), 0
    names = [m.end() for m in re.finditer(rb"(llama|general|tokenizer|blk)\.[\w.]+", data)]
    for _ in range(200):
        start = rng.choice([rng.randrange(names[-1]), rng.choice(names) + rng.randrange(-9, 28)])
        damage = rng.choice([b"\0", b"\xff", b"\xff" * 8, bytes(8), bytes([rng.randrange(14)])])
        file.write_bytes(data[:start] + damage + data[start + len(damage) :])
        with contextlib.suppress(CheckpointError):
            source = open_source(file, None)
            source.read_json("generation_config.json"), source.open_tensors(), Tokenizer(source)
            opened += 1
    assert 0 < opened < 150
