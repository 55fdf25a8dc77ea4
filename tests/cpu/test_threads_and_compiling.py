"""Ways in which a CPU back end quietly loses its bits, its speed or its life."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from samebits import LLM, SamebitsError, SamplingParams
from samebits.device import cpu
from samebits.device.cpu import attention, compiler, matmul, native, sampling, target
from samebits.device.cpu.backend import CpuBackend
from samebits.device.protocol import NON_FINITE, Draw
from tests.support.kernel_suite import Paged, assert_same_bits, normal

GREEDY = SamplingParams(temperature=0, max_tokens=12)


def test_flushing_subnormals_elsewhere_changes_nothing_and_is_left_alone():
    x, tiny_weights = normal(200, 64) * 1e-20, normal(96, 64) * 1e-20

    def product(threads):
        backend = CpuBackend(threads)  # new threads inherit this thread's mode
        return backend.to_host(
            backend.linear(backend.tensor(x), backend.load_matrix([tiny_weights]))
        )

    expected = product(1)
    assert 0 < np.abs(expected).max() < np.finfo(np.float32).tiny
    assert torch.set_flush_denormal(True)
    try:
        results = [product(1), product(4)]
        still_flushing = np.float32(1e-30) * np.float32(1e-10) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    for result in results:
        assert_same_bits(result, expected)


@pytest.mark.parametrize("leader", [10, 299])
def test_a_far_lower_score_weighs_exactly_zero_rather_than_a_subnormal(leader):
    keys, values = np.zeros((300, 1), np.float32), np.full((300, 1), 1e30, np.float32)
    keys[leader], values[leader] = 95, 0  # e^-95 is subnormal, and 1e30 times it would show
    paged = Paged(CpuBackend(1, full_precision=True), [keys], [values], 1, 1)
    assert paged.attend(np.ones((1, 1), np.float32), [0, 1], np.array([0]), np.array([300])) == 0


def test_idle_threads_sleep_and_a_missing_one_holds_nobody_up():
    before = set(threading.enumerate())
    backend = CpuBackend(3)
    workers = set(threading.enumerate()) - before
    x, matrix = backend.tensor(normal(200, 64)), backend.load_matrix([normal(96, 64)])
    expected = backend.to_host(backend.linear(x, matrix))

    def is_waiting(thread):  # on its inbox, not spinning in native code
        return sys._current_frames()[thread.ident].f_code.co_name == "_serve"

    deadline = time.monotonic() + 120
    while not all(map(is_waiting, workers)):
        assert time.monotonic() < deadline, "idle threads went on spinning"
        time.sleep(0.01)
    for inbox in backend.workers()._inboxes:  # as if another process had their cores for good
        inbox.put(None)
    for worker in workers:
        worker.join(120)
        assert not worker.is_alive()
    assert_same_bits(backend.to_host(backend.linear(x, matrix)), expected)


def test_two_engines_serve_many_threads_at_once(llms):
    engines = [llms("llama"), llms("qwen2", threads=3)]

    def digest(call):
        return engines[call % 2].generate(f"call {call}", GREEDY)[0].outputs[0].digest

    expected = [digest(call) for call in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(digest, range(16))) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_after_a_fork_an_inherited_llm_refuses_and_a_new_one_works(llms, tiny):
    llm, context = llms("llama"), multiprocessing.get_context("fork")
    expected, said = llm.generate("Hi", GREEDY)[0].outputs[0].digest, context.Queue()

    def child():
        try:
            llm.generate("Hi", GREEDY)
        except SamebitsError as error:
            said.put(str(error))
        said.put(LLM(tiny("llama"), device="cpu").generate("Hi", GREEDY)[0].outputs[0].digest)

    process = context.Process(target=child, daemon=True)
    process.start()
    assert "spawn" in said.get(timeout=120)
    assert said.get(timeout=120) == expected
    process.join(120)


@pytest.mark.skipif(not target.IS_X86, reason="these are x86 features")
@pytest.mark.parametrize("feature", ["f16c", "fma"])
def test_a_processor_without_a_needed_feature_is_refused(tiny, feature):
    features = ",".join(f"+{name}" for name in {"avx2", "f16c", "fma"} - {feature})
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "samebits", "generate", tiny("llama"), "Hi", "--device=cpu"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 2
    assert f"lacks {feature.upper()}" in finished.stderr


def test_no_nan_bits_or_huge_conversions_reach_a_result():
    backend, logits = CpuBackend(1), normal(3, 40)
    logits[0, 5], logits[1, 5] = np.array([0xFFC00001, 0x7F800001], np.uint32).view(np.float32)
    logits[2, :2] = 3e38, -3e38
    draws = [Draw(row, temperature=1e-30, top_p=0.9, uniform=1 - 2**-53) for row in range(3)]
    picks = backend.sample(backend.tensor(logits), draws, 40)
    assert [(p.token, p.logprob) for p in picks] == [(NON_FINITE, 0), (NON_FINITE, 0), (0, 0)]


def test_rope_tables_use_no_transcendental_of_numpy(tiny, llms, monkeypatch):
    expected = llms("llama").generate("Hi", GREEDY)[0].outputs[0].digest
    for name in ("sin", "cos", "exp", "log", "power"):
        monkeypatch.delattr(np, name)
    with LLM(tiny("llama"), device="cpu") as llm:
        assert llm.generate("Hi", GREEDY)[0].outputs[0].digest == expected


def test_compiled_kernels_call_no_libm_and_allow_no_fast_math(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "kernel_folder", lambda: tmp_path)  # cached code has no IR
    for kernel in (matmul.matmul, attention.attend, sampling.pick):
        ir = kernel._compile(np.float16)._code.inspect_llvm()
        assert "llvm.fma" in ir
        for word in (
            " fast ",
            " reassoc ",
            " contract ",
            " afn ",
            "fmuladd",
            ".exp",
            ".log",
            ".pow",
        ):
            assert word not in ir


def test_any_damage_to_a_cached_kernel_means_compiling_it_again(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(compiler, "kernel_folder", lambda: tmp_path)
    monkeypatch.setattr(compiler, "_announce", lambda: compiled.append(True))

    def store(task: int, scratch: native.Floats, value: float) -> None:
        scratch[task] = value

    def compilations():
        compiled.clear()
        kernel, scratch = compiler.Kernel(store).plain, np.zeros(1, np.float32)
        words = np.array([2.5])
        call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
        call(kernel.address)(0, scratch.ctypes.data, words.ctypes.data)
        assert scratch[0] == 2.5
        return len(compiled)

    assert [compilations(), compilations()] == [1, 0]
    (file,) = tmp_path.iterdir()
    good = file.read_bytes()
    flipped = good[:500] + bytes([good[500] ^ 1]) + good[501:]
    for damaged in (b"", good[:-100], bytes(len(good)), flipped):
        file.write_bytes(damaged)
        assert [compilations(), compilations()] == [1, 0]
    file.unlink()
    file.mkdir()  # it can be neither read nor written
    assert compilations() == 1


def test_the_kernel_cache_is_keyed_on_every_kernel_source(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path / "cache"))
    backends = shutil.copytree(Path(cpu.__file__).parents[2], tmp_path / "source") / "device"
    folders = {compiler.kernel_folder.__wrapped__(backends / "cpu")}
    for name in ("cpu/simd.py", "cpu/tile.py", "protocol.py", "quantised/formats.py"):
        with (backends / name).open("a") as source:
            source.write("\n")
        folders.add(compiler.kernel_folder.__wrapped__(backends / "cpu"))
    assert len(folders) == 5
    assert all(folder.is_relative_to(tmp_path / "cache") for folder in folders)
