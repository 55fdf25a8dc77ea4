"""The launches of the published models, compiled for A100 and H100 by Triton's own machinery."""

import collections
import dataclasses
import functools
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.cuda import fake_gpus  # first, since it skips this file where Triton is absent

# isort: split
import triton
from triton.backends.compiler import GPUTarget

from samebits.backends import open_backend
from samebits.backends.cuda import matmul
from samebits.backends.protocol import BLOCK_SIZE, Draw
from samebits.models.batch import Batch, ImageUse
from samebits.quantised import formats
from samebits.quantised.weight import Quantised
from samebits.settings import EngineSettings
from tests.cuda import published_shapes

# An A100 allows 163 KB, but shares its tiles with cards that allow less.
SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# Rows, and where they start, in blocks.
BATCHES = [(1, 1), (16, 3), (17, 16), (128, 2), (256, 2), (2048, 33)]
TILE_SETTINGS = {"ROWS", "COLUMNS", "num_warps", "num_stages"}


def step(model, caches, encoding, rows, first_block):
    positions = np.arange(rows) + first_block * BLOCK_SIZE
    table = np.arange(positions[-1] // BLOCK_SIZE + 1)[None]
    uses = [] if encoding is None else [ImageUse(encoding, np.arange(rows), 0 * positions)]
    starts, outputs = np.array([0, rows]), np.arange(rows)
    batch = Batch(0 * positions, positions, positions, starts, table, outputs, uses)
    logits = model.logits(model.forward(model.new_step(batch), caches))
    draws = [Draw(row, banned=[0], num_top=rows % 20) for row in range(min(rows, 64))]
    model.backend.sample(logits, draws, model.shape.vocabulary)


@functools.cache
def trace(name, architecture, dtype="auto"):
    """The launches of encoding an image, and those of each batch."""
    card = fake_gpus.Card(major=architecture // 10)
    with fake_gpus.running([card]) as machine, pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "_PIECE", 1 << 40)
        patch.setattr(matmul, "upload", unread)
        model = published_shapes.load(name, open_backend(EngineSettings(dtype=dtype), 0))
        caches = model.new_caches(1 << 17)  # 2^32 values each
        encoding = model.vision and published_shapes.encoded_image(name, model.vision)
        traces = [machine.launches]
        for rows, first_block in BATCHES:
            machine.launches = []
            step(model, caches, encoding, rows, first_block)
            traces.append(machine.launches)
    return traces


@functools.cache
def quantised_trace(kind, architecture, dtype="auto"):
    """The launches of every operation on weights of an 8B model's width, for each batch."""
    blocks = np.broadcast_to(np.uint8(0), (4096, 4096 // kind.weights * kind.size))
    plain, traces = Quantised(kind, blocks, 4096), []
    ordered = dataclasses.replace(plain, input_order=np.arange(4096))
    with fake_gpus.running([fake_gpus.Card(major=architecture // 10)]) as machine:
        ops = open_backend(EngineSettings(dtype=dtype), 0)
        matrix, joined = ops.load_matrix([plain]), ops.load_matrix([plain, ordered], gated=True)
        experts = [(ops.load_matrix([plain, plain], gated=True), ops.load_matrix([ordered]))] * 2
        for rows, _ in BATCHES:
            machine.launches = []
            x = ops.embed(matrix, ops.indices(np.arange(rows)))
            ops.linear(x, joined)
            ops.experts(x, ops.columns(x, 0, 2), experts, 1, x)
            traces.append(machine.launches)
    return traces


def unread(values, device):
    return torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=device)


def compile_launch(launch, architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its binaries by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    args = [pointer(arg) if isinstance(arg, torch.Tensor) else arg for arg in launch.args]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        return launch.kernel.run(*args, grid=launch.grid, warmup=True, **launch.named)


def pointer(tensor):
    """All that Triton asks of a tensor. torch's allocations are aligned to 512 bytes."""
    address = 512 + tensor.storage_offset() * tensor.element_size()
    return SimpleNamespace(dtype=tensor.dtype, data_ptr=lambda: address)


def instructions(binary, pattern):
    return set(re.findall(pattern, binary.asm["ptx"]))


def check_binary(binary):
    assert binary.asm["cubin"].startswith(b"\x7fELF")
    assert binary.metadata.shared <= SHARED_MEMORY[binary.metadata.target.arch], binary.name
    assert not binary.metadata.enable_fp_fusion
    assert not instructions(binary, r"\s(?:atom|red)\.|\.tf32"), binary.name


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", published_shapes.CONFIGS)
def test_every_launch_compiles_and_fits(name, architecture):
    launches = [launch for launches in trace(name, architecture) for launch in launches]
    assert all(max(launch.grid[1:], default=1) < 2**16 for launch in launches)
    for binary in {compile_launch(launch, architecture) for launch in launches}:
        check_binary(binary)
        if binary.name in ("_linear", "_grouped_linear", "_attend_split"):
            # One kind of tensor-core instruction, whatever the tile: bfloat16 in, float32 out.
            used = instructions(binary, r"\s(\w*mma)\S*\.m\d+n\d+(k\d+\S*)")
            expected = {
                80: ("mma", "k16.row.col.f32.bf16.bf16.f32"),
                90: ("wgmma", "k16.f32.bf16.bf16"),
            }
            assert used == {expected[architecture]}, binary.name


def check_quantised_binary(binary, is_integer):
    check_binary(binary)
    if binary.name in ("_linear", "_grouped_linear"):
        used = instructions(binary, r"mma\S*\.m\d+n\d+(k\d+)\S*\.([sf]32\.\w+)\.(?:s8|bf16)")
        assert used == {("k32", "s32.s8") if is_integer else ("k16", "f32.bf16")}, binary.name
        assert instructions(binary, r"fma\.rn\.f32") or not is_integer
    if binary.name == "_quantise":
        assert instructions(binary, r"\s((?:div|rcp|fma)\S*\.f32)") == {"div.rn.f32"}
        assert not instructions(binary, r"\.approx|\.ftz")


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [(formats.GGUF["Q6_K"], 80), (formats.nf4("bfloat16"), 89), (formats.GGUF["Q4_K"], 90)],
    ids=str,
)
def test_quantised_launches_compile_and_fit(kind, architecture):
    launches = [launch for launches in quantised_trace(kind, architecture) for launch in launches]
    for binary in {compile_launch(launch, architecture) for launch in launches}:
        check_quantised_binary(binary, is_integer=not kind.floats)


def traced_batches(name):
    if name in formats.GGUF:
        return quantised_trace(formats.GGUF[name], 90)
    return trace(name, 90)[1:]


@pytest.mark.parametrize("name", [*published_shapes.CONFIGS, "Q4_K"])
def test_the_batch_selects_nothing_but_the_tile(name):
    for same_call in zip(*traced_batches(name), strict=True):
        by_tile = collections.defaultdict(set)
        for launch in same_call:
            settings = launch.named.items()
            rest = {pair for pair in settings if pair[0] not in TILE_SETTINGS}
            assert rest <= set(same_call[0].named.items())
            tile = frozenset(settings) if "linear" in launch.kernel.__name__ else None
            by_tile[tile].add(compile_launch(launch, 90))
        assert all(len(binaries) == 1 for binaries in by_tile.values()), same_call[0].kernel


def test_the_traces_reach_every_kernel():
    traces = [*(trace(name, 90) for name in published_shapes.CONFIGS), traced_batches("Q4_K")]
    launched = {each.kernel for model in traces for step in model for each in step}
    modules = [m for name, m in sys.modules.items() if name.startswith("samebits.backends.cuda.")]
    defined = {f for m in modules for f in vars(m).values() if isinstance(f, triton.JITFunction)}
    for function in defined - launched:
        assert any(f"{function.__name__}(" in other.src for other in defined - {function})


def test_float32_uses_no_tensor_cores():
    launches = trace("Scout", 90, "float32")[1]
    for kernel in ("_linear", "_grouped_linear", "_attend_split"):
        binary = compile_launch(next(x for x in launches if x.kernel.__name__ == kernel), 90)
        check_binary(binary)
        assert not instructions(binary, r"mma\.")
