"""Launches, compiled for A100, RTX 4090 and H100 by Triton's own machinery, and their PTX read."""

import collections
import contextlib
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

from samebits.device import open_backend
from samebits.device.cuda import cases, checks, gpus, weights
from samebits.device.cuda.backend import CudaBackend, Subject
from samebits.device.cuda.matmul import Arithmetic
from samebits.device.protocol import BLOCK_SIZE, NO_SLOT, Draw, Visibility
from samebits.device.quantised import formats
from samebits.device.quantised.weight import Quantised
from samebits.layers.batch import Batch, ImageUse
from samebits.layers.step import Step
from samebits.settings import EngineSettings
from tests.cuda import ptx_machine, published_shapes

# An A100 allows 163 KB, but shares its tiles with cards that allow less.
SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
COMPILE = triton.JITFunction.run  # which some tests replace
# Rows, and where they start, in blocks.
BATCHES = [(1, 1), (16, 3), (17, 16), (128, 2), (256, 2), (2048, 33)]
TILE_SETTINGS = {"ROWS", "COLUMNS", "STAGES", "num_warps", "num_stages"}
# Between them: both sizes of group, offsets, split planes, and tables of integers and of floats.
FORMATS = {
    80: [formats.GGUF["Q6_K"], formats.NARROW],
    89: [formats.GGUF["IQ4_XS"], formats.nf4("bfloat16")],
    90: [formats.GGUF["Q4_K"], formats.GGUF["IQ2_XS"]],
}
# Arithmetic that names its rounding, which ptxas may then not fuse, and what involves no rounding.
EXACT = re.compile(
    r"(add|sub|mul|fma|div|sqrt)\.rn\.f(32|64)|cvt\.(r[nzp]i?\.)?[fsub]\w+\.[fsub]\w+"
    r"|(abs|neg|max|mov|selp|setp\.\w+|(ld|st)\.[\w.]+)\.f(32|64)"
)

pytestmark = pytest.mark.slow


