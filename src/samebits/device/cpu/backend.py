"""The back-end protocol on a CPU: each operation allocates its result and queues its kernels."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from samebits.device import protocol
from samebits.device.cpu import attention, matmul, quantised, routing, rowwise, sampling, weights
from samebits.device.cpu.compiler import Kernel
from samebits.device.cpu.corrections import Corrections, Workspace, new_corrections
from samebits.device.cpu.experts import Experts, grouped_linear, load_experts
from samebits.device.cpu.functions import FUNCTIONS, INFINITY
from samebits.device.cpu.launcher import Launcher, Workers
from samebits.device.cpu.linear import Linear
from samebits.device.cpu.memory import Buffer, Memory, Tensor
from samebits.device.cpu.packed_file import PackedFiles
from samebits.device.cpu.recording import Input, Recording, arrays_of
from samebits.device.cpu.recurrence import States, slot_width
from samebits.device.cpu.routing import Routes
from samebits.device.cpu.target import PANEL, TILE_ROWS, check_processor
from samebits.device.cpu.weights import Joined, Matrix
from samebits.device.protocol import (
    Activation,
    Adapted,
    Correction,
    Draw,
    Pick,
    Recurrence,
    Weighting,
)
from samebits.device.quantised.formats import Format
from samebits.device.quantised.weight import StoredWeight
from samebits.errors import CheckpointError
from samebits.util import machine
from samebits.util.arrays import FloatArray, IntArray


class CpuBackend:
    def __init__(self, threads: Workers | int | None = None, full_precision: bool = False) -> None:
        check_processor()
        self.identity = {"backend": "cpu"}
        if not isinstance(threads, Workers):
            threads = Workers(threads or machine.usable_cores())
        self.workers, self._threads = weakref.ref(threads), threads.threads
        self.capacity = protocol.Capacity(
            sequences=max(48, min(4 * self._threads, 256)),
            batched_tokens=max(576, min(96 * self._threads, 2304)),
            spare_rows=min(TILE_ROWS, 8),
            recordings=12,
        )
        self._full_precision = full_precision
        self._cache_format = np.float32 if full_precision else np.float16
        self._memory = Memory()
        self._workspace = Workspace()
        self._launcher = Launcher(threads, matmul.SCRATCH_BYTES)
        self.packed_files, self.packing = PackedFiles(self._launcher, self._memory), PANEL

    def free_memory(self) -> int:
        return machine.free_memory()

    def cache_bytes(self, kv_heads: int, head_dim: int) -> int:
        return kv_heads * (head_dim + attention.padded(head_dim)) * self._cache_format().itemsize

    def synchronize(self) -> None:
        self._launcher.flush()
        self._memory.trim()

    def close(self) -> None:
        self._launcher.close()

    def record(
        self, work: Callable[[], Tensor], inputs: Sequence[Input]
    ) -> tuple[Tensor, Recording | None]:
        launcher, shared, own = self._launcher, self._memory, Memory()
        launcher.flush()
        flushes, self._memory = launcher.flushes, own
        try:
            result = work()
        finally:
            self._memory = shared
            launcher.hold(own)
        if launcher.flushes > flushes:  # the work looked at a value
            return result, None
        return result, Recording(launcher, launcher.queued(), own, arrays_of(inputs), result)

    # Weights and data

    def load_matrix(
        self,
        parts: Sequence[StoredWeight],
        bias: FloatArray | None = None,
        gated: bool = False,
        depth: float = 0.0,
    ) -> Matrix | Joined:
        return weights.Packer(self._launcher, self._memory).load(parts, bias, gated)

    def tensor(self, values: FloatArray, depth: float = 0.0) -> Tensor:
        rows, width = values.shape
        buffer = self._memory.fresh(4 * rows * width)
        x = Tensor(buffer, buffer.address, rows, width, width)
        x.view()[:] = values
        return x

    def indices(self, values: IntArray) -> Buffer:
        return self._memory.holding(np.array(values, np.int64, order="C"))

    def to_host(self, x: Tensor) -> FloatArray:
        self._launcher.flush()
        return x.view().copy()

    # Moving values

    def embed(self, table: Matrix, rows: Buffer, adapted: Adapted | None = None) -> Tensor:
        out = self._empty(len(rows.array), table.inputs)
        arguments = (*out.words, table.panels.address, table.inputs, rows.address)
        kernels = quantised if isinstance(table.format, Format) else weights
        self._launcher.launch(kernels.embed_rows[table.format], out.rows, *arguments)
        if adapted:
            adapted[0].tables[0].apply(self._launcher, out, out, rows, adapted[1], matmul.BARE)
        return out

    def zeros(self, rows: int, width: int) -> Tensor:
        zero = self.tensor(np.zeros((1, width), np.float32))
        zero.stride = 0
        return self._by_rows(rowwise.copy_rows, self._empty(rows, width), rows, zero, 0, 0)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x.columns(start, stop)

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return rowwise.join_columns(self._launcher, self._memory, parts)

    def take_rows(self, x: Tensor, rows: Buffer) -> Tensor:
        out = self._empty(len(rows.array), x.width)
        return self._by_rows(rowwise.copy_rows, out, out.rows, x, 0, rows.address)

    def put_rows(self, x: Tensor, rows: Buffer, values: Tensor) -> Tensor:
        return self._by_rows(rowwise.copy_rows, x, values.rows, values, rows.address, 0)

    # Arithmetic

    def linear(
        self,
        x: Tensor,
        matrix: Matrix | Joined,
        *,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
        adapted: Adapted | None = None,
    ) -> Tensor:
        linear = Linear(self._launcher, self._memory, self._full_precision)
        tables = [(table, adapted[1]) for table in adapted[0].tables] if adapted else []
        return linear(x, matrix, FUNCTIONS[activation], residual, scale, tables)

    def gate(self, x: Tensor, gates: Tensor, function: protocol.Gate = None) -> Tensor:
        kernel = rowwise.scale_rows if gates.width == 1 else rowwise.gate
        return self._map(kernel, x, *gates.words, FUNCTIONS[function])

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return self._map(rowwise.add, x, *y.words, scale)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._map(rowwise.scale_and_clamp, x, float(factor), -INFINITY, INFINITY)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return self._map(rowwise.scale_and_clamp, x, 1.0, float(low), float(high))

    def mix_runs(self, x: Tensor) -> Tensor:
        return self._map(rowwise.mix_runs, x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._map(rowwise.rms_norm, x, weight.address, weight.width, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._map(rowwise.layer_norm, x, weight.address, bias.address, eps)

    def rope(self, x: Tensor, rotation: Tensor) -> Tensor:
        return self._map(rowwise.rope, x, *rotation.words, rotation.width // 2)

    # Corrections

    def new_corrections(
        self, matrix: Matrix | Joined, slots: int, *, for_embedding: bool = False
    ) -> Corrections:
        return new_corrections(self._workspace, matrix, slots, for_embedding)

    def set_corrections(
        self, corrections: Corrections, slot: int, parts: Sequence[Correction | None]
    ) -> None:
        self._launcher.flush()
        corrections.set(slot, parts)

    # Experts

    def load_experts(self, matrices: Sequence[Matrix | Joined]) -> Experts:
        return load_experts(self._launcher, self._memory, matrices, self._full_precision)

    def route(
        self, logits: Tensor, top_k: int, weighting: Weighting, factors: Tensor | None = None
    ) -> Routes:
        return routing.route(self._launcher, self._memory, logits, top_k, weighting, factors)

    def grouped_linear(
        self,
        x: Tensor,
        experts: Experts,
        routes: Routes,
        *,
        activation: Activation | None = None,
        weighted: bool = False,
    ) -> Tensor:
        function = FUNCTIONS[activation]
        return grouped_linear(self._launcher, self._memory, x, experts, routes, function, weighted)

    def add_routed(
        self, residual: Tensor, y: Tensor, routes: Routes, *, weighted: bool = False
    ) -> Tensor:
        return routing.add_routed(self._launcher, self._memory, residual, y, routes, weighted)

    # Attention

    def new_cache(
        self, blocks: int, kv_heads: int, head_dim: int, depth: float = 0.0
    ) -> attention.Cache:
        if head_dim > attention.MAX_HEAD_DIM:
            raise CheckpointError(f"head_dim is {head_dim}; the limit is {attention.MAX_HEAD_DIM}")
        buffer = self._memory.fresh(
            blocks * protocol.BLOCK_SIZE * self.cache_bytes(kv_heads, head_dim)
        )
        layout = (buffer.address, kv_heads, head_dim, attention.padded(head_dim))
        return attention.Cache(buffer, self._cache_format, layout)

    def store(self, cache: attention.Cache, keys: Tensor, values: Tensor, slots: Buffer) -> None:
        tasks = -(-keys.rows // attention.TOKENS_PER_STORE) * cache.words[1]
        arguments = (*cache.words, *keys.words, *values.words, slots.address, keys.rows)
        self._launcher.launch(attention.store_keys[cache.format], tasks, *arguments)

    def plan_attention(
        self, visibility: protocol.Visibility, heads: int, kv_heads: int
    ) -> attention.Plan:
        return attention.plan(self._memory, visibility, heads, kv_heads, self._threads)

    def attend(
        self,
        queries: Tensor,
        cache: attention.Cache,
        plan: attention.Plan,
        bias: protocol.ScoreBias | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        added = (*bias[0].words, bias[0].width // 2, bias[1].address) if bias else (0, 0, 0, 0)
        words = (*added, 0 if sinks is None else sinks.address)
        return attention.launch(self._launcher, self._memory, queries, cache, plan, words)

    # Recurrence

    def state_bytes(self, shape: Recurrence) -> int:
        return 4 * slot_width(shape)

    def new_states(self, slots: int, shape: Recurrence, depth: float = 0.0) -> States:
        return States(self._memory.fresh(slots * self.state_bytes(shape)), shape)

    def convolve(self, x: Tensor, taps: Tensor, states: States, runs: Buffer) -> Tensor:
        states.convolve(self._launcher, out := self._empty(x.rows, x.width), x, taps, runs)
        return out

    def delta_rule(
        self, inputs: Sequence[Tensor], rates: Tensor, states: States, runs: Buffer
    ) -> Tensor:
        out = self._empty(inputs[2].rows, inputs[2].width)
        states.delta_rule(self._launcher, out, [*inputs, rates], runs)
        return out

    # Sampling

    def sample(self, logits: Tensor, draws: Sequence[Draw], vocabulary: int) -> list[Pick]:
        return sampling.sample(self._launcher, self._memory, logits, draws, vocabulary)

    def _empty(self, rows: int, width: int) -> Tensor:
        return self._memory.empty(rows, width)

    def _map(self, kernel: Kernel, x: Tensor, *arguments: float) -> Tensor:
        return self._by_rows(kernel, self._empty(x.rows, x.width), x.rows, x, *arguments)

    def _by_rows(
        self, kernel: Kernel, out: Tensor, rows: int, x: Tensor, *arguments: float
    ) -> Tensor:
        return rowwise.launch(self._launcher, kernel, out, rows, x, *arguments)
