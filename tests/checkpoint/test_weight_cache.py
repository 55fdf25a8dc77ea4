"""Packed weights on disk give the same bits, and whatever befalls them costs only time."""

import os
import pickle
import shutil

import numpy as np
import pytest

from samebits import LLM, LoRARequest, SamplingParams
from samebits.device.cpu.packed_file import PackedFiles
from samebits.device.cpu.weights import Packer
from samebits.runtime import weight_cache
from samebits.util import machine
from tests.support.adapters import make_adapter
from tests.support.checkpoints import MODELS
from tests.support.quantised import FORMATS

PARAMS = SamplingParams(temperature=0, max_tokens=6)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "weights").mkdir()
    monkeypatch.setattr(weight_cache, "lasting_folder", lambda _: folder)
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 0)
    return folder


def digest(model, **settings):
    with LLM(model, device="cpu", **settings) as llm:
        return llm.generate("Hello there", PARAMS)[0].outputs[0].digest


def without_packing(monkeypatch):
    monkeypatch.setattr(Packer, "load", lambda *_: pytest.fail("a matrix was packed again"))


@pytest.mark.parametrize("name", MODELS)
def test_a_second_start_packs_nothing(tiny, folder, monkeypatch, name):
    first = [digest(tiny(name)), digest(tiny(name), quantization="int8")]
    assert first[0] != first[1] and len(list(folder.iterdir())) == 2
    without_packing(monkeypatch)
    assert [digest(tiny(name)), digest(tiny(name), quantization="int8")] == first


def test_every_format_is_itself_after_pickling():
    for kind in FORMATS:
        copy = pickle.loads(pickle.dumps(kind))
        assert (copy.name, copy.size, copy.code(5), copy.m) == (
            kind.name,
            kind.size,
            kind.code(5),
            kind.m,
        )


def test_adapters_and_new_weights_work_on_mapped_weights(tiny, folder, tmp_path):
    saved = make_adapter(
        tiny("llama"), tmp_path / "lora", use_dora=True, modules_to_save=["lm_head"]
    )
    new = [("model.layers.0.mlp.up_proj.weight", np.full((104, 72), 0.01, np.float32))]

    def digests():
        with LLM(tiny("llama"), device="cpu") as llm:
            results = llm.generate("Hi", PARAMS, lora_request=LoRARequest("a", 1, str(saved)))
            llm.load_weights(new)
            return [r.outputs[0].digest for r in results + llm.generate("Hi", PARAMS)]

    plain = digest(tiny("llama"), weight_cache_bytes=0)
    assert not list(folder.iterdir())
    assert digests() == digests()
    assert digest(tiny("llama")) == plain


def test_a_damaged_file_is_written_again(tiny, folder):
    expected = digest(tiny("llama"))
    (file,) = folder.iterdir()
    whole = file.read_bytes()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]

    size = len(whole)
    damaged = [b"", whole[:7], whole[: size // 2], whole[4096:], bytes(4096) + whole[4096:]]
    for content in [*damaged, *map(flipped, [0, 7, size // 3, size - 100, size - 1])]:
        file.unlink()
        file.write_bytes(content)
        assert digest(tiny("llama")) == expected
        assert file.read_bytes()[: size // 2] == whole[: size // 2] and file.stat().st_size == size


def test_changed_weights_are_not_served_from_the_cache(tiny, folder, tmp_path):
    model = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    before, file = digest(model), model / "model.safetensors"
    content = bytearray(file.read_bytes())
    start = len(content) // 8 * 4
    content[start : start + 2000] = bytes(2000)
    file.write_bytes(content)
    assert digest(model) == digest(model, weight_cache_bytes=0) != before


def test_the_file_used_longest_ago_makes_room(tiny, folder):
    digest(tiny("llama"))
    (used,) = folder.iterdir()
    size = used.stat().st_size
    (stale := folder / "stale").write_bytes(bytes(size))
    os.utime(used, (1, 1))
    os.utime(stale, (2, 2))
    digest(tiny("llama"))
    digest(tiny("llama"), quantization="int8", weight_cache_bytes=2 * size + 1000)
    assert used.exists() and not stale.exists() and len(list(folder.iterdir())) == 2
    digest(tiny("qwen2"), weight_cache_bytes=1000)
    assert not list(folder.iterdir())


def test_a_full_disk_leaves_no_file(tiny, folder, monkeypatch):
    def write(_, content, stream, advance):
        stream.write(b"some")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(PackedFiles, "write", write)
    assert digest(tiny("llama")) == digest(tiny("llama"), weight_cache_bytes=0)
    assert not list(folder.iterdir())


def test_mapped_weights_do_not_count_as_free_memory(tiny, folder, monkeypatch):
    digest(tiny("llama"))
    (file,) = folder.iterdir()
    steady = machine.psutil.virtual_memory()._replace(available=10**9)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: steady)
    with LLM(tiny("llama"), device="cpu"):
        assert machine.free_memory(folder) == 10**9 - file.stat().st_size