def step(model, caches, encoding, rows, first_block):
    positions = np.arange(rows) + first_block * BLOCK_SIZE
    table = np.arange(positions[-1] // BLOCK_SIZE + 1)[None]
    uses = [] if encoding is None else [ImageUse(encoding, np.arange(rows), 0 * positions)]
    starts, outputs = np.array([0, rows]), np.arange(rows)
    batch = Batch(0 * positions, positions, positions, starts, table, outputs, uses)
    logits = model.head(model.forward(Step(model.backend, batch), caches), NO_SLOT)
    draws = [Draw(row, banned=[0], num_top=rows % 20) for row in range(min(rows, 64))]
    model.backend.sample(logits, draws, model.shape.vocabulary)


@functools.cache
def trace(name, architecture, dtype="auto"):
    """The launches of encoding an image, and those of each batch."""
    card = fake_gpus.Card(major=architecture // 10)
    with fake_gpus.running([card]) as machine, pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_PIECE", 1 << 40)
        patch.setattr(weights, "upload", unread)
        model = published_shapes.load(name, open_backend(EngineSettings(dtype=dtype), 0))
        caches = model.new_caches(1 << 17)  # 2^32 values each
        encoding = model.vision and published_shapes.encoded_image(name, model.vision)
        traces = [machine.launches]
        for rows, first_block in BATCHES:
            machine.launches = []
            step(model, caches, encoding, rows, first_block)
            traces.append(machine.launches)
    return traces


def run_cases(ops, family, stored):
    for each in cases.CASES[family]:
        for case in each(ops, stored, True):
            case.run(np.arange(case.rows))


@functools.cache
def every_operation(architecture, portable):
    """The launches of the known answers. Gated and plain products take turns at the tiles."""
    with fake_gpus.running([fake_gpus.Card(major=architecture // 10)]) as machine:
        (gpu,), dtype = gpus.named_gpus([0]), torch.float16 if portable else torch.bfloat16
        ops = CudaBackend([gpu], dtype, portable=portable)
        for family in ("general", "recurrence"):
            run_cases(ops, family, None)
        for kind in FORMATS[architecture] + ["bfloat16"] * (portable and architecture == 90):
            is_shared = not portable and not kind.floats  # integer products differ only at the end
            tiles = Arithmetic(gpu.capability, dtype, portable).tiles(kind)[
                -1 if is_shared else 0 :
            ]
            for index, tile in enumerate(tiles):
                ops = CudaBackend([gpu], dtype, [tile], portable=portable)
                matrix = ops.load_matrix([zeros(kind)] * 2, gated=index % 2 == 0)
                x = ops.embed(matrix, ops.indices(np.arange(4)))
                ops.linear(x, matrix)
            routes = ops.route(ops.columns(x, 0, 2), 1, "sigmoid")
            ops.grouped_linear(x, ops.load_experts([matrix] * 2), routes, weighted=True)
    return machine.launches


def zeros(kind):
    if isinstance(kind, str):
        return np.zeros((256, 4096), kind)
    return Quantised(kind, np.zeros((256, 4096 // kind.weights * kind.size), np.uint8), 4096)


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
        return COMPILE(launch.kernel, *args, grid=launch.grid, warmup=True, **launch.named)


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


def inexact(binary):
    """Whatever is approximate, flushes to zero, or leaves the compiler free to contract."""
    on_floats = instructions(binary, r"(?m)^\s+(?:@\S+\s+)?([a-z]\w*\.\S*f(?:16|32|64)\S*)\s")
    flags = re.findall(r"= f(?:add|sub|mul|div) (fast|contract|reassoc|arcp)", binary.asm["llir"])
    return {each for each in on_floats if not EXACT.fullmatch(each)} | set(flags)


@pytest.mark.parametrize(
    ("name", "architecture"), [("8B", 90), ("11B", 90), ("Scout", 90), ("11B", 80), ("Scout", 89)]
)
def test_every_launch_of_a_published_model_compiles_and_fits(name, architecture):
    launches = [launch for launches in trace(name, architecture) for launch in launches]
    assert all(max(launch.grid[1:], default=1) < 2**16 for launch in launches)
    for binary in {compile_launch(launch, architecture) for launch in launches}:
        check_binary(binary)
        if binary.name in ("_linear", "_grouped_linear", "_attend_split"):
            # One kind of tensor-core instruction, whatever the tile: bfloat16 in, float32 out.
            used = instructions(binary, r"\s(\w*mma)\S*\.m\d+n\d+(k\d+\S*)")
            expected = ("mma", "k16.row.col.f32.bf16.bf16.f32")
            expected = ("wgmma", "k16.f32.bf16.bf16") if architecture == 90 else expected
            assert used == {expected}, binary.name


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize("portable", [False, True], ids=["native", "portable"])
def test_every_kernel_compiles_and_rounds_as_written(portable, architecture):
    for launch in every_operation(architecture, portable):
        binary = compile_launch(launch, architecture)
        check_binary(binary)
        if portable or binary.name in ("_quantise", "_correct", "_convolve", "_delta_rule"):
            assert not inexact(binary), binary.name
        if binary.name in ("_rope", "_scale", "_spread", "_quantise") or (
            portable and binary.name in ("_change", "_score")
        ):
            assert not instructions(binary, r"\sfma\."), binary.name
        if launch.named.get("INTEGER"):
            used = instructions(binary, r"\s(?:\w*mma\S*(k32)\S*\.s32\.s8\.s8|(dp4a))")
            assert used == {("", "dp4a") if launch.named["ROWS"] == 1 else ("k32", "")}


@pytest.fixture
def simulated(monkeypatch):
    """`simulated(architecture)` is a GPU whose launches are compiled, and then run as PTX."""

    def gpu(architecture):
        def run(kernel, *args, grid, warmup, **named):
            binary = compile_launch(fake_gpus.Launch(kernel, args, named, grid, None), architecture)
            passed = zip(args, binary.src.signature.values(), strict=False)
            ptx_machine.run(binary, grid, [bits(x) for x, kind in passed if kind != "constexpr"])

        monkeypatch.setattr(triton.JITFunction, "run", run)
        return gpus.Gpu(torch.device("cpu"), "PTX", divmod(architecture, 10))

    def bits(value):
        if isinstance(value, torch.Tensor):
            return value.data_ptr()
        return int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(gpus.Gpu, "free_memory", lambda _: 1 << 30)
    monkeypatch.setattr(gpus.Gpu, "synchronize", lambda _: None)
    return gpu


@pytest.mark.parametrize(
    ("architecture", "subject"),
    [
        (90, Subject("general")),
        (90, Subject("recurrence")),
        (80, Subject("products", formats.GGUF["Q4_K"])),  # sm_90's wgmma is not simulated
    ],
    ids=str,
)
def test_the_generated_code_gives_the_known_answers(simulated, architecture, subject):
    assert checks.compare_bits(simulated(architecture), torch.float16, subject) == []


def test_generated_code_that_contracts_does_not_give_them(simulated, monkeypatch):
    gpu, run = simulated(90), triton.JITFunction.run

    def contracting(kernel, *args, **named):
        run(kernel, *args, **named | {"enable_fp_fusion": kernel.__name__ == "_rope"})

    monkeypatch.setattr(triton.JITFunction, "run", contracting)
    monkeypatch.setitem(cases.CASES, "general", [cases._rows])
    assert checks.compare_bits(gpu, torch.float16, Subject("general")) == ["rope"]


def test_the_reading_of_ptx_finds_what_it_looks_for():
    native = {launch.kernel.__name__: launch for launch in every_operation(90, False)}
    assert {"div.full.f32", "ex2.approx.f32"} & inexact(compile_launch(native["_conclude"], 90))
    fused = dataclasses.replace(native["_rope"])
    fused.named = fused.named | {"enable_fp_fusion": True}
    assert inexact(compile_launch(fused, 90))
    assert not EXACT.fullmatch("add.rn.ftz.f32")
    assert not EXACT.fullmatch("cvt.ftz.f64.f32")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [256, 512])
def test_native_attention_fits_wide_heads(dtype, size):
    with fake_gpus.running([fake_gpus.Card(major=8)]) as machine:
        ops, one = CudaBackend(gpus.named_gpus([0]), dtype), np.arange(1)
        plan = ops.plan_attention(Visibility(np.arange(2), one[None], one, one + 1), 4, 1)
        ops.attend(ops.zeros(1, 4 * size), ops.new_cache(1, 1, size), plan)
    for launch in machine.launches:
        check_binary(compile_launch(launch, 89))


@pytest.mark.parametrize("name", published_shapes.CONFIGS)
def test_the_batch_selects_nothing_but_the_tile(name):
    for same_call in zip(*trace(name, 90)[1:], strict=True):
        by_tile = collections.defaultdict(set)
        for launch in same_call:
            settings = launch.named.items()
            rest = {pair for pair in settings if pair[0] not in TILE_SETTINGS}
            assert rest <= set(same_call[0].named.items())
            tile = frozenset(settings) if "linear" in launch.kernel.__name__ else None
            by_tile[tile].add(compile_launch(launch, 90))
        assert all(len(binaries) == 1 for binaries in by_tile.values()), same_call[0].kernel


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_the_traces_reach_every_kernel(architecture):
    launched = {x.kernel for kind in (False, True) for x in every_operation(architecture, kind)}
    modules = [m for name, m in sys.modules.items() if name.startswith("samebits.device.cuda.")]
    defined = {f for m in modules for f in vars(m).values() if isinstance(f, triton.JITFunction)}
    for function in defined - launched:
        assert any(f"{function.__name__}(" in other.src for other in defined - {function})


def test_float32_uses_no_tensor_cores():
    launches = trace("Scout", 90, "float32")[1]
    for kernel in ("_linear", "_grouped_linear", "_attend_split"):
        binary = compile_launch(next(x for x in launches if x.kernel.__name__ == kernel), 90)
        check_binary(binary)
        assert not instructions(binary, r"mma\.")
